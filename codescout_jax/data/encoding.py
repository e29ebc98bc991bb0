"""A written conversation as an episode: each assistant turn becomes a call whose tokens count as sampled.

We assemble the text ourselves, piece by piece, so we know which characters the assistant wrote. Nothing is found by
searching for role markers, and the stock template needs no generation tags.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.chat.template import Chat
from codescout_jax.episodes.records import Call, Episode
from codescout_jax.errors import CodeScoutError

History = Literal["verbatim", "template"]


def demonstration(
    chat: Chat,
    name: str,
    messages: Sequence[Message],
    tools: Sequence[Tool] = (),
    history: History = "verbatim",
) -> Episode:
    """Every assistant turn is trained, thinking included, through its end token and the newline after it.

    With `verbatim` history a turn sees the earlier ones as they were written: a chain. With `template` it sees what
    the template would show at inference, which may drop earlier thinking: a tree.
    """
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not turns:
        raise CodeScoutError(f"{name} has no assistant turn, so there is nothing to train on.")
    if turns[0] == 0:
        raise CodeScoutError(
            f"{name} starts with an assistant turn. A system or user message must come first."
        )

    try:
        if history == "template":
            shown = [chat.render(messages[:turn], tools) for turn in turns]
        else:
            newline = chat.turn_closing.removeprefix(chat.end_token)
            gaps = (messages[last + 1 : turn] for last, turn in pairwise(turns))
            shown = [chat.render(messages[: turns[0]], tools)]
            shown += [chat.render_after_turn(gap).removeprefix(newline) for gap in gaps]
        pairs = [
            (header, _written(chat, header, messages[turn]))
            for header, turn in zip(shown, turns, strict=True)
        ]
    except CodeScoutError as error:
        raise CodeScoutError(f"{name}: {error}") from error
    chains = [[pair] for pair in pairs] if history == "template" else [pairs]
    return Episode(
        name,
        [call for chain in chains for call in _chain(chat, chain)],
        list(messages),
        list(tools),
    )


def _written(chat: Chat, header: str, message: Message) -> str:
    """What the model writes after the header. Some templates open its thinking for it, or open and close it."""
    turn = chat.render_turn(message) + chat.turn_closing
    if not turn.lstrip().startswith("<think>"):
        return turn
    inside = turn.lstrip().removeprefix("<think>").lstrip("\n")
    if header.rstrip().endswith("<think>"):
        return inside
    if not header.rstrip().endswith("</think>"):
        return turn
    if not inside.lstrip().startswith("</think>"):
        raise CodeScoutError(
            "an assistant turn thinks, but the template has turned thinking off. "
            "Remove enable_thinking from model.template_args, or the thinking from the data."
        )
    return inside.lstrip().removeprefix("</think>").lstrip("\n")


def _chain(chat: Chat, pairs: list[tuple[str, str]]) -> Iterator[Call]:
    """Calls from (shown, written) texts, encoded as one. A token that spans a header's end and a turn is trained."""
    pieces = [piece for pair in pairs for piece in pair]
    ids, starts = chat.encoder.encode_with_offsets("".join(pieces))
    for begin, end in np.cumsum([len(piece) for piece in pieces]).reshape(-1, 2):
        holder = starts[
            np.searchsorted(starts, begin, side="right") - 1
        ]  # one character can be several tokens
        first, stop = np.searchsorted(starts, [holder, end])
        yield Call.demonstration(ids[:first], ids[first:stop], chat.encoder.decode(ids[first:stop]))

"""A written conversation as an episode: each assistant turn is a call that "sampled" its tokens.

We assemble the text ourselves, piece by piece, so we know which characters the assistant wrote.
Nothing is found by searching for role markers, and the stock template needs no generation tags.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.chat.reasoning import (
    ends_after_thinking,
    ends_inside_thinking,
    opens_thinking,
    split_reasoning,
    without_opening_tag,
)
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
    """Train each assistant turn, thinking included, through its end token and the next newline.

    With `verbatim` history a turn sees the earlier ones as they were written: a chain. With
    `template` it sees what the template would show at inference, which may drop earlier thinking: a
    tree.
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
    calls = [call for chain in chains for call in _chain(chat, chain)]
    return Episode(name, calls, list(messages), list(tools))


def _written(chat: Chat, header: str, message: Message) -> str:
    """What the model writes after the header, which may open its think block, or close it too."""
    turn = chat.render_turn(message) + chat.turn_closing
    if not opens_thinking(turn):
        return turn
    if ends_inside_thinking(header):
        return without_opening_tag(turn).lstrip("\n")
    if not ends_after_thinking(header):
        return turn
    reasoning, answer = split_reasoning(turn)
    if reasoning and not reasoning.isspace():
        raise CodeScoutError(
            "an assistant turn thinks, but the template has turned thinking off. "
            "Remove enable_thinking from model.template_args, or the thinking from the data."
        )
    return answer


def _chain(chat: Chat, pairs: list[tuple[str, str]]) -> Iterator[Call]:
    """Calls from (shown, written) texts, which are encoded as one text.

    A token that spans the end of a header and the start of a turn is trained.
    """
    pieces = [piece for pair in pairs for piece in pair]
    ids, starts = chat.encoder.encode_with_offsets("".join(pieces))
    written_spans = np.cumsum([len(piece) for piece in pieces]).reshape(-1, 2)
    for begin, end in written_spans:
        # One character can be several tokens, so go back to the first that starts there.
        token_start = starts[np.searchsorted(starts, begin, side="right") - 1]
        first, stop = np.searchsorted(starts, [token_start, end])
        written = ids[first:stop]
        yield Call.demonstration(ids[:first], written, chat.encoder.decode(written))

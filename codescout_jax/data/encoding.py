"""A written conversation as an episode: each assistant turn is a call that "sampled" its tokens.

We assemble the text ourselves, piece by piece, so we know which characters the assistant wrote.
Nothing is found by searching for role markers, and the stock template needs no generation tags.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.chat.reasoning import (
    END_THINK,
    ends_after_thinking,
    ends_inside_thinking,
    opens_thinking,
    split_reasoning,
    without_opening_tag,
)
from codescout_jax.chat.template import Chat
from codescout_jax.chat.words import Span, WordEncoder
from codescout_jax.episodes.records import Call, Episode, Ids
from codescout_jax.errors import CodeScoutError

History = Literal["verbatim", "template"]


@dataclass(frozen=True)
class Written:
    """A conversation to encode."""

    name: str
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    history: History = "verbatim"


@dataclass(frozen=True)
class Chain:
    """Ids that the model reads in one pass, and the spans of them that are trained."""

    ids: Ids
    spans: list[Span]

    def calls(self) -> list[Call]:
        """One for each span."""
        ids = self.ids
        return [Call.demonstration(ids[:first], ids[first:stop]) for first, stop in self.spans]


def demonstration(
    chat: Chat,
    name: str,
    messages: Sequence[Message],
    tools: Sequence[Tool] = (),
    history: History = "verbatim",
) -> Episode:
    """The episode that `chains` makes of a conversation, with each turn's text."""
    written = Written(name, messages, tools, history)
    calls = [
        replace(call, text=chat.encoder.decode(call.sampled))
        for chain in chains(chat, WordEncoder(chat.encoder), written)
        for call in chain.calls()
    ]
    return Episode(name, calls, list(messages), list(tools))


def chains(chat: Chat, words: WordEncoder, written: Written) -> list[Chain]:
    """Train each assistant turn, thinking included, through its end token and the next newline.

    With `verbatim` history a turn sees the earlier ones as they were written: one chain. With
    `template` it sees what the template would show at inference, which may drop earlier thinking: a
    chain for each turn. A token that spans the end of a header and the start of a turn is trained.
    """
    name = written.name
    messages = [_without_flag(message) for message in written.messages]
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not turns:
        raise CodeScoutError(f"{name} has no assistant turn, so there is nothing to train on.")
    if turns[0] == 0:
        raise CodeScoutError(
            f"{name} starts with an assistant turn. A system or user message must come first."
        )

    trained = {turn for turn in turns if written.messages[turn].get("train", True)}
    try:
        if written.history == "template":
            texts = [
                _text(chat, [(chat.render(messages[:turn], written.tools), messages[turn], True)])
                for turn in sorted(trained)
            ]
        else:
            newline = chat.turn_closing.removeprefix(chat.end_token)
            gaps = (messages[last + 1 : turn] for last, turn in pairwise(turns))
            shown = [chat.render(messages[: turns[0]], written.tools)]
            shown += [chat.render_after_turn(gap).removeprefix(newline) for gap in gaps]
            steps = [
                (header, messages[turn], turn in trained)
                for header, turn in zip(shown, turns, strict=True)
            ]
            texts = [_text(chat, steps)]
    except CodeScoutError as error:
        raise CodeScoutError(f"{name}: {error}") from error
    except TypeError as error:  # Parquet can hold dates and bytes, which a template can't print.
        raise CodeScoutError(
            f"{name}: the chat template can't show it ({error}). Store only JSON's types."
        ) from error
    return [Chain(ids, spans) for ids, spans in words.encode(texts)]


def _without_flag(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "train"}


def _text(chat: Chat, steps: list[tuple[str, Message, bool]]) -> tuple[str, list[Span]]:
    """From (header, turn, is trained) steps: the whole text, and its trained characters."""
    pieces = []
    for header, message, _ in steps:
        pieces += [header, _written(chat, header, message)]
    ends = list(accumulate(map(len, pieces)))
    spans = [
        (ends[2 * number], ends[2 * number + 1])
        for number, (_, _, is_trained) in enumerate(steps)
        if is_trained
    ]
    return "".join(pieces), spans


def _written(chat: Chat, header: str, message: Message) -> str:
    """What the model writes after the header, which may open its think block, or close it too."""
    turn = chat.render_turn(message) + chat.turn_closing
    if not opens_thinking(turn):
        # Left open, the block would make the whole turn reasoning, and its calls would never run.
        stays_open = ends_inside_thinking(header) and END_THINK not in turn
        return f"\n{END_THINK}\n\n{turn}" if stays_open else turn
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

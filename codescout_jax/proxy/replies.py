"""A sampled text as a client sees it, whole or while it grows. The pieces of a stream add up to the whole."""

from collections.abc import Callable, Sequence

from codescout_jax.chat.messages import Reply
from codescout_jax.chat.tool_calls import OPEN

THINK, END_THINK = "<think>", "</think>"


def cut_at_stop(text: str, stops: Sequence[str]) -> tuple[str, bool]:
    places = [place for stop in stops if (place := text.find(stop)) >= 0]
    return text[: min(places, default=len(text))], bool(places)


def whole_reply(text: str, thinking: bool, read_calls: Callable[[str], Reply] | None) -> Reply:
    """`thinking` says that the prompt opened a think block. Calls that can't be read stay text."""
    reasoning, spoken = _split_reasoning(text, thinking)
    content, opened, rest = spoken.partition(OPEN)
    parsed = read_calls(opened + rest) if read_calls and opened else None
    if parsed is None or any(call.error for call in parsed.tool_calls):
        return Reply(spoken, reasoning=reasoning)
    # Templates put back one newline before a call. Stripping more would make the next prompt fork from this reply.
    content = content.removesuffix("\n") if content.strip() else ""
    return Reply("\n".join(filter(None, (content, parsed.trailing))), parsed.tool_calls, reasoning)


def settled_reply(text: str, thinking: bool, stops: Sequence[str]) -> Reply:
    """As much of an unfinished text as no later token can change."""
    text = text.rstrip("\ufffd")  # perhaps half a character
    for markers in (stops, (THINK, END_THINK, OPEN)):
        begun = (
            size
            for marker in markers
            for size in range(1, len(marker))
            if text.endswith(marker[:size])
        )
        text = text[: len(text) - max(begun, default=0)]
    reasoning, spoken = _split_reasoning(text, thinking)
    return Reply(spoken.partition(OPEN)[0].rstrip(), reasoning=reasoning)


def _split_reasoning(text: str, thinking: bool) -> tuple[str | None, str]:
    if not thinking:
        if not text.lstrip().startswith(THINK):
            return None, text
        text = text.lstrip().removeprefix(THINK)
    thought, _, spoken = text.partition(END_THINK)
    return thought.strip("\n"), spoken.lstrip("\n")

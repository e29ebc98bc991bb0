"""A sampled text as a client sees it, whole or growing. A stream's pieces add up to the whole."""

from collections.abc import Callable, Sequence

from codescout_jax.chat.messages import Reply
from codescout_jax.chat.reasoning import END_THINK, THINK, split_reasoning
from codescout_jax.chat.tool_calls import OPEN


def cut_at_stop(text: str, stops: Sequence[str]) -> tuple[str, bool]:
    """The text before its first stop string, and whether it has one."""
    places = [text.find(stop) for stop in stops]
    found = [place for place in places if place >= 0]
    return text[: min(found, default=len(text))], bool(found)


def whole_reply(text: str, thinking: bool, read_calls: Callable[[str], Reply] | None) -> Reply:
    """A finished text as a reply. Calls that can't be read stay text.

    `thinking` says that the prompt opened a think block.
    """
    reasoning, answer = split_reasoning(text, thinking)
    content, opened, rest = answer.partition(OPEN)
    parsed = read_calls(opened + rest) if read_calls and opened else None
    if parsed is None or any(call.error for call in parsed.tool_calls):
        return Reply(answer, reasoning=reasoning)
    # Templates put back one newline before a call. Stripping more would make the next prompt fork
    # from this reply.
    content = content.removesuffix("\n") if content.strip() else ""
    content = "\n".join(filter(None, (content, parsed.trailing)))
    return Reply(content, parsed.tool_calls, reasoning)


def partial_reply(text: str, thinking: bool, stops: Sequence[str]) -> Reply:
    """As much of an unfinished text as no later token can change."""
    text = text.rstrip("\ufffd")  # This may be the first bytes of a character.
    text = _without_unfinished(text, stops)
    text = _without_unfinished(text, (THINK, END_THINK, OPEN))
    reasoning, answer = split_reasoning(text, thinking)
    return Reply(answer.partition(OPEN)[0].rstrip(), reasoning=reasoning)


def _without_unfinished(text: str, markers: Sequence[str]) -> str:
    """Hold back the longest ending of `text` that could still become one of the markers."""
    begun = (
        size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size])
    )
    return text[: len(text) - max(begun, default=0)]

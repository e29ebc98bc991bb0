"""A sampled text as a client sees it, whole or growing. A stream's pieces add up to the whole."""

from collections.abc import Callable, Sequence

from codescout_jax.chat.call_formats import OPENINGS
from codescout_jax.chat.messages import Reply
from codescout_jax.chat.reasoning import END_THINK, THINK, split_reasoning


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
    parsed = read_calls(answer) if read_calls else Reply(answer)
    if not parsed.tool_calls or any(call.error for call in parsed.tool_calls):
        return Reply(answer, reasoning=reasoning)
    from_first_call = answer.removeprefix(parsed.content).lstrip()
    content = answer.removesuffix(from_first_call)
    # Templates put back one newline before a call. Stripping more would make the next prompt fork
    # from this reply.
    content = content.removesuffix("\n") if content.strip() else ""
    content = "\n".join(filter(None, (content, parsed.trailing)))
    return Reply(content, parsed.tool_calls, reasoning)


def partial_reply(text: str, thinking: bool, stops: Sequence[str], has_tools: bool) -> Reply:
    """As much of an unfinished text as no later token can change."""
    text = text.rstrip("\ufffd")  # This may be the first bytes of a character.
    text = _without_unfinished(text, stops)
    text = _without_unfinished(text, (THINK, END_THINK, *OPENINGS))
    reasoning, answer = split_reasoning(text, thinking)
    if has_tools and answer.lstrip().startswith("{"):  # It may become one of Llama's calls.
        return Reply("", reasoning=reasoning)
    content, _ = cut_at_stop(answer, OPENINGS)
    return Reply(content.rstrip(), reasoning=reasoning)


def _without_unfinished(text: str, markers: Sequence[str]) -> str:
    """Hold back the longest ending of `text` that could still become one of the markers."""
    begun = (
        size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size])
    )
    return text[: len(text) - max(begun, default=0)]

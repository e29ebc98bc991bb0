"""Read an assistant's text as reasoning, content and tool calls. No text can make this raise."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from codescout_jax.chat.call_formats import CallFormat, Found
from codescout_jax.chat.messages import Reply, Tool
from codescout_jax.chat.reasoning import END_THINK, THINK, split_reasoning

# A block that is never closed must begin a line, or an answer couldn't mention the tag.
_LATER_THINKING = re.compile(
    rf"{THINK}(?:(?!{THINK}).)*?{END_THINK}|^{THINK}.*?(?:{END_THINK}|\Z)", re.DOTALL | re.MULTILINE
)


def parse_reply(
    text: str, call_format: CallFormat, tools: Sequence[Tool], thinking: bool | None = None
) -> Reply:
    """Split a turn into its parts. A call that can't be read comes back with its `error`.

    `thinking` says whether the prompt opened a think block. None is for a prompt that is not at
    hand: it did if the text, outside its calls, closes a block that it has not opened.
    """
    if thinking is None:
        prose = _without_calls(text, list(_find_calls(text, call_format, tools)))
        thinking = END_THINK in prose.partition(THINK)[0]
    reasoning, answer = split_reasoning(text, thinking)
    return replace(parse_answer(answer, call_format, tools), reasoning=reasoning)


def parse_answer(answer: str, call_format: CallFormat, tools: Sequence[Tool]) -> Reply:
    """Split what follows the reasoning. A further think block stays text, with any calls in it."""
    found = list(_find_calls(answer, call_format, tools))
    for block in _LATER_THINKING.finditer(_without_calls(answer, found)):
        found = [one for one in found if not block.start() <= one.start < block.end()]
    if not found:
        return Reply(answer)
    stray = [answer[first.end : second.start] for first, second in pairwise(found)]
    stray.append(answer[found[-1].end :])
    return Reply(
        content=answer[: found[0].start].rstrip(),
        tool_calls=tuple(one.call for one in found),
        trailing="\n".join(filter(None, map(str.strip, stray))),
    )


def _find_calls(text: str, call_format: CallFormat, tools: Sequence[Tool]) -> Iterator[Found]:
    found = call_format(text, 0, tools)
    while found:
        yield found
        found = call_format(text, found.end, tools)


def _without_calls(text: str, found: list[Found]) -> str:
    """Spaces in place of the readable calls, since a think tag in an argument is only text."""
    for one in found:
        if not one.call.error:
            text = text[: one.start].ljust(one.end) + text[one.end :]
    return text

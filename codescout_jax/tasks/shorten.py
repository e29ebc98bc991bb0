"""Shorten an issue to a budget of tokens, keeping what points to code.

In order of precedence: the title; the error and the innermost frames of the last traceback; the
code names; then as much of the beginning as still fits.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

CUT_MARK = "[...]"
FRAMES = 3
_MAX_CHARS_PER_TOKEN = 32  # Spares tokenizing megabytes to learn that they don't fit.
_MAX_LINE_CHARS = 200

_PYTHON_FRAME = re.compile(r'\s*File "?.+?"?(, line \d+|:\d+, in )|\S+\.py(:\d+:)? in \w')
_OTHER_FRAME = re.compile(r"\s+at \S.*(:\d+|\))|\s+\S+\.go:\d+|\s*#\d+ .* at \S+:\d+")
_RUNTIME_FRAME = re.compile(r"/rustc/|/src/runtime/|node:internal/|java\.base/")
_ERROR = re.compile(r"(E\s+)?([\w.]*(Error|Exception|Warning|Interrupt|Exit)\b|[\w.]+: )")
_PANIC = re.compile(r"panic: |fatal error: |thread .* panicked at")
_IN_BACKTICKS = re.compile(r"`([^`\s]{2,80})`")
_NAME = re.compile(r"[\w./]+\(?")
_LOOKS_LIKE_CODE = re.compile(r"_|[a-z][A-Z]|\w\w[./][A-Za-z]\w|\w\($")
_URL = re.compile(r"https?://\S+")


@dataclass(frozen=True)
class _Parts:
    title: str = ""
    beginning: str = ""
    traceback: tuple[str, ...] = ()
    names: tuple[str, ...] = ()

    def text(self) -> str:
        above = "\n".join(filter(None, [self.title, self.beginning, CUT_MARK, *self.traceback]))
        shown = set(code_names(above))
        names = [name for name in self.names if name not in shown]
        return f"{above}\n{' '.join(names)}" if names else above


def fits(issue: str, budget: int, count_tokens: Callable[[str], int]) -> bool:
    """Whether `issue` has at most `budget` tokens."""
    return len(issue) <= budget * _MAX_CHARS_PER_TOKEN and count_tokens(issue) <= budget


def shorten(issue: str, budget: int, count_tokens: Callable[[str], int]) -> str:
    """`issue` itself if it has at most `budget` tokens."""
    if fits(issue, budget, count_tokens):
        return issue
    max_chars = budget * _MAX_CHARS_PER_TOKEN
    title, _, body = issue.strip().partition("\n")
    title = title.strip()[:max_chars]
    body = body.strip()
    frames = _traceback(body.splitlines())
    names = code_names(body)[:budget]

    def largest(size: int, share: float, grown: Callable[[int], _Parts]) -> _Parts:
        """The largest of `grown(0)` to `grown(size)` that fits this share of the budget."""

        def tokens(count: int) -> int:
            return count_tokens(grown(count).text())

        fitting = bisect_right(range(size + 1), share * budget, key=tokens)
        return grown(max(fitting - 1, 0))

    # Each part leaves room for those after it. An issue on one line is all title.
    titled = largest(len(title), 0.5, lambda n: _Parts(_whole_words(title, n)))
    if titled.title != title:
        names = code_names(issue)[:budget]
    traced = largest(len(frames), 0.7, lambda n: replace(titled, traceback=_in_order(frames[:n])))
    named = largest(len(names), 0.85, lambda n: replace(traced, names=tuple(names[:n])))
    rest = f"{title[len(titled.title) :]}\n{body[:max_chars]}".strip()
    filled = largest(len(rest), 1, lambda n: replace(named, beginning=_whole_words(rest, n)))
    return filled.text()


def code_names(text: str) -> list[str]:
    """Words in backticks, then paths, calls and dotted, snake-case or camel-case names."""
    text = _URL.sub(" ", text)
    quoted = [name for span in _IN_BACKTICKS.findall(text) for name in _NAME.findall(span)]
    bare = filter(_LOOKS_LIKE_CODE.search, dict.fromkeys(_NAME.findall(text)))
    names = dict.fromkeys(name.rstrip("(./") for name in [*quoted, *bare])
    return [name for name in names if len(name) <= 80 and any(map(str.isalpha, name))]


def _traceback(lines: Sequence[str]) -> list[tuple[int, str]]:
    """Numbered lines of the last traceback, the most telling first."""
    lines = [line[:_MAX_LINE_CHARS] for line in lines]
    python = [number for number, line in enumerate(lines) if _PYTHON_FRAME.match(line)]
    other = [number for number, line in enumerate(lines) if _OTHER_FRAME.match(line)]
    if python:  # The innermost frame is last, and the error follows it.
        frames = python[::-1][:FRAMES]
        below = range(python[-1] + 1, len(lines))
        errors = [number for number in below if _ERROR.match(lines[number])][:1]
    elif other:  # Other languages print the error, then the innermost frame.
        start = len(other) - 1
        while start and other[start] - other[start - 1] <= 2:
            start -= 1
        own = [number for number in other[start:] if not _RUNTIME_FRAME.search(lines[number])]
        frames = (own or other[start:])[:FRAMES]
        errors = _error_above(lines, other[start])
    else:
        return []
    return [(number, lines[number].strip()) for number in [frames[0], *errors, *frames[1:]]]


def _error_above(lines: Sequence[str], frame: int) -> list[int]:
    """The line before the first frame; but Go and Rust put a few lines between."""
    for number in reversed(range(frame)[-8:]):
        if _PANIC.match(lines[number]):
            # Rust's message has a line of its own, after the place.
            return [number, number + 1] if lines[number].endswith(":") else [number]
    return [frame - 1] if frame else []


def _in_order(numbered: Sequence[tuple[int, str]]) -> tuple[str, ...]:
    return tuple(line for _, line in sorted(numbered))


def _whole_words(text: str, length: int) -> str:
    """At most `length` characters, cut between words: half a name would mislead a search."""
    if length >= len(text):
        return text
    head = text[: length + 1]
    end = max(head.rfind(" "), head.rfind("\n"))
    # Some scripts have no spaces, and must be cut anywhere.
    return text[: end if end > 0 and length - end < 80 else length].rstrip()

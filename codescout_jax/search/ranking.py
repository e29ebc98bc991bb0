"""Rank a repository's functions for a query, asked while working on an issue.

Each signal is scaled so that its best entry has 1. On the weights, see docs/localization.md.
"""

import re
from functools import cached_property

import numpy as np

from codescout_jax.search.entries import Entry
from codescout_jax.search.index import Field, Index, Scores, words

_QUERY_WEIGHTS: dict[Field, float] = {"body": 3, "file_body": 3, "path": 1, "name": 1}
_ISSUE_WEIGHTS: dict[Field, float] = {
    "body": 3,
    "file_body": 1,
    "path": 1,
    "name": 2,
    "exact_name": 2,
    "exact_class": 1,
}
_NAMED_FILE_WEIGHT = 2.0
_LAST_FRAME_WEIGHT = 1.5
_ISSUE_FLOOR = 0.05  # So that the query can find what shares no word with the issue.

_EMPTY_WORDS = """
    hi hello hey all there thanks a the to of is what you your how did do it this
    bug issue problem report summary description describe overview context feature request
    expected actual current observed behavior behaviour result happened steps reproduce
    traceback most recent call last python py console
"""

_PATH = re.compile(r"[\w./\\-]+")
_FRAME = re.compile(r'File "([^"\n]+)", line \d+, in (\w+)')


def title(issue: str) -> str:
    """The first line that says something: not a template's heading or comment, or a greeting."""
    empty = set(words(_EMPTY_WORDS))
    lines = (line.strip() for line in issue.splitlines())
    for line in lines:
        if set(words(line)) - empty and not line.startswith("<!--"):
            return line
    return ""


class Ranker:
    """Searches one index on behalf of one issue."""

    def __init__(self, index: Index, issue: str) -> None:
        self._index = index
        self._issue = issue

    def search(self, query: str, count: int) -> list[Entry]:
        """The best entries, best first.

        The query decides what can be found, and the issue helps to order it: fully if all the
        query's words are in the issue, and not at all if none is. A query that is just a
        function's name puts that function first.
        """
        asked = set(words(query))
        signals = {field: self._signal(field, query) for field in _QUERY_WEIGHTS}
        of_query = sum(weight * signals[field] for field, weight in _QUERY_WEIGHTS.items())
        shared = len(asked & self._issue_words) / max(len(asked), 1)
        scores = np.sqrt(of_query) * (_ISSUE_FLOOR + self._issue_scores) ** shared

        name = query.strip().removesuffix("()")
        entries = self._index.entries
        named = np.array([name in (entry.name, entry.function_name) for entry in entries], bool)
        named &= bool(name)
        holds_a_word = signals["body"] > 0  # Others match only through the rest of their file.
        order = np.lexsort((-scores, ~holds_a_word, ~named))
        found = order[(scores > 0)[order] | named[order]]
        return _distinct([entries[row] for row in found[: 8 * count]])[:count]

    def best_guess(self) -> Entry | None:
        """The baseline's answer: the first hit for the title, or else for the whole issue."""
        heading = title(self._issue)
        # A text that opens with something else is an issue's body, pasted without its title.
        hits = self.search(heading, 1) if self._issue.lstrip().startswith(heading) else []
        hits = hits or self.search(self._issue, 1)
        return hits[0] if hits else None

    @cached_property
    def _issue_words(self) -> set[str]:
        return set(words(self._issue))

    @cached_property
    def _issue_scores(self) -> Scores:
        scores = _NAMED_FILE_WEIGHT * self._named_files() + _LAST_FRAME_WEIGHT * self._last_frame()
        for field, weight in _ISSUE_WEIGHTS.items():
            scores += weight * self._signal(field, self._issue)
        return _scaled(scores)

    def _signal(self, field: Field, text: str) -> Scores:
        return _scaled(self._index.scores(field, text))

    def _named_files(self) -> Scores:
        named = {_tail(path.rstrip(".")) for path in _PATH.findall(self._issue)}
        named |= {tail.rpartition("/")[2] for tail in named}  # For files at the repository's top.
        is_named = np.array([_tail(file) in named for file in self._index.files], float)
        return self._index.by_entry(is_named)

    def _last_frame(self) -> Scores:
        """1 for the function of a Python traceback's last frame that lies in this repository."""
        frames = [(_tail(path), name) for path, name in _FRAME.findall(self._issue)]
        if not frames:
            return np.zeros(len(self._index.entries))
        places = [(_tail(entry.file), entry.function_name) for entry in self._index.entries]
        known = set(places)
        last = next((frame for frame in reversed(frames) if frame in known), None)
        return np.array([place == last for place in places], float)


def _tail(path: str) -> str:
    """A file with its folder: what a path on the reporter's machine shares with ours."""
    return "/".join(path.replace("\\", "/").split("/")[-2:])


def _scaled(scores: Scores) -> Scores:
    return scores / (scores.max(initial=0) or 1)


def _distinct(entries: list[Entry]) -> list[Entry]:
    """Overloads, and a property's getter and setter, are one location in an answer."""
    first: dict[tuple[str, str], Entry] = {}
    for entry in entries:
        first.setdefault((entry.file, entry.name), entry)
    return list(first.values())

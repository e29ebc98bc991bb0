"""Demonstrations from a task's labels.

The teacher knows the answer, but writes only words that the conversation has shown. It uses the
labels to choose among them: it rehearses calls in a sandbox of its own, and makes the one that
shows the most. It answers once a labelled function is in view.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from codescout_jax.chat.messages import Message, Reply, Tool, ToolCall
from codescout_jax.config.env import LocalizationSettings
from codescout_jax.envs.localization.answers import score_levels, to_levels
from codescout_jax.envs.localization.evidence import Evidence, names_in
from codescout_jax.envs.localization.search import Indexes, finish_reply
from codescout_jax.envs.localization.session import LocalizationSession
from codescout_jax.episodes.records import Call
from codescout_jax.search.index import Index, words
from codescout_jax.search.ranking import title
from codescout_jax.syntax.languages import parsed_language
from codescout_jax.tasks.task import Locations, Task

Turn = tuple[ToolCall, ...]

_TITLE_WORDS = 20
_TRIED_WORDS = 6
# Patterns for the lines that open a function and a class.
_HEADERS = {
    "Python": (r"^\s*(async )?(def|class) ", "^class "),
    "Go": ("^(func|type) ", "^type "),
    "Rust": (r"\bfn ", r"^(impl|(pub )?(struct|enum|trait))\b"),
}
_OTHER_HEADERS = (r"^\s{0,4}\w[^;]*\([^;]*$", r"\b(class|struct|interface) ")


class LabelTeacher:
    """The policy of one demonstration. Its answer is empty if no call can show a labelled file."""

    def __init__(
        self,
        task: Task,
        open_session: Callable[[], AbstractAsyncContextManager[LocalizationSession]],
        indexes: Indexes,
        settings: LocalizationSettings,
        max_turns: int,
    ) -> None:
        self._issue = task.problem_statement
        self._gold = task.gold or Locations()
        self._open_session = open_session
        self._indexes = indexes
        self._settings = settings
        self._turns_left = max_turns
        self.calls: list[Call] = []

    async def reply(self, messages: list[Message], tools: list[Tool]) -> Reply:
        """More tool calls while they can show more of the labels, and then the answer."""
        self._turns_left -= 1
        evidence = Evidence.of(messages, self._issue)
        turn: Turn = ()
        if self._turns_left and not self._is_enough(evidence):
            turn = self._opening_search(evidence) or await self._best_turn(evidence)
        return Reply(tool_calls=turn) if turn else finish_reply(evidence.answer(self._gold))

    def _opening_search(self, evidence: Evidence) -> Turn:
        """Search for the title, whatever the labels say: at first a model has nothing better."""
        if evidence.calls or not self._settings.search:
            return ()
        seen = set(evidence.issue_words)
        # Quotes and backslashes are left out, because small models garble JSON's escapes.
        pieces = re.sub(r'["\\]', " ", title(self._issue)).split()
        shown = [piece for piece in pieces if seen.issuperset(re.findall(r"\w+", piece))]
        return _search(shown[:_TITLE_WORDS]) if shown else ()

    async def _best_turn(self, evidence: Evidence) -> Turn:
        """The first turn that shows the most of the labels. Empty if none shows anything new."""
        best: Turn = ()
        best_score = self._score(evidence)
        async with self._open_session() as rehearsal:
            index = await self._indexes.of_snapshot(rehearsal.tree)
            for turn in self._candidates(evidence, rehearsal.tree, index):
                shown = await rehearsal.step(Reply(tool_calls=turn))
                assert isinstance(shown, list)
                commands = [call.arguments.get("command", "") for call in turn]
                made = zip(commands, [message["content"] for message in shown], strict=True)
                after = replace(evidence, calls=(*evidence.calls, *made))
                if self._is_enough(after):
                    return turn
                if self._score(after) > best_score:
                    best = turn
                    best_score = self._score(after)
        return best

    def _candidates(self, evidence: Evidence, tree: Path, index: Index) -> Iterator[Turn]:
        files = [file for file in sorted(self._gold.files) if _is_plain_file(tree, file)]
        in_view = {location.file for location in evidence.answer(self._gold)}
        texts = {file: (tree / file).read_text(errors="replace") for file in files}
        telling = {
            file: _telling_words(evidence, self._labelled_code(file, texts[file], index), index)
            for file in files
        }
        if self._settings.search:
            for file in files:
                yield from _searches(telling[file])
        for file in files:
            if file in in_view:
                limit = self._settings.max_calls_per_turn
                yield from (turn for turn in _outlines(file, telling[file]) if len(turn) <= limit)
            else:
                yield from _listings(_telling_words(evidence, f"{file}\n{texts[file]}", index))

    def _labelled_code(self, file: str, text: str, index: Index) -> str:
        """The labelled functions with their names; or else the labelled classes, or the file."""
        own = [entry for entry in index.entries if entry.file == file]
        functions = names_in(file, self._gold.functions)
        classes = names_in(file, self._gold.modules)
        entries = [entry for entry in own if entry.name in functions]
        if not entries:
            entries = [entry for entry in own if entry.class_name in classes]
        lines = text.split("\n")
        code = []
        for entry in entries:
            code += [entry.name, *lines[entry.start_line - 1 : entry.end_line]]
        return "\n".join(code) or f"{file}\n{text}"

    def _score(self, evidence: Evidence) -> float:
        scores = score_levels(to_levels(evidence.answer(self._gold)), self._gold)
        return sum(score.f1 for score in scores.values())

    def _is_enough(self, evidence: Evidence) -> bool:
        """Whether something is in view at the finest level that has labels."""
        found = to_levels(evidence.answer(self._gold))
        if self._gold.functions:
            return bool(found.functions)
        return bool(found.modules if self._gold.modules else found.files)


def _telling_words(evidence: Evidence, code: str, index: Index) -> list[str]:
    """Seen words that `code` holds too: the issue's before the tools', and the rarest first."""
    held = set(words(code))
    stems = {word: words(word) for word in evidence.words() if len(word) > 2}
    shared = [word for word, own in stems.items() if own and held.issuperset(own)]
    of_issue = set(evidence.issue_words)
    shared.sort(key=lambda word: (word not in of_issue, min(map(index.files_with, stems[word]))))
    distinct = {tuple(stems[word]): word for word in reversed(shared)}
    return [word for word in shared if word in distinct.values()][:_TRIED_WORDS]


def _searches(telling: list[str]) -> Iterator[Turn]:
    """Searches for the three best words, for each pair, and for each word alone."""
    if len(telling) > 2:
        yield _search(telling[:3])
    yield from map(_search, combinations(telling, 2))
    yield from (_search([word]) for word in telling)


def _listings(telling: list[str]) -> Iterator[Turn]:
    """Commands that list the files with a word, or with two."""
    yield from ((_terminal(f"rg -li {word}"),) for word in telling)
    for first, second in combinations(telling, 2):
        yield (_terminal(f"rg -li {first} | xargs rg -li {second}"),)


def _outlines(file: str, telling: list[str]) -> Iterator[Turn]:
    """Commands that show the header above each use of a word, then all the headers."""
    functions, classes = _HEADERS.get(parsed_language(file) or "", _OTHER_HEADERS)
    path = shlex.quote(file)
    commands = [f"rg -ni '{functions}|{word}' {path} | rg -i -B1 {word}" for word in telling]
    for command in [*commands, f"rg -n '{functions}' {path}"]:
        yield (_terminal(command),)
        yield (_terminal(command), _terminal(f"rg -n '{classes}' {path}"))


def _is_plain_file(tree: Path, file: str) -> bool:
    """Labels are the user's text, and must not lead out of the snapshot."""
    return (tree / file).resolve().is_relative_to(tree.resolve()) and (tree / file).is_file()


def _search(query: Sequence[str]) -> Turn:
    return (ToolCall("search", {"query": " ".join(query)}),)


def _terminal(command: str) -> ToolCall:
    return ToolCall("terminal", {"command": command})

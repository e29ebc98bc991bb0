"""Ranked search in a task's repository: the agent's `search` tool, and the `bm25` baseline."""

import json
import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path

from codescout_jax.chat.messages import Message, Reply, Tool, ToolCall
from codescout_jax.envs.localization.answers import Location
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.episodes.records import Call
from codescout_jax.errors import CodeScoutError
from codescout_jax.search.cache import IndexCache
from codescout_jax.search.entries import Entry, files_in
from codescout_jax.search.index import Index
from codescout_jax.search.ranking import Ranker
from codescout_jax.tasks.task import Task
from sandboxes.threads import call_in_thread

logger = logging.getLogger(__name__)

BASELINE = "bm25"
"""The model name that stands for the keyword search."""
MAX_QUERY_CHARS = 100_000
_SIGNATURE_CHARS = 80


class Indexes:
    """The indexes of snapshots, cached under `cache_root`."""

    def __init__(self, cache_root: Path) -> None:
        self._cache = IndexCache(cache_root / "search")
        self._of_snapshot = lru_cache(maxsize=32)(lambda tree: self.of_files(tree, files_in(tree)))
        self._warned_of: set[str] = set()

    async def of_snapshot(self, tree: Path) -> Index:
        """Kept in memory, since a snapshot never changes. It holds just what its sandbox shows."""
        return await call_in_thread(partial(self._of_snapshot, tree), "search")

    def of_files(self, folder: Path, paths: Iterable[str]) -> Index:
        """Warns, once for each reason, of source files that are not indexed in full."""
        try:
            index = self._cache.open(folder, paths)
        except (OSError, ValueError) as error:  # tantivy reports a full disk as a ValueError.
            raise CodeScoutError(
                f"Can't make or read a search index: {error}. "
                "Set repos.cache_dir to a writable folder with space, "
                "or delete its `search` folder."
            ) from error
        for reason in sorted(index.skipped.keys() - self._warned_of):
            self._warned_of.add(reason)
            logger.warning("Search index: %d source file(s) %s.", index.skipped[reason], reason)
        return index


def describe_hits(hits: Sequence[Entry]) -> str:
    """What the agent reads: for each hit its location, its lines and its signature.

    The location is spelled as an answer spells it, because a small model that has to respell it
    mixes the hits up.
    """
    lines = []
    for hit in hits:
        line = f"{spelled(location_of(hit))} {hit.start_line}-{hit.end_line}"
        signature = hit.signature
        if len(signature) > _SIGNATURE_CHARS:
            signature = signature[:_SIGNATURE_CHARS].rpartition(" ")[0] + " ..."
        lines.append(f"{line}: {signature}" if signature else line)
    return "\n".join(lines) or "[no match]"


def spelled(location: Location) -> str:
    """As JSON, in the form that `localization_finish` takes."""
    return json.dumps(location.model_dump(exclude_none=True), ensure_ascii=False)


def location_of(entry: Entry) -> Location:
    """The answer that names just this hit."""
    return Location(file=entry.file, class_name=entry.class_name, function_name=entry.function_name)


def baseline_answer(index: Index, issue: str) -> list[Location]:
    """One function and its file; nothing if the issue shares no word with the code."""
    guess = Ranker(index, issue).best_guess()
    return [location_of(guess)] if guess else []


def finish_reply(answer: Sequence[Location]) -> Reply:
    """The turn that hands in `answer`."""
    locations = [location.model_dump(exclude_none=True) for location in answer]
    return Reply(tool_calls=(ToolCall("localization_finish", {"locations": locations}),))


class BaselinePolicy:
    """The keyword search as a policy, so that it is graded, stored and compared as any model is."""

    def __init__(self, task: Task, workspaces: Workspaces, indexes: Indexes) -> None:
        self._task = task
        self._workspaces = workspaces
        self._indexes = indexes
        self.calls: list[Call] = []
        self.usage = [(0, 0)]
        """Its one turn reads and writes no tokens."""

    async def answer(self) -> list[Location]:
        """The best guess from the issue's words alone."""
        async with self._workspaces.snapshot(self._task) as tree:
            index = await self._indexes.of_snapshot(tree)
        ranking = partial(baseline_answer, index, self._task.problem_statement)
        return await call_in_thread(ranking, "search")

    async def reply(self, messages: list[Message], tools: list[Tool]) -> Reply:
        """Hand in the answer in the first turn."""
        return finish_reply(await self.answer())

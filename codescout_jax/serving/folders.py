"""A served folder, with an index and a copy that are made again only when it changes."""

import os
import time
from collections.abc import Collection
from pathlib import Path

from codescout_jax.envs.localization.search import Indexes
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation.worktree import working_files
from codescout_jax.search.index import Index
from sandboxes.folders import commit_files
from sandboxes.git import GitError

REPOSITORIES = "repos"
"""Under the scratch folder, where the copies are committed."""
_TICK_NANOSECONDS = 2 * 10**9  # The coarsest clock that a file system has.


class Folder:
    """`repo` names its copy, as a task's repository."""

    def __init__(self, path: Path, scratch: Path, repo: str) -> None:
        self.path = path.resolve()
        self.names = {str(path), str(self.path), self.path.name}
        self.repo = repo
        self._scratch = scratch
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._warned_of: set[Path] = set()
        self._is_settled = False
        self._index: Index | None = None
        self._commit: str | None = None
        self.refresh()

    @property
    def files(self) -> Collection[str]:
        """Relative paths, as of the last `refresh`."""
        return self._stamps.keys()

    def refresh(self) -> None:
        """Look at every file's size and times."""
        began = time.time_ns()
        files = working_files(self.path, self._scratch, self._warned_of)
        stamps: dict[str, tuple[int, ...]] = {
            name: (own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns)
            for name, own in files.items()
        }
        if stamps != self._stamps or not self._is_settled:
            self._index = None
            self._commit = None
        self._stamps = stamps
        self.bytes = sum(own.st_size for own in files.values())
        # A file that was written just now may be written again, and keep its times.
        self._is_settled = all(
            abs(began - own.st_ctime_ns) > _TICK_NANOSECONDS for own in files.values()
        )

    def index(self, indexes: Indexes) -> Index:
        """Of its source files."""
        if self._index is None:
            self._index = indexes.of_files(self.path, self.files)
        return self._index

    def commit(self) -> str:
        """Of its copy, which a sandbox can show."""
        if self._commit is None:
            repository = self._scratch / REPOSITORIES / self.repo
            names = [os.fsencode(name) for name in self.files]
            try:
                self._commit = commit_files(repository, self.path, names, "")
            except GitError as error:
                raise CodeScoutError(
                    f"Can't copy {self.path} ({error}). Check that its files are readable."
                ) from error
        return self._commit

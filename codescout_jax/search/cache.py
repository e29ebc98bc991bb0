"""Indexes on disk, found again by the content of the files. Safe across threads and processes.

KEY/       an index
KEY.lock   held while the index is built, opened or removed; its time is the last use
"""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from codescout_jax.search.entries import read_sources
from codescout_jax.search.index import FORMAT_VERSION, Index, write_index
from sandboxes.files import locked, staged, staging_area

CAP_BYTES = 4 * 2**30


class IndexCache:
    """Keeps indexes in `folder`, and removes the least recently used past `cap_bytes`."""

    def __init__(self, folder: Path, cap_bytes: int = CAP_BYTES) -> None:
        self._folder = folder
        self._cap_bytes = cap_bytes
        self._sizes: dict[Path, int] = {}

    def open(self, root: Path, paths: Iterable[str]) -> Index:
        """The index of these files under `root`, built if no earlier one had the same content."""
        skipped: Counter[str] = Counter()
        sources = read_sources(root, paths, skipped)
        entry = self._folder / _key(sources, skipped)
        with locked(entry.with_suffix(".lock")):
            os.utime(entry.with_suffix(".lock"))
            if not entry.exists():
                with staged(entry) as draft:
                    write_index(draft, sources, skipped)
                self._evict()
            return Index(entry)

    def _evict(self) -> None:
        """Remove the oldest indexes. An open one still works, as its files are mapped in memory."""
        last_use = {}
        sizes = {}
        for lock in self._folder.glob("*.lock"):
            with suppress(FileNotFoundError):  # Another process has just removed it.
                last_use[lock] = lock.stat().st_mtime_ns
                sizes[lock] = self._size(lock.with_suffix(""))
        total = sum(sizes.values())
        for lock in sorted(sizes, key=last_use.__getitem__):
            if total <= self._cap_bytes:
                return
            with suppress(BlockingIOError), locked(lock, wait=False):
                _remove(lock.with_suffix(""))
                lock.unlink()
                total -= sizes[lock]

    def _size(self, entry: Path) -> int:
        if not self._sizes.get(entry):
            self._sizes[entry] = sum(path.stat().st_size for path in entry.rglob("*"))
        return self._sizes[entry]


def _remove(entry: Path) -> None:
    trash = staging_area(entry)
    shutil.rmtree(trash, ignore_errors=True)
    if entry.exists():
        entry.rename(trash)  # First, so that half an index is never taken for a whole one.
        shutil.rmtree(trash)


def _key(sources: dict[str, bytes], skipped: Counter[str]) -> str:
    digest = hashlib.sha256(f"{FORMAT_VERSION} {version('tantivy')} {skipped}".encode())
    for path, source in sources.items():
        digest.update(f"\0{path}\0{len(source)}\0".encode())
        digest.update(source)
    return digest.hexdigest()[:32]

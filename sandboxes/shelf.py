"""A cache of folders under a size cap, which processes share. The least recently used go first.

KEY/        the entry           KEY.lease     held shared by each user; its time is the last use
KEY/bytes   its size on disk    KEY.build     held by the one builder
total       the sum of the sizes, so that adding an entry need not look at the others
building/   a mark for each build that has begun and not ended
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sandboxes.files import discard, locked, staged

logger = logging.getLogger(__name__)


class _Listed(NamedTuple):
    used_at: int
    key: str


class Shelf:
    """The entries in `folder`. One that is leased is never evicted."""

    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self._folder = folder
        self._cap_bytes = cap_bytes
        self._over_cap = False
        self._oldest_first: deque[_Listed] = deque()
        self._evicting = threading.Lock()

    @contextmanager
    def lease(self, key: str) -> Iterator[Path]:
        """The entry's folder, which may not exist yet."""
        lease = self._folder / f"{key}.lease"
        try:
            with locked(lease, shared=True):
                os.utime(lease)
                yield self._folder / key
        finally:
            if self._over_cap:
                self._evict()

    def ensure(
        self, entry: Path, is_whole: Callable[[], bool], build: Callable[[Path], int]
    ) -> None:
        """Build a leased entry unless it is whole. `build` fills a folder, and returns its size."""
        if is_whole():
            return
        with locked(entry.with_suffix(".build")):
            if is_whole():  # Someone else was first.
                return
            mark = self._folder / "building" / entry.name
            mark.parent.mkdir(exist_ok=True)
            mark.touch()
            if entry.exists():
                logger.warning("%s may have lost files. It is built again.", entry)
                self._remove(entry)
            with staged(entry) as folder:
                size = build(folder)
                (folder / "bytes").write_text(str(size))
                self._add(size)  # First: a total that is too high is mended by the next listing.
            mark.unlink()
        self._sweep()
        self._evict()

    def _sweep(self) -> None:
        """Remove what killed or failed builders left."""
        for mark in (self._folder / "building").iterdir():
            entry = self._folder / mark.name
            with suppress(BlockingIOError), locked(entry.with_suffix(".lease"), wait=False):
                if not entry.exists():
                    self._forget(entry)
                mark.unlink(missing_ok=True)

    def _evict(self) -> None:
        """One listing serves for as many evictions as it has entries."""
        with self._evicting:
            has_listed = False
            while self._add(0) > self._cap_bytes:
                if self._oldest_first:
                    self._evict_if_unused(self._oldest_first.popleft())
                elif has_listed:
                    break  # The rest are in use.
                else:
                    self._list()
                    has_listed = True
            self._over_cap = self._add(0) > self._cap_bytes

    def _evict_if_unused(self, listed: _Listed) -> None:
        entry = self._folder / listed.key
        lease = entry.with_suffix(".lease")
        with suppress(BlockingIOError, FileNotFoundError):
            if lease.stat().st_mtime_ns == listed.used_at:
                with locked(lease, wait=False):
                    self._forget(entry)

    def _list(self) -> None:
        listed = []
        with locked(self._folder / "total"):
            for lease in self._folder.glob("*.lease"):
                with suppress(FileNotFoundError):  # Another process evicted it.
                    listed.append(_Listed(lease.stat().st_mtime_ns, lease.stem))
            (self._folder / "total").write_text(str(self._measure()))
        self._oldest_first = deque(sorted(listed))

    def _forget(self, entry: Path) -> None:
        self._remove(entry)
        entry.with_suffix(".build").unlink(missing_ok=True)
        entry.with_suffix(".lease").unlink()

    def _remove(self, entry: Path) -> None:
        size = _size(entry)
        self._add(-size)
        discard(entry)

    def _add(self, size: int) -> int:
        """Change the total, and return it. It is measured if it has never been."""
        ledger = self._folder / "total"
        with locked(ledger):
            text = ledger.read_text()
            total = (int(text) if text.isdecimal() else self._measure()) + size
            if str(total) != text:
                ledger.write_text(str(total))
        return total

    def _measure(self) -> int:
        return sum(_size(lease.with_suffix("")) for lease in self._folder.glob("*.lease"))


def _size(entry: Path) -> int:
    """0 for one that is not built."""
    try:
        return int((entry / "bytes").read_text())
    except FileNotFoundError:
        return 0

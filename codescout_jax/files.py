"""Writes that a crash can't leave half done, and that two processes can't mix."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from codescout_jax.errors import CodeScoutError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def sole_writer(folder: Path, complaint: str) -> Iterator[None]:
    """Make the folder and hold it. If another process does, fail at once with `complaint`."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # Not thread-local: with several hosts, one thread takes the lock and another gives it back.
        lock = FileLock(folder / ".lock", timeout=0, thread_local=False).acquire()
    except Timeout as error:
        raise CodeScoutError(complaint) from error
    with lock:
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """As `replacing`, for a flat folder. Whatever was at `path` is deleted."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    old = path.with_name(f".{path.name}.old")
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in draft.iterdir():
            # safetensors makes files that only their owner can read.
            written.chmod(draft.stat().st_mode & 0o666)
            with written.open("rb") as file:
                os.fsync(file.fileno())
        if not path.exists():
            draft.rename(path)
        elif not _exchange(draft, path):
            # With two renames the folder is absent for an instant, but never partial.
            path.rename(old)
            draft.rename(path)
            shutil.rmtree(old)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. Linux can, on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    return rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0

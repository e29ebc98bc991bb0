"""Locks and folders that stay sound when their process is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold a lock between threads and processes; without `wait`, BlockingIOError if it is taken.

    Whoever holds it exclusively may delete the file. `filelock` offers neither that nor a shared
    flock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, operation)
            if _still_named(descriptor, path):
                yield
                return
        finally:
            os.close(descriptor)


def _still_named(descriptor: int, path: Path) -> bool:
    """False if the last holder deleted the file while we waited for it."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def staging_area(target: Path) -> Path:
    """The folder beside `target` that holds it while it is half built or half deleted."""
    return target.with_name(f"{target.name}~partial")


def discard(target: Path) -> None:
    """Remove the folder, if it exists, and what a killed builder left. The caller holds a lock."""
    trash = staging_area(target)
    shutil.rmtree(trash, ignore_errors=True)
    if target.exists():
        target.rename(trash)  # First, so that a half-deleted tree is never taken for a whole one.
        shutil.rmtree(trash)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A new folder that becomes `target` in one step if the block succeeds.

    The caller holds a lock on `target`.
    """
    area = staging_area(target)
    shutil.rmtree(area, ignore_errors=True)
    area.mkdir(parents=True, exist_ok=True)
    try:
        # A fresh name each time: the git of a killed builder may still be writing to the last one.
        folder = Path(tempfile.mkdtemp(dir=area)) / "new"
        folder.mkdir()
        yield folder
        folder.rename(target)
    finally:
        shutil.rmtree(area, ignore_errors=True)

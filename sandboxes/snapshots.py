"""The files of one commit and patch: built once, shared, and evicted when least recently used.

KEY/tree    the files           KEY.lease   held shared by each user; its time is the last use
KEY/bytes   their size on disk  KEY.build   held by the one builder
KEY/census  what the tree held when it was built
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandboxes.census import is_whole, record_census
from sandboxes.errors import SandboxError
from sandboxes.files import discard, locked, staged
from sandboxes.git import GitError, git, init_verbatim

logger = logging.getLogger(__name__)

FILE_TIME = 946_684_800  # 2000-01-01: archive formats refuse times before 1980.


class Snapshots:
    """A cache of checked-out trees in `folder`, kept under `cap_bytes`. Processes may share it."""

    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self._folder = folder
        self._cap_bytes = cap_bytes
        self._sizes: dict[str, int] = {}
        self._over_cap = False

    @contextmanager
    def lease(
        self, git_dir: Path, commit: str, patch: str, owner: int | None = None
    ) -> Iterator[Path]:
        """The tree of this commit and patch, built if need be. It is not evicted in the block."""
        patch_bytes = _encode(patch)
        key = commit if owner is None else f"{commit} {owner}"
        entry = self._folder / hashlib.sha256(key.encode() + b"\0" + patch_bytes).hexdigest()[:32]
        try:
            with locked(entry.with_suffix(".lease"), shared=True):
                os.utime(entry.with_suffix(".lease"))
                is_ready = is_whole(entry, entry / "tree")
                if not is_ready and self._build(entry, git_dir, commit, patch_bytes, owner):
                    self._evict()
                yield entry / "tree"
        finally:
            if self._over_cap:
                self._evict()

    def _build(
        self, entry: Path, git_dir: Path, commit: str, patch: bytes, owner: int | None
    ) -> bool:
        """False if someone else built it meanwhile."""
        with locked(entry.with_suffix(".build")):
            if is_whole(entry, entry / "tree"):
                return False
            if entry.exists():
                logger.warning("The snapshot %s may have lost files. It is built again.", entry)
                discard(entry)
            with staged(entry) as folder:
                _check_out(git_dir, commit, patch, folder)
                (folder / "bytes").write_text(str(_fix_times_and_measure(folder / "tree", owner)))
                record_census(folder, folder / "tree")
            return True

    def _evict(self) -> None:
        """Remove what killed builders left, then the oldest snapshots until the rest fit.

        Leased ones stay.
        """
        entries = []
        for lease in self._folder.glob("*.lease"):
            with suppress(FileNotFoundError):  # Another process evicted it.
                entries.append((lease.stat().st_mtime_ns, lease, self._size(lease.with_suffix(""))))
        total = sum(size for _, _, size in entries)
        for _, lease, size in sorted(entries):
            if size and total <= self._cap_bytes:
                continue
            with suppress(BlockingIOError), locked(lease, wait=False):
                entry = lease.with_suffix("")
                if size or not entry.exists():
                    _remove(entry)
                    self._sizes.pop(entry.name, None)
                    total -= size
        self._over_cap = total > self._cap_bytes

    def _size(self, entry: Path) -> int:
        """0 for one that is not built."""
        size = self._sizes.get(entry.name, 0)
        with suppress(FileNotFoundError):
            size = self._sizes[entry.name] = size or int((entry / "bytes").read_text())
        return size


def _remove(entry: Path) -> None:
    discard(entry)
    entry.with_suffix(".build").unlink(missing_ok=True)
    entry.with_suffix(".lease").unlink()


def _encode(patch: str) -> bytes:
    if not patch.strip():
        return b""
    try:
        return (patch if patch.endswith("\n") else patch + "\n").encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise SandboxError(
            f"The task's patch is not valid Unicode ({error}). Mend or drop the task."
        ) from error


def _check_out(git_dir: Path, commit: str, patch: bytes, folder: Path) -> None:
    """Write `folder/tree`. The mirror is only read.

    The patch goes into an index, and then all files are written in one pass. Patching files on disk
    would give the answer away through their change times, birth times and inode numbers, which
    can't be set.
    """
    scratch = folder / "git"
    tree = folder / "tree"
    init_verbatim(scratch, "sha256" if len(commit) == 64 else "sha1")
    alternates = scratch / "objects" / "info" / "alternates"
    alternates.write_bytes(os.fsencode(git_dir / "objects") + b"\n")
    tree.mkdir()
    tree.chmod(0o755)
    here = ("--git-dir", scratch, "--work-tree", tree)
    try:
        git(*here, "read-tree", commit, cwd=tree)
        if patch:
            try:
                git(*here, "apply", "--cached", "--whitespace=nowarn", stdin=patch, cwd=tree)
            except GitError as error:
                raise SandboxError(
                    f"The task's patch does not apply to commit {commit[:12]} ({error}). "
                    "Check its base_commit."
                ) from error
        git(*here, "checkout-index", "--all", cwd=tree)
    except GitError as error:
        raise SandboxError(
            f"Can't check out commit {commit[:12]} of {git_dir} ({error}). "
            f"It must be a complete clone, and {folder.parents[2]} needs free space."
        ) from error
    shutil.rmtree(scratch)


def _fix_times_and_measure(tree: Path, owner: int | None) -> int:
    total = 0
    for _, folders, files, parent in os.fwalk(tree):
        # Setting a time updates the change time. Going by name keeps those from showing which files
        # were patched.
        for name in sorted(folders + files):
            total += os.stat(name, dir_fd=parent, follow_symlinks=False).st_blocks * 512
            if owner is not None:
                os.chown(name, owner, owner, dir_fd=parent, follow_symlinks=False)
            os.utime(name, (FILE_TIME, FILE_TIME), dir_fd=parent, follow_symlinks=False)
    if owner is not None:
        os.chown(tree, owner, owner)
        tree.parent.chmod(0o700)  # That user on the host must not reach it.
    os.utime(tree, (FILE_TIME, FILE_TIME))
    return total + 4096

"""The files of one commit and patch: built once, and shared by all that need them."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sandboxes.census import is_whole, record_census
from sandboxes.errors import SandboxError
from sandboxes.git import GitError, git, init_verbatim
from sandboxes.shelf import Shelf

FILE_TIME = 946_684_800  # 2000-01-01: archive formats refuse times before 1980.


class Snapshots:
    """A cache of checked-out trees in `folder`, kept under `cap_bytes`. Processes may share it."""

    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self._shelf = Shelf(folder, cap_bytes)

    @contextmanager
    def lease(
        self,
        git_dir: Path,
        commit: str,
        patch: str,
        owner: int | None = None,
        without: Sequence[str] = (),
    ) -> Iterator[Path]:
        """The tree of this commit and patch, built if need be. It is not evicted in the block."""
        patch_bytes = _encode(patch)
        state = commit if owner is None else f"{commit} {owner}"
        state += repr(sorted(without)) if without else ""
        key = hashlib.sha256(state.encode() + b"\0" + patch_bytes).hexdigest()[:32]

        def build(folder: Path) -> int:
            _check_out(git_dir, commit, patch_bytes, without, folder)
            size = _fix_times_and_measure(folder / "tree", owner)
            record_census(folder, folder / "tree")
            return size

        with self._shelf.lease(key) as entry:
            self._shelf.ensure(entry, lambda: is_whole(entry, entry / "tree"), build)
            yield entry / "tree"


def _encode(patch: str) -> bytes:
    if not patch.strip():
        return b""
    try:
        return (patch if patch.endswith("\n") else patch + "\n").encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise SandboxError(
            f"The task's patch is not valid Unicode ({error}). Mend or drop the task."
        ) from error


def _check_out(
    git_dir: Path, commit: str, patch: bytes, without: Sequence[str], folder: Path
) -> None:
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
        if without:
            listed = set(git(*here, "ls-files", "-z", cwd=tree).split("\0")) & set(without)
            names = b"".join(os.fsencode(name) + b"\0" for name in listed)
            git(*here, "update-index", "--force-remove", "-z", "--stdin", stdin=names, cwd=tree)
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

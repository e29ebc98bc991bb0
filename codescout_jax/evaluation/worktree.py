"""A folder's files as they are now, without what git would ignore.

The folder and its `.git` are only read.
"""

import logging
import os
import stat
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from codescout_jax.errors import CodeScoutError
from sandboxes.git import GitError, git, init_verbatim

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 8 * 2**20
MAX_TOTAL_BYTES = 2 * 2**30
_JUNK = (
    "__pycache__",
    "*.pyc",
    "node_modules",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".hg",
    ".svn",
)


def working_files(folder: Path, scratch: Path, warned_of: set[Path]) -> dict[str, os.stat_result]:
    """Tracked files that still exist, and untracked ones that are not ignored, in order.

    A path that it warns of is added to `warned_of`, and those in there are not named again.
    """
    if not folder.is_dir():
        raise CodeScoutError(
            f"{folder} is not a folder. Name the top folder of the code to search."
        )
    folder = folder.resolve()
    scratch = scratch.resolve()
    empty_git_dir = scratch / "empty.git"
    if not empty_git_dir.exists():
        init_verbatim(empty_git_dir)
    ours = f"{os.path.relpath(scratch, folder)}/"
    listed = _listed(folder, empty_git_dir, warned_of)
    found = {name: own for name, own in listed if not name.startswith(ours)}
    large = sorted(name for name, own in found.items() if own.st_size > MAX_FILE_BYTES)
    new = [name for name in large if folder / name not in warned_of]
    if new:
        warned_of.update(folder / name for name in new)
        logger.warning(
            "%d file(s) over %d MiB are not searched (first: %s).",
            len(new),
            MAX_FILE_BYTES >> 20,
            new[0],
        )
    files = {name: found[name] for name in sorted(found.keys() - set(large))}
    if not files:
        raise CodeScoutError(f"{folder} holds no files to search, apart from ignored ones.")
    if sum(own.st_size for own in files.values()) > MAX_TOTAL_BYTES:
        raise CodeScoutError(
            f"{folder} holds over {MAX_TOTAL_BYTES >> 30} GiB. "
            "Name a subfolder, or list its data in a .gitignore."
        )
    return files


def _listed(
    folder: Path, empty_git_dir: Path, warned_of: set[Path]
) -> Iterator[tuple[str, os.stat_result]]:
    try:
        tracked = _ls_files(folder, (), "--cached")
    except GitError as error:
        if "not a git repository" not in str(error) and folder not in warned_of:
            warned_of.add(folder)
            logger.warning(
                "Git can't read %s (%s), so it is searched as a plain folder.", folder, error
            )
        tracked = []

    # With nothing tracked, the folder may lie in a repository that ignores it. An empty one takes
    # that repository's place, so that only the folder's own .gitignore files count.
    repository = () if tracked else ("--git-dir", empty_git_dir, "--work-tree", folder)
    junk = [f"--exclude={name}" for name in _JUNK]
    untracked = _ls_files(folder, repository, "--others", "--exclude-standard", *junk)
    virtualenvs = tuple(
        name.removesuffix("pyvenv.cfg") for name in untracked if name.endswith("/pyvenv.cfg")
    )
    untracked = [name for name in untracked if not name.startswith(virtualenvs)]

    @cache
    def is_real(parent: str) -> bool:
        """A file may be tracked under a folder that has become a link."""
        return (folder / parent).resolve() == folder / parent

    for name in {own.removesuffix("/") for own in (*tracked, *untracked)}:
        try:
            status = os.lstat(
                f"{folder}/{name}"
            )  # A Path for each file would take most of the time.
        except (FileNotFoundError, NotADirectoryError):
            continue  # It is tracked, and has been deleted.
        if not is_real(name.rpartition("/")[0]):
            continue
        if stat.S_ISLNK(status.st_mode) or stat.S_ISREG(status.st_mode):
            yield name, status
        elif (folder / name / ".git").exists():  # A submodule, or another repository.
            for inner, own in _listed(folder / name, empty_git_dir, warned_of):
                yield f"{name}/{inner}", own


def _ls_files(folder: Path, repository: tuple[str | Path, ...], *options: str) -> list[str]:
    no_monitor = ("-c", "core.fsmonitor=false")  # A file system monitor would write to .git.
    # `remote` lets git see the user's own config, and so their global ignore file.
    listing = git(*no_monitor, *repository, "ls-files", "-z", *options, cwd=folder, remote=True)
    return listing.split("\0")[:-1]

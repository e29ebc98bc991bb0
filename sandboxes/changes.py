"""How a folder differs from a snapshot: find the changes, write them, or make a git patch of them.

All of it runs on the host, on folders in which nothing else is running. No link in them is ever
followed.
"""

import os
import stat
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from sandboxes.git import GitError, git, init_verbatim

MAX_FILE_BYTES = 5 * 2**20
MAX_PATCH_BYTES = 20 * 2**20
_MAX_NEW_ENTRIES = 10_000
_MAX_PATH_CHARS = 500
_NEVER_NEW = {".git", "__pycache__", ".pytest_cache", ".hypothesis", ".mypy_cache", ".ruff_cache"}


@dataclass(frozen=True)
class File:
    """A regular file or a symbolic link, with as much of it as git would record."""

    content: bytes
    """For a link, its target."""
    executable: bool = False
    link: bool = False


Changes = Mapping[str, File | None]
"""By path; None for a deleted file."""


class PatchError(Exception):
    """The patch does not fit these files. That is its author's doing, not the machine's."""


def find_changes(
    tree: Path, edited: Path, ignored: Collection[str] = ()
) -> tuple[Changes, list[str]]:
    """The changes, and the paths that had to be left out.

    Paths are left out if they are too big, too many, unreadable, or not files at all. Caches, and
    new files that the snapshot's .gitignore names, are not changes.
    """
    left_out: list[str] = []
    before = _entries(tree, None, left_out)
    folders = {str(parent) for path in ignored for parent in PurePosixPath(path).parents}
    after = _entries(edited, {*before, *ignored, *folders}, left_out)
    old = {path for path, mode in before.items() if not stat.S_ISDIR(mode)}
    new = {path for path, mode in after.items() if not stat.S_ISDIR(mode)}
    added = new - old - set(ignored)
    added -= _git_ignores(tree, added)
    changes: dict[str, File | None] = {}
    room = MAX_PATCH_BYTES
    for path in [*sorted(old & new), *sorted(old - new), *sorted(added)]:
        try:
            holders = [top for top, side in ((tree, old), (edited, new)) if path in side]
            sizes = [(top / path).lstat().st_size for top in holders]
            same_size = len(sizes) == 2 and sizes[0] == sizes[1]
            if path in new and not (stat.S_ISREG(after[path]) or stat.S_ISLNK(after[path])):
                left_out.append(path)
            elif same_size and read_entry(edited / path) == read_entry(tree / path):
                continue
            elif max(sizes) > min(MAX_FILE_BYTES, room):
                left_out.append(path)
            else:
                changes[path] = read_entry(edited / path) if path in new else None
                room -= max(sizes)
        except PermissionError:
            left_out.append(path)
    return changes, sorted(left_out)


def write_changes(folder: Path, changes: Changes, owner: int | None = None) -> None:
    """Apply changes to `folder`, deletions first. What is written is given to `owner`, if any."""
    for path in (path for path, file in changes.items() if file is None):
        _checked(folder, path).unlink(missing_ok=True)
        with suppress(OSError):  # As in git, a folder goes with its last file.
            for parent in PurePosixPath(path).parents[:-1]:
                (folder / parent).rmdir()
    for path, file in changes.items():
        if file is None:
            continue
        target = _checked(folder, path)
        parents = [folder / parent for parent in PurePosixPath(path).parents]
        new_folders = [parent for parent in parents if not parent.exists()]
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
        except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            raise PatchError(f"{path} would be both a file and a folder") from error
        if file.link:
            target.symlink_to(os.fsdecode(file.content))
        else:
            target.write_bytes(file.content)
            target.chmod(0o755 if file.executable else 0o644)
        if owner is not None:
            for entry in (target, *new_folders):
                os.lchown(entry, owner, owner)


def to_patch(tree: Path, changes: Changes) -> str:
    """What `git diff --binary` would print.

    A file that is not UTF-8 counts as binary, so the patch is always text.
    """
    originals = read_entries(tree, changes)
    files = [*originals.items(), *changes.items()]
    binary = {path for path, file in files if file and not _is_utf8(file)}
    parts = []
    for paths, attribute in ((changes.keys() - binary, ""), (binary, "* -diff\n")):
        if paths:
            with _scratch(attribute) as (git_dir, folder):
                old = _store(git_dir, folder / "old", _files_among(originals, paths))
                new = _store(git_dir, folder / "new", _files_among(changes, paths))
                diff = ("diff-tree", "-p", "--binary", old, new)
                parts.append(git("--git-dir", git_dir, *diff, cwd=git_dir))
    return os.fsencode("".join(f"{part}\n" for part in parts if part)).decode(errors="replace")


def from_patch(tree: Path, patch: str, *, reverse: bool = False) -> Changes:
    """What `git apply` would change in `tree`, which is only read."""
    if not patch.strip():
        return {}
    if len(patch) > 4 * MAX_PATCH_BYTES:
        raise PatchError(f"it is over {4 * MAX_PATCH_BYTES // 2**20} MB")
    text = (patch if patch.endswith("\n") else patch + "\n").encode(errors="replace")
    with _scratch() as (git_dir, folder):

        def apply(*options: str) -> str:
            here = ("--git-dir", git_dir, "--work-tree", folder)
            try:
                return git(*here, "apply", "--whitespace=nowarn", *options, stdin=text, cwd=folder)
            except GitError as error:
                raise PatchError(str(error)) from error

        # A rename has two names: the forward listing gives one, and the reverse gives the other.
        listing = apply("--numstat", "-z") + apply("--numstat", "-z", "--reverse")
        paths = {line.split("\t", 2)[-1] for line in listing.split("\0") if line}
        for path in paths:
            if {"", ".", ".."} & set(path.split("/")) or len(path) > _MAX_PATH_CHARS:
                raise PatchError(f"{path[:80]!r} is not a path inside the repository")
            if any(len(os.fsencode(part)) > 255 for part in path.split("/")):
                raise PatchError(f"{path[:80]!r} has too long a name")
        originals = read_entries(tree, paths)
        write_changes(folder, originals)
        apply(*(["--reverse"] if reverse else []))
        results = read_entries(folder, paths)
    return {
        path: results.get(path)
        for path in sorted(paths)
        if results.get(path) != originals.get(path)
    }


def is_cache(path: str) -> bool:
    """Whether a new file at this path is never a change."""
    return path.endswith(".pyc") or not _NEVER_NEW.isdisjoint(path.split("/"))


def read_entry(path: Path) -> File:
    """Read a file, or a link's target without following it."""
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        # Not `Path.readlink`, which would normalize the target.
        return File(os.readlink(os.fsencode(path)), link=True)  # noqa: PTH115
    return File(path.read_bytes(), bool(mode & stat.S_IXUSR))


def _entries(folder: Path, known: Collection[str] | None, left_out: list[str]) -> dict[str, int]:
    """The mode of everything under `folder`, with a bound on what is not `known`."""
    modes = {}
    pending = [""]
    room = _MAX_NEW_ENTRIES
    for parent in pending:
        try:
            with os.scandir(folder / parent) as listing:
                for entry in listing:
                    path = parent + entry.name
                    if known is not None and path not in known:
                        if is_cache(entry.name):
                            continue
                        room -= 1
                        if room < 0 or len(path) > _MAX_PATH_CHARS:
                            left_out.append(path)
                            continue
                    modes[path] = entry.stat(follow_symlinks=False).st_mode
                    if stat.S_ISDIR(modes[path]):
                        pending.append(f"{path}/")
        except PermissionError:
            left_out.append(parent)
    return modes


def _git_ignores(tree: Path, paths: Collection[str]) -> set[str]:
    # The leading ./ stops git from reading a name as pathspec magic.
    asked = [f"./{path}" for path in paths if not _behind_link(tree, path)]
    if not asked:
        return set()
    with _scratch() as (git_dir, _):
        here = ("--git-dir", git_dir, "--work-tree", tree)
        check = ("check-ignore", "--no-index", "-z", "--stdin")
        answer = git(*here, *check, stdin=os.fsencode("\0".join(asked)), cwd=tree, also_fine=1)
    return {path.removeprefix("./") for path in answer.split("\0")}


def read_entries(tree: Path, paths: Collection[str]) -> dict[str, File]:
    reachable = (path for path in paths if not _behind_link(tree, path))
    return {
        path: read_entry(tree / path)
        for path in reachable
        if (tree / path).is_symlink() or (tree / path).is_file()
    }


def _files_among(changes: Changes, paths: Collection[str]) -> dict[str, File]:
    """Those of `paths` that are files in `changes`: not absent, and not deleted."""
    return {path: file for path, file in changes.items() if file and path in paths}


def _behind_link(folder: Path, path: str) -> bool:
    parents = reversed(PurePosixPath(path).parents[:-1])
    return any((folder / parent).is_symlink() for parent in parents)


def _checked(folder: Path, path: str) -> Path:
    if _behind_link(folder, path):
        raise PatchError(f"{path} is beyond a symbolic link")
    return folder / path


def _is_utf8(file: File) -> bool:
    return file.content.decode(errors="ignore").encode() == file.content


@contextmanager
def _scratch(attributes: str = "") -> Iterator[tuple[Path, Path]]:
    """An empty repository and an empty folder."""
    with tempfile.TemporaryDirectory(prefix="codescout-") as name:
        git_dir = Path(name, "git")
        folder = Path(name, "files")
        init_verbatim(git_dir)
        with (git_dir / "info" / "attributes").open("a") as file:
            file.write(attributes)
        folder.mkdir()
        yield git_dir, folder


def _store(git_dir: Path, folder: Path, files: Mapping[str, File]) -> str:
    """The id of a git tree that holds these files."""
    folder.mkdir()
    write_changes(folder, files)
    here = ("--git-dir", git_dir, "--work-tree", folder)
    index = {"GIT_INDEX_FILE": f"{folder}.index"}
    names = os.fsencode("".join(f"{path}\0" for path in files))
    git(*here, "update-index", "--add", "-z", "--stdin", stdin=names, cwd=folder, variables=index)
    return git(*here, "write-tree", cwd=folder, variables=index)

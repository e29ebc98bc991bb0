"""The files of a commit, read without a checkout."""

import os
from collections.abc import Sequence
from pathlib import Path

from sandboxes.git import git


def read_file(git_dir: Path, commit: str, path: str) -> bytes | None:
    """The file's content, or None if the commit has no such file."""
    return None if "\n" in path else _read_blobs(git_dir, [f"{commit}:{path}"])[0]


def read_python_files(git_dir: Path, commit: str) -> dict[str, bytes]:
    """Regular files only, and none whose path a patch would have to quote."""
    blobs = {}
    listing = git("--git-dir", git_dir, "ls-tree", "-rz", commit)
    for entry in filter(None, listing.split("\0")):
        header, _, path = entry.partition("\t")
        mode, _, blob = header.split()
        is_regular = mode.startswith("100")
        needs_quotes = not path.isprintable() or '"' in path or "\\" in path
        if is_regular and path.endswith(".py") and not needs_quotes:
            blobs[path] = blob
    contents = _read_blobs(git_dir, list(blobs.values()))
    files = zip(blobs, contents, strict=True)
    return {path: content for path, content in files if content is not None}


def _read_blobs(git_dir: Path, names: Sequence[str]) -> list[bytes | None]:
    request = os.fsencode("".join(f"{name}\n" for name in names))
    output = os.fsencode(git("--git-dir", git_dir, "cat-file", "--batch", stdin=request)) + b"\n"
    blobs: list[bytes | None] = []
    position = 0
    for _ in names:
        start = output.index(b"\n", position) + 1
        *_, kind, size = output[position:start].split()
        if size.isdigit():
            blobs.append(output[start : start + int(size)] if kind == b"blob" else None)
            position = start + int(size) + 1
        else:
            blobs.append(None)
            position = start
    return blobs

"""A patch applied in memory, with the lines that it changes."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from unidiff import Hunk, PatchedFile, PatchSet, UnidiffParseError


class UnusablePatchError(Exception):
    """A patch, or a commit, that can't become a task.

    `reason` is the same for all patches with this fault, so that they can be counted.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason = reason
        self.detail = f"({detail})" if detail else ""
        super().__init__(f"{reason} {self.detail}".strip())


@dataclass(frozen=True)
class Side:
    """A file before or after a patch, and the numbers of the lines that only this side has."""

    source: bytes
    changed: list[int]


def split_lines(text: str) -> list[str]:
    """Lines as git counts them. `str.splitlines` also breaks at form feeds and other characters."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def patched_paths(patch: str) -> list[str]:
    """Every file that the patch names."""
    return [_unquoted(file.path) for file in _parse(patch)]


def patch_files(
    patch: str, read: Callable[[str], bytes | None], wanted: Callable[[str], bool]
) -> dict[str, tuple[Side, Side]]:
    """Each wanted file that the patch edits, before and after.

    `read` gives a file as it is before the patch, or None if it is missing.
    """
    sides = {}
    for file in _parse(patch):
        path = _unquoted(file.path)
        if not wanted(path):
            continue
        if "/dev/null" in (file.source_file, file.target_file) or file.is_rename:
            raise UnusablePatchError("the patch adds, deletes or renames a file", path)
        source = read(path)
        if source is None or path in sides:
            raise UnusablePatchError(
                "the patch does not apply", f"{path} is missing, or patched twice"
            )
        sides[path] = _apply(file, source)
    return sides


def _parse(patch: str) -> PatchSet:
    try:
        files = PatchSet(split_lines(patch if patch.endswith("\n") else patch + "\n"))
    except UnidiffParseError as error:
        raise UnusablePatchError("the patch is not a unified diff", str(error).strip()) from error
    if not files:
        raise UnusablePatchError("the patch is empty or not a unified diff")
    return files


def _apply(file: PatchedFile, source: bytes) -> tuple[Side, Side]:
    old = split_lines(source.decode(errors="surrogateescape"))
    new: list[str] = []
    removed = []
    added = []
    position = 0
    for hunk in file:
        start = _find(hunk, old, position)
        if start is None:
            raise UnusablePatchError(
                "the patch does not apply", f"{file.path}, line {hunk.source_start}"
            )
        new += old[position:start]
        position = start
        for line in hunk:
            if line.is_context or line.is_removed:
                position += 1
            if line.is_removed:
                removed.append(position)
            elif line.is_context or line.is_added:
                new.append(line.value)
                if line.is_added:
                    added.append(len(new))
    patched = "".join(new + old[position:]).encode(errors="surrogateescape")
    return Side(source, removed), Side(patched, added)


def _find(hunk: Hunk, lines: list[str], earliest: int) -> int | None:
    """Where the hunk's old lines stand. As in `git apply`, the match nearest its header wins."""
    wanted = [line.value.rstrip("\r\n") for line in hunk.source_lines()]
    stated = hunk.source_start - bool(wanted)
    starts = range(earliest, len(lines) - len(wanted) + 1)
    for start in sorted(starts, key=lambda start: abs(start - stated)):
        if all(lines[start + offset].rstrip("\r\n") == line for offset, line in enumerate(wanted)):
            return start
    return None


def _unquoted(path: str) -> str:
    """git writes a path with unusual characters in quotes, with octal escapes."""
    if not path.startswith('"'):
        return path
    return path[1:-1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")

"""A patch applied in memory, with the lines that it changes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from unidiff import Hunk, PatchedFile, PatchSet, UnidiffParseError

# git quotes no space, so only the fact that both names are the same tells where the first ends.
_SAME_NAME_TWICE = re.compile(
    r'diff --git "?(?P<old>[abciow12]/|)(?P<name>.+?)"? "?(?P<new>[abciow12]/|)(?P=name)"?\r?\n'
)
_MOVE = re.compile(r'(?:rename|copy) (?:from|to) "?(?P<name>.+?)"?\r?\n')
_MISSING_SIDES = {
    "--- /dev/null": "new file mode 100644\n",
    "+++ /dev/null": "deleted file mode 100644\n",
}
_HEADER_LINES = 8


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
    return [file_path(file) for file in parse_patch(patch)]


def patch_files(
    patch: str, read: Callable[[str], bytes | None], wanted: Callable[[str], bool]
) -> dict[str, tuple[Side, Side]]:
    """Each wanted file that the patch edits, before and after.

    `read` gives a file as it is before the patch, or None if it is missing.
    """
    sides = {}
    for file in parse_patch(patch):
        path = file_path(file)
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


def file_path(file: PatchedFile) -> str:
    """The path of one of `parse_patch`'s files, from the repository's root."""
    return _unquoted(file.path)


def parse_patch(patch: str) -> PatchSet:
    """The files of a patch, which must have some."""
    try:
        files = PatchSet(_with_clear_names(split_lines(patch.removesuffix("\n") + "\n")))
    except UnidiffParseError as error:
        raise UnusablePatchError("the patch is not a unified diff", str(error).strip()) from error
    if not files:
        raise UnusablePatchError("the patch is empty or not a unified diff")
    return files


def _with_clear_names(lines: list[str]) -> list[str]:
    """Rewrite the git headers that unidiff would split wrongly, with prefixes and no bare space.

    Their `---` and `+++` lines only repeat the names, and are left out.
    """
    clear = []
    names: list[str] = []  # Those of the header that is being rewritten.
    for number, line in enumerate(lines):
        if line.startswith("diff "):
            names = _unclear_names(line, lines[number + 1 : number + _HEADER_LINES])
        elif line.startswith("@@"):
            names = []
        if names and line.startswith("diff "):
            spelled = [name.replace(" ", r"\040") for name in names]
            clear.append(f'diff --git "a/{spelled[0]}" "b/{spelled[1]}"\n')
        elif names and line.rstrip() in _MISSING_SIDES:
            clear.append(_MISSING_SIDES[line.rstrip()])
        elif not (line.startswith(("--- ", "+++ ")) and any(name in line for name in names)):
            clear.append(line)
    return clear


def _unclear_names(header: str, following: list[str]) -> list[str]:
    """The old and the new path, if either has a space or they have no prefixes."""
    same = _SAME_NAME_TWICE.fullmatch(header)
    if same and same["old"] == same["new"]:  # Then `a/` is a folder.
        return [same["old"] + same["name"]] * 2
    if same:
        names = [same["name"]] * 2
    else:
        own = takewhile(lambda line: not line.startswith("diff "), following)
        names = [move["name"] for move in map(_MOVE.fullmatch, own) if move]
    return names if len(names) == 2 and " " in "".join(names) else []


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
                "the patch does not apply", f"{file_path(file)}, line {hunk.source_start}"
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

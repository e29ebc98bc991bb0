"""The `str_replace_editor` tool. It works on bytes, so what it does not edit stays as it was."""

import io
import posixpath
from collections import deque
from typing import Literal

from pydantic import BaseModel, Field

from codescout_jax.envs.tools import InvalidCallError
from sandboxes.changes import MAX_FILE_BYTES
from sandboxes.output import HeadAndTail
from sandboxes.protocol import WORKDIR
from sandboxes.shell import Shell

_UNDO_STEPS = 20
_CONTEXT_LINES = 3
_MAX_NAMES = 2000


class EditorCall(BaseModel):
    """The arguments of `str_replace_editor`. Each command uses only some of them."""

    command: Literal["view", "create", "str_replace", "insert", "undo_edit"]
    path: str = Field(min_length=1)
    view_range: tuple[int, int] | None = None
    old_str: str | None = None
    new_str: str | None = None
    file_text: str | None = None
    insert_line: int | None = None


class Editor:
    """Views and edits the files of one sandbox. The command `x` is the method `_x`."""

    def __init__(self, shell: Shell, output_bytes: int) -> None:
        self._shell = shell
        self._output_bytes = output_bytes
        self._history: deque[tuple[str, bytes | None]] = deque(maxlen=_UNDO_STEPS)

    async def run(self, call: EditorCall) -> str:
        """What the agent sees. Its mistakes raise InvalidCallError."""
        try:
            answer = await getattr(self, f"_{call.command}")(call)
        except OSError as error:
            raise InvalidCallError(f"{call.path[:200]!a}: {error.strerror}.") from error
        output = HeadAndTail(self._output_bytes)
        output.add(answer)
        return output.text()

    async def _view(self, call: EditorCall) -> bytes:
        try:
            lines = _lines(await self._read(call.path))
        except IsADirectoryError:
            names = await self._shell.names(call.path, _MAX_NAMES)
            if len(names) == _MAX_NAMES:
                names = [*names, "[more are not shown]"]
            return _encode("\n".join(names) or "[empty folder]")
        first, last = call.view_range or (1, -1)
        if call.view_range and not (1 <= first <= len(lines) and (last == -1 or last >= first)):
            raise InvalidCallError(
                f"view_range must be [first, last] within 1 to {len(lines)}; last can be -1."
            )
        return _numbered(lines, first, len(lines) if last == -1 else last) or b"[empty file]"

    async def _create(self, call: EditorCall) -> bytes:
        text = _given(call.new_str if call.file_text is None else call.file_text, "file_text")
        try:
            before = await self._read(call.path)
        except FileNotFoundError:
            before = None
        await self._save(call.path, before, text)
        return b"Created." if before is None else b"Overwritten."

    async def _str_replace(self, call: EditorCall) -> bytes:
        before = await self._read(call.path)
        old = _endings_like(before, _given(call.old_str or None, "old_str"))
        new = _endings_like(before, _encode(call.new_str or ""))
        start = before.find(old)
        if start < 0:
            raise InvalidCallError(
                "old_str is not in the file. It must match exactly, whitespace included."
            )
        second = before.find(old, start + 1)
        if second >= 0:
            lines = f"{_line_at(before, start)} and {_line_at(before, second)}"
            raise InvalidCallError(
                f"old_str occurs more than once, first at lines {lines}. Add lines around it."
            )
        return await self._splice(call.path, before, start, len(old), new)

    async def _insert(self, call: EditorCall) -> bytes:
        before = await self._read(call.path)
        lines = _lines(before)
        if call.insert_line is None or not 0 <= call.insert_line <= len(lines):
            raise InvalidCallError(
                f"insert_line must be from 0 to {len(lines)}: the text goes after that line."
            )
        head = b"".join(lines[: call.insert_line])
        opening = b"\n" if head and not head.endswith(b"\n") else b""
        text = opening + _given(call.new_str, "new_str").removesuffix(b"\n") + b"\n"
        return await self._splice(call.path, before, len(head), 0, _endings_like(before, text))

    async def _undo_edit(self, call: EditorCall) -> bytes:
        target = _absolute(call.path)
        places = [place for place, (path, _) in enumerate(self._history) if path == target]
        if not places:
            raise InvalidCallError(
                f"None of this tool's last {_UNDO_STEPS} edits was to that file."
            )
        _, content = self._history[places[-1]]
        if content is None:
            await self._shell.remove(call.path)
        else:
            await self._shell.put(call.path, content)
        del self._history[places[-1]]
        return b"Undone."

    async def _splice(
        self, path: str, before: bytes, start: int, length: int, text: bytes
    ) -> bytes:
        after = before[:start] + text + before[start + length :]
        await self._save(path, before, after)
        line = _line_at(before, start)
        first = max(1, line - _CONTEXT_LINES)
        last = line + text.count(b"\n") + _CONTEXT_LINES
        return b"Edited:\n" + _numbered(_lines(after), first, last)

    async def _read(self, path: str) -> bytes:
        return await self._shell.get(path, MAX_FILE_BYTES)

    async def _save(self, path: str, before: bytes | None, after: bytes) -> None:
        await self._shell.put(path, after)
        self._history.append((_absolute(path), before))


def _given(text: str | None, name: str) -> bytes:
    if text is None:
        raise InvalidCallError(f"This command needs {name}.")
    return _encode(text)


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")


def _endings_like(content: bytes, text: bytes) -> bytes:
    """`text` with CRLF line ends if `content` has only those. Models write bare line feeds."""
    all_crlf = 0 < content.count(b"\n") == content.count(b"\r\n")
    return text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") if all_crlf else text


def _lines(content: bytes) -> list[bytes]:
    return io.BytesIO(content).readlines()


def _line_at(content: bytes, offset: int) -> int:
    return content.count(b"\n", 0, offset) + 1


def _numbered(lines: list[bytes], first: int, last: int) -> bytes:
    shown = enumerate(lines[first - 1 : last], first)
    return b"\n".join(b"%d\t%b" % (number, line.rstrip(b"\r\n")) for number, line in shown)


def _absolute(path: str) -> str:
    return posixpath.normpath(posixpath.join(WORKDIR, path))

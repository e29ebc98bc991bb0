"""A command's output, kept in bounded memory, and how the agent sees it."""

import codecs
from dataclasses import dataclass


@dataclass(frozen=True)
class CommandResult:
    output: str
    """Standard output and error, in the order written. A cut is marked where it was made."""
    exit_code: int | None
    """None if the command was stopped or refused."""
    timed_out: bool = False
    truncated: bool = False
    note: str = ""
    """Why the command was stopped or refused, or what else the agent must know."""

    def render(self) -> str:
        """Exactly what the agent sees: the bare output if all went well, since tokens are dear."""
        text = self.output.rstrip("\n")
        notes = [f"exit code {self.exit_code}"] if self.exit_code else []
        if self.note or self.timed_out:
            notes.append(self.note or "timed out")
        if not text and self.exit_code is not None:
            notes.insert(0, "no output")
        return "\n".join(filter(None, [text, f"[{'; '.join(notes)}]" if notes else ""]))


class HeadAndTail:
    """The first and last bytes of a stream, `limit` in all."""

    def __init__(self, limit: int) -> None:
        self._head_limit, self._tail_limit = limit - limit // 2, limit // 2
        self._head, self._tail = b"", b""
        self.total = 0

    def add(self, chunk: bytes) -> None:
        self.total += len(chunk)
        room = self._head_limit - len(self._head)
        self._head += chunk[:room]
        tail = self._tail + chunk[room:]
        self._tail = tail[max(0, len(tail) - self._tail_limit) :]

    @property
    def truncated(self) -> bool:
        return self.total > self._head_limit + self._tail_limit

    def text(self) -> str:
        if not self.truncated:
            return _decode(self._head + self._tail)
        head, tail = self._head, self._tail
        # Cut between lines, so that half a path is not taken for a whole one, unless that wastes much of the room.
        if (end := head.rfind(b"\n")) >= len(head) // 2:
            head = head[: end + 1]
        if 0 <= (start := tail.find(b"\n")) < len(tail) // 2:
            tail = tail[start + 1 :]
        tail = tail.lstrip(bytes(range(0x80, 0xC0)))  # The rest of a character that the cut split.
        head = head[: codecs.utf_8_decode(head, "replace", False)[1]]
        cut = self.total - len(head) - len(tail)
        return "\n".join([_decode(head).removesuffix("\n"), f"[{cut} bytes cut]", _decode(tail)])


def _decode(data: bytes) -> str:
    return data.decode(errors="replace").replace("\0", "\ufffd")

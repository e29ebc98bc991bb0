"""A command's output, kept in bounded memory, and how the agent sees it."""

import codecs
from dataclasses import dataclass


@dataclass(frozen=True)
class CommandResult:
    """What one command printed, and how it ended."""

    output: str
    """Standard output and error, in the order written. A cut is marked where it was made."""
    exit_code: int | None
    """None if the command was stopped or refused."""
    timed_out: bool = False
    truncated: bool = False
    note: str = ""
    """Why the command was stopped or refused, or what else the agent must know."""

    def render(self) -> str:
        """Exactly what the agent sees. If all went well it is the bare output, to save tokens."""
        text = self.output.rstrip("\n")
        notes = [f"exit code {self.exit_code}"] if self.exit_code else []
        if self.note or self.timed_out:
            notes.append(self.note or "timed out")
        if not text and self.exit_code is not None:
            notes.insert(0, "no output")
        footer = f"[{'; '.join(notes)}]" if notes else ""
        return "\n".join(filter(None, [text, footer]))


class HeadAndTail:
    """The first and last bytes of a stream, `limit` in all."""

    def __init__(self, limit: int) -> None:
        self._tail_limit = limit // 2
        self._head_limit = limit - self._tail_limit
        self._head = b""
        self._tail = b""
        self.total = 0

    def add(self, chunk: bytes) -> None:
        """Take the stream's next bytes, and drop what no longer fits from its middle."""
        self.total += len(chunk)
        room = self._head_limit - len(self._head)
        self._head += chunk[:room]
        tail = self._tail + chunk[room:]
        self._tail = tail[max(0, len(tail) - self._tail_limit) :]

    @property
    def truncated(self) -> bool:
        """Whether any bytes were dropped."""
        return self.total > self._head_limit + self._tail_limit

    def text(self) -> str:
        """What was kept, decoded, with a marker that counts the bytes cut."""
        if not self.truncated:
            return _decode(self._head + self._tail)
        head = self._head
        tail = self._tail
        # Cut between lines, so that half a path is not taken for a whole one, unless that wastes
        # much of the room.
        last_newline = head.rfind(b"\n")
        if last_newline >= len(head) // 2:
            head = head[: last_newline + 1]
        first_newline = tail.find(b"\n")
        if 0 <= first_newline < len(tail) // 2:
            tail = tail[first_newline + 1 :]
        # On both sides, drop the bytes of a character that the cut split.
        tail = tail.lstrip(bytes(range(0x80, 0xC0)))
        _, whole_bytes = codecs.utf_8_decode(head, "replace", False)
        head = head[:whole_bytes]
        cut = self.total - len(head) - len(tail)
        return "\n".join([_decode(head).removesuffix("\n"), f"[{cut} bytes cut]", _decode(tail)])


def _decode(data: bytes) -> str:
    return data.decode(errors="replace").replace("\0", "\ufffd")

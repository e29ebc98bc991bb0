"""The shell that an agent keeps for an episode, as the environments see it."""

from importlib.resources import files
from pathlib import Path
from typing import Protocol

from sandboxes.changes import Changes
from sandboxes.limits import MAX_COMMAND_BYTES
from sandboxes.protocol import CommandResult, Sandbox

SESSION = files("sandboxes").joinpath("session.sh").read_text()
"""What carries a shell's state from one command's bash to the next."""


class Shell(Sandbox, Protocol):
    """A sandbox that remembers. Its file calls reach all of /tmp and, if writable, /testbed.

    Relative paths start at /testbed, and every refusal is an OSError.
    """

    @property
    def tree(self) -> Path:
        """The snapshot that it started from."""

    async def run(self, command: str) -> CommandResult:
        """Run one command, with the folder, variables and functions that the last one left.

        Whatever the command does is a result.
        """

    async def remove(self, path: str) -> None:
        """Delete a file. Given a link, this deletes its target."""

    async def names(self, path: str, limit: int) -> list[str]:
        """Up to `limit` of a folder's entries, sorted. The name of a folder ends in a slash."""

    async def apply(self, changes: Changes) -> None:
        """Write changes to /testbed.

        Do it before the first command, since a running one could swap links in.
        """

    async def finish(self) -> tuple[Changes, list[str]]:
        """End every process, then compare /testbed with `tree`, as `find_changes` does."""


def refusal(command: str) -> CommandResult | None:
    """The result of a command that can't be given to bash."""
    if "\0" in command:
        return CommandResult("", None, note="not run: the command holds a NUL byte")
    # The first test spares encoding a huge one.
    if (
        len(command) > MAX_COMMAND_BYTES
        or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES
    ):
        note = f"not run: the command is over {MAX_COMMAND_BYTES} bytes"
        return CommandResult("", None, note=note)
    return None

"""What a sandbox back end provides. All that the environments need is built on these five calls."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sandboxes.errors import SandboxError
from sandboxes.limits import Limits
from sandboxes.output import CommandResult

__all__ = ["WORKDIR", "Backend", "CommandResult", "Limits", "Sandbox", "SandboxError", "Spec"]

WORKDIR = "/testbed"


@dataclass(frozen=True)
class Spec:
    """What a sandbox starts from."""

    limits: Limits
    tree: Path | None = None
    """A snapshot on this machine, to be shown at /testbed, where commands start. Never write to it.

    With none, the image is the whole task: commands start in its working folder, and may write.
    """
    writable: bool = False
    """Whether commands may change their own copy of the snapshot, and run Python on it."""
    image: str | None = None
    """With none, any root that has bash, GNU's core tools and rg."""
    withheld: frozenset[str] = frozenset()
    """Files of the repository that the image's own checkout must not give away."""
    network: bool = False
    """Whether commands may use the network. A back end that can't allow it must refuse."""


class Sandbox(Protocol):
    """A running sandbox. SandboxError means that the machine failed, never that a command did."""

    async def execute(self, command: str, seconds: float) -> CommandResult:
        """Run a command in a new bash, with empty input. After `seconds`, `kill` everything."""

    async def put(self, path: str, content: bytes) -> None:
        """Write a file in /tmp. OSError if there is no room."""

    async def get(self, path: str, limit: int) -> bytes:
        """Read a file in /tmp. OSError if it is missing, or has over `limit` bytes."""

    async def kill(self) -> None:
        """End every process that the commands have started. The files stay."""


class Backend(Protocol):
    """Starts sandboxes, many at once."""

    def start(self, spec: Spec) -> AbstractAsyncContextManager[Sandbox]:
        """Leaving the block stops the sandbox, and leaves nothing of it."""

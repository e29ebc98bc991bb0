"""What one shell may use."""

from dataclasses import dataclass

MAX_COMMAND_BYTES = 100_000  # Linux passes at most 128 KiB in one argument.
# A command that prints more is stopped, so that reading it can't starve other shells.
MAX_PRINTED_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Limits:
    """The time, memory, processes and space that one shell may use."""

    seconds: float = 30.0
    """For each command."""
    memory_bytes: int = 2048 * 2**20
    processes: int = 256
    scratch_bytes: int = 256 * 2**20
    disk_bytes: int = 512 * 2**20
    """What can be written to a writable /testbed."""
    output_bytes: int = 30_000
    """Of each command; its head and tail are kept."""

"""Isolation and limits of the agent's shell."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from codescout_jax.config.base import Settings


class SandboxSettings(Settings):
    isolation: Literal["bubblewrap", "none"] = "bubblewrap"
    """`none` runs the model's commands on the host, as you. It is never chosen for you."""
    timeout_seconds: PositiveFloat = 30.0
    """A command that runs longer is killed, with everything that the shell has started."""
    memory_mb: int = Field(default=2048, ge=16)
    """The memory of one shell's processes together."""
    max_processes: int = Field(default=256, ge=8)
    """The processes and threads of one shell."""
    scratch_mb: PositiveInt = 256
    """The size of each shell's /tmp, which is held in memory."""
    max_output_bytes: int = Field(default=30_000, ge=2)
    """The agent sees the head and tail of longer output."""

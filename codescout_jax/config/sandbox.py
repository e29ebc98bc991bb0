"""Isolation and limits of the agent's shell."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from codescout_jax.config.base import DECIDES_SCORE, FOLLOWS_MODEL, Settings


class SandboxSettings(Settings):
    """What the agent's commands can reach and use."""

    isolation: Literal["bubblewrap", "none"] = "bubblewrap"
    """`none` runs the model's commands on the host, as you. It is never chosen for you."""
    timeout_seconds: Annotated[PositiveFloat, DECIDES_SCORE] = 30.0
    """A command that runs longer is killed, with everything that the shell has started."""
    memory_mb: Annotated[int, DECIDES_SCORE] = Field(default=2048, ge=16)
    """The memory of one shell's processes together."""
    max_processes: int = Field(default=256, ge=8)
    """The processes and threads of one shell."""
    scratch_mb: PositiveInt = 256
    """The size of each shell's /tmp, which is held in memory."""
    max_output_bytes: Annotated[int, DECIDES_SCORE, FOLLOWS_MODEL] = Field(default=30_000, ge=2)
    """The agent sees the head and tail of longer output."""
    disk_mb: Annotated[PositiveInt, DECIDES_SCORE] = 512
    """Repair only: how much an episode can write to its repository. It is held in memory."""
    layer: Literal["overlay", "copy"] = "overlay"
    """Repair only: how each episode gets its own files. Where `overlay` can't be mounted, a warning
    and a `copy`."""
    python: Annotated[Path | None, DECIDES_SCORE] = None
    """Repair only: the interpreter whose environment serves tasks with no image. By default, the
    running one."""
    images: Annotated[str | None, DECIDES_SCORE] = "docker://{image}"
    """Repair only: where skopeo finds a task's `image_name`. With null, every task runs in
    `python`."""

    @field_validator("images")
    @classmethod
    def _check_images(cls, pattern: str | None) -> str | None:
        if pattern is not None and "{image}" not in pattern:
            raise ValueError(
                "it needs {image} where the name goes, "
                "as in docker://{image} or oci:/data/images:{image}"
            )
        return pattern

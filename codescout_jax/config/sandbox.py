"""Isolation and limits of the agent's shell."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from codescout_jax.config.base import DECIDES_SCORE, FOLLOWS_MODEL, Settings, suggest

ISOLATIONS = ("auto", "bubblewrap", "container", "restricted", "none")


class SandboxSettings(Settings):
    """What the agent's commands can reach and use."""

    isolation: str = "bubblewrap"
    """`bubblewrap`, `container`, `restricted`, `none`, or `your.module:Backend`. `auto`, which the
    recipes use, takes the first of the first three that works. `none` runs the model's commands on
    the host, as you, and is never chosen for you."""
    engine: Literal["auto", "docker", "podman", "apptainer"] = "auto"
    """For `container`. `auto` takes the first of these that works."""
    args: dict[str, Any] = Field(default_factory=dict)
    """For your own back end: its keyword arguments."""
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
    """Repair and Harbor: how much an episode can write outside /tmp. It is held in memory."""
    layer: Literal["overlay", "copy"] = "overlay"
    """Repair under bubblewrap: how each episode gets its own files. Where `overlay` can't be
    mounted, a warning and a `copy`."""
    python: Annotated[Path | None, DECIDES_SCORE] = None
    """Repair and Harbor: the interpreter whose environment serves tasks with no image. By default,
    the running one."""
    images: Annotated[str | None, DECIDES_SCORE] = "docker://{image}"
    """Repair and Harbor: where skopeo finds a task's image. With null, every task runs in
    `python`."""
    images_gb: PositiveFloat = 200.0
    """The cap on cached images; the least recently used go first."""

    @field_validator("isolation")
    @classmethod
    def _check_isolation(cls, name: str) -> str:
        if name not in ISOLATIONS and ":" not in name:
            raise ValueError(f"unknown back end '{name}'; {suggest(name, list(ISOLATIONS))}")
        return name

    @model_validator(mode="after")
    def _refuse_unused(self) -> Self:
        if self.args and ":" not in self.isolation:
            raise ValueError(f"`args` is for your own back end; {self.isolation} takes none")
        return self

    @field_validator("images")
    @classmethod
    def _check_images(cls, pattern: str | None) -> str | None:
        if pattern is not None and "{image}" not in pattern:
            raise ValueError(
                "it needs {image} where the name goes, "
                "as in docker://{image} or oci:/data/images:{image}"
            )
        return pattern

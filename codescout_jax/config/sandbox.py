"""Isolation and limits of the agent's shell."""

from typing import Literal

from codescout_jax.config.base import Settings


class SandboxSettings(Settings):
    isolation: Literal["bubblewrap", "none"] = "bubblewrap"
    """`none` runs the model's commands on the host, as you. It is never chosen for you."""

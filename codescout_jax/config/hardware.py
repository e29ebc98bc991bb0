"""The machine that a recipe is meant for."""

from typing import Literal

from pydantic import Field

from codescout_jax.config.base import Settings


class HardwareSettings(Settings):
    """What `codescout plan` compiles for. `codescout train` uses the devices that it finds."""

    device: Literal["t4", "l4", "a100_40gb", "a100", "h100", "h200", "b200", "v6e"] = "h100"
    """An NVIDIA GPU, or a TPU v6e. `a100` and `h100` are the SXM cards with 80 GB."""
    count: int = Field(8, ge=1, le=256)
    """Devices in all, the SGLang servers' included. More than eight GPUs are hosts of eight."""

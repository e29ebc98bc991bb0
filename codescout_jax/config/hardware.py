"""The machine that a recipe is meant for."""

from typing import Literal

from pydantic import Field

from codescout_jax.config.base import Settings


class HardwareSettings(Settings):
    """What `codescout plan` compiles for. `codescout train` uses the devices that it finds."""

    device: Literal["h100", "v6e"] = "h100"
    """An NVIDIA H100 with 80 GB, or a TPU v6e."""
    count: int = Field(8, ge=1, le=256)
    """Devices in all, the SGLang servers' included. More than eight H100s are hosts of eight."""

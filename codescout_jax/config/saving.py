"""The checkpoints and the Hugging Face folders that a run writes."""

from typing import Literal

from pydantic import PositiveInt

from codescout_jax.config.base import Settings


class CheckpointSettings(Settings):
    """When a run is saved."""

    every: PositiveInt = 10
    """Steps between checkpoints. One is also saved at the end of each stage, and on Ctrl-C or
    SIGTERM."""
    keep: PositiveInt | None = 3
    """How many of the latest to keep; null keeps all. RL keeps up to two more, so the last good one
    is never lost."""


class ExportSettings(Settings):
    """When and in which form the model is written for other programs."""

    every: PositiveInt | None = None
    """Steps between exports to `export/step-N`. A finished run always writes `export/final`."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Of a whole model's weights. Adapters stay in float32."""
    adapter: bool = False
    """With `model.lora`: write a PEFT adapter in place of the merged model."""

"""Supervised training: a recipe of its own, or a warm start before RL."""

from typing import Literal

from pydantic import PositiveInt

from codescout_jax.config.base import Settings
from codescout_jax.config.training import OptimizerSettings


class SftSettings(Settings):
    source: Literal["conversations", "scripted"] = "conversations"
    """`conversations` reads `data.train`. `scripted` has the environment's scripted agent play its tasks."""
    scripted_tasks: PositiveInt | None = None
    """How many tasks the scripted agent plays. By default, all."""
    epochs: PositiveInt = 1
    """Passes over the rows."""
    batch_size: PositiveInt = 8
    """Rows in an update, on any number of devices. An epoch's last batch may be short."""
    shuffle: bool = True
    """Give each epoch an order of its own."""
    max_tokens: PositiveInt | None = None
    """Rows are cut after this many tokens, and counted. By default, `rollout.context`."""
    history: Literal["verbatim", "template"] = "verbatim"
    """Whether a turn sees earlier turns as they were written, or as the chat template shows them at inference."""
    optimizer: OptimizerSettings = OptimizerSettings(lr=1e-5)
    """For this stage alone."""

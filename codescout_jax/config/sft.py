"""Supervised training: a recipe of its own, or a warm start before RL."""

from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from codescout_jax.config.base import Settings
from codescout_jax.config.training import OptimizerSettings


class SftSettings(Settings):
    """Which rows are imitated, and how."""

    source: Literal["conversations", "scripted", "labels"] = "conversations"
    """`conversations` reads them, or episodes, from `data.train`. `labels` and `scripted`
    demonstrate its tasks."""
    scripted_tasks: PositiveInt | None = None
    """How many tasks `labels` or `scripted` plays. By default, all."""
    rows: Path | None = None
    """A JSON or CSV file of row indices, from 0: train on these rows of `data.train` alone, in this
    order."""
    group: str | int | float | None = None
    """Of a `rows` file that has several groups, as in a `group` column, take only this one."""
    min_reward: float | None = None
    """Keep only the stored episodes, or rows with a `reward` column, that earned at least this."""
    reward_part: str | None = None
    """Hold this entry of `rewards` to `min_reward`, in place of the whole reward."""
    epochs: PositiveInt = 1
    """Passes over the rows."""
    batch_size: PositiveInt = 8
    """Rows in an update, on any number of devices. An epoch's last batch may be short."""
    shuffle: bool = True
    """Give each epoch an order of its own."""
    max_tokens: PositiveInt | None = None
    """Rows are cut after this many tokens, and counted. By default, `rollout.context`."""
    history: Literal["verbatim", "template"] = "verbatim"
    """Whether a turn sees earlier turns as they were written, or as the chat template shows them at
    inference."""
    optimizer: OptimizerSettings = OptimizerSettings(lr=1e-5)
    """For this stage alone."""

    @model_validator(mode="after")
    def _check_filters(self) -> Self:
        if self.source != "conversations" and (self.rows or self.min_reward is not None):
            raise ValueError(
                "`rows` and `min_reward` choose among conversations; "
                f"source={self.source} reads none"
            )
        if self.group is not None and not self.rows:
            raise ValueError("`group` chooses among the groups in `rows`, so it needs that file")
        if self.reward_part and self.min_reward is None:
            raise ValueError("`reward_part` needs `min_reward`")
        return self

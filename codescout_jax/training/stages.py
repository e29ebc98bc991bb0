"""To the loop, a stage is a source of updates with an objective and an optimizer. RL is here, and SFT in sft.py."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from codescout_jax.config.root import Config
from codescout_jax.config.training import OptimizerSettings
from codescout_jax.episodes.records import Group
from codescout_jax.learning.losses import Objective, policy_objective
from codescout_jax.learning.updates import Update, policy_update

Position = dict[str, Any] | None


@dataclass
class Batch:
    """The updates between two points at which a run can be saved."""

    updates: list[Update]
    position: Position = None
    """Where the data stands after them, if the step alone does not say."""
    groups: list[list[Group]] = field(default_factory=list)
    """For each update, the episodes to store."""


class Stage(Protocol):
    name: str
    steps: int
    optimizer: OptimizerSettings
    objective: Objective
    temperature: float

    def batch(self, done: int) -> Batch:
        """What follows `done` updates of this stage."""


class RlStage:
    name = "rl"

    def __init__(
        self,
        config: Config,
        first_step: int,
        take: Callable[[int], tuple[list[Group], Position, dict[str, float]]],
    ) -> None:
        self._config, self._first_step, self._take = config, first_step, take
        self.steps, self.optimizer, self.temperature = (
            config.steps,
            config.optimizer,
            config.rollout.temperature,
        )
        self.objective = policy_objective(config.loss)

    def batch(self, done: int) -> Batch:
        config, parts = self._config, self._config.loss.updates_per_batch
        groups, position, engine_counts = self._take(done // parts)
        shares = [groups[part::parts] for part in range(parts)]
        updates = [
            policy_update(share, config.loss, config.rollout.max_new_tokens) for share in shares
        ]
        updates[0].metrics |= engine_counts
        for update, share in zip(updates, shares, strict=True):
            # A version is the step of its weights, and the engine gets new ones once a batch.
            versions = [
                call.versions
                for group in share
                for episode in group.episodes
                for call in episode.calls
            ]
            ages = (
                self._first_step + done - np.concatenate([np.zeros(0, np.int32), *versions])
            ) // parts
            update.metrics["policy/staleness_max"] = int(ages.max(initial=0))
            update.metrics["policy/staleness_mean"] = float(ages.sum() / max(len(ages), 1))
        return Batch(updates, position, shares)

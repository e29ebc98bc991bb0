"""The stages of a run. To the loop, each is a source of updates with a method to train them by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from codescout_jax.config.sft import SftSettings
from codescout_jax.config.training import DistillSettings, LossSettings
from codescout_jax.data.order import endless_order
from codescout_jax.episodes.records import Episode, Group
from codescout_jax.learning.step import Method
from codescout_jax.learning.updates import Update, cut_update, policy_update
from codescout_jax.models.decoder import Decoder
from codescout_jax.rollout.rollouts import Rollouts
from codescout_jax.rollout.source import Position


@dataclass(frozen=True)
class Batch:
    """The updates between two points at which a run can be saved."""

    updates: list[Update]
    position: Position = None
    """Where the data stands after them, if the step alone does not say."""


class Stage(Protocol):
    """A stretch of a run's steps."""

    name: str
    """Its label in the metrics."""
    steps: int
    planned_steps: int
    """`steps` when the stage began."""
    steps_per_batch: int
    method: Method

    def batch(self, done: int, model: Decoder, step: int) -> Batch:
        """What follows `done` updates of this stage, when the run is at `step` with `model`."""


def sft_steps(rows: Sequence[Episode], settings: SftSettings) -> int:
    """The updates that `sft.epochs` over these rows take."""
    return math.ceil(len(rows) / settings.batch_size) * settings.epochs


class SftStage:
    """Imitate rows. Which rows an update sees is fixed here, before anything is packed."""

    name = "sft"
    steps_per_batch = 1

    def __init__(
        self,
        rows: Sequence[Episode],
        settings: SftSettings,
        max_tokens: int,
        seed: int,
        steps: int | None = None,
    ) -> None:
        self._row_count = len(rows)
        self._batch_size = settings.batch_size
        self._max_tokens = max_tokens
        self._order = endless_order(rows, seed, shuffle=settings.shuffle)
        self._steps_per_epoch = math.ceil(len(rows) / settings.batch_size)
        self.steps = sft_steps(rows, settings) if steps is None else steps
        self.planned_steps = self.steps
        self.method = Method.sft(settings.optimizer)

    def batch(self, done: int, model: Decoder, step: int) -> Batch:
        """One update, which does not depend on the model."""
        return Batch([cut_update(self.rows_of(done), self._max_tokens)])

    def rows_of(self, update: int) -> list[Episode]:
        """An epoch's last update may have fewer."""
        epoch, index = divmod(update, self._steps_per_epoch)
        start = index * self._batch_size
        stop = min(start + self._batch_size, self._row_count)
        return [self._order[epoch * self._row_count + row] for row in range(start, stop)]


class RlStage:
    """Take groups from their source, and turn them into updates."""

    name = "rl"

    def __init__(
        self,
        rollouts: Rollouts,
        method: Method,
        loss: LossSettings,
        *,
        steps: int,
        planned_steps: int,
        max_new_tokens: int,
        distill: DistillSettings | None = None,
    ) -> None:
        self._rollouts = rollouts
        self._distill = distill
        self._loss = loss
        self._max_new_tokens = max_new_tokens
        self.steps = steps
        self.planned_steps = planned_steps
        self.steps_per_batch = loss.updates_per_batch
        self.method = method

    def batch(self, done: int, model: Decoder, step: int) -> Batch:
        """Groups that were sampled together, dealt out to `loss.updates_per_batch` updates."""
        count = self.steps_per_batch
        taken = self._rollouts.take(done // count, model, step)
        updates = []
        for index in range(count):
            groups = taken.groups[index::count]
            update = policy_update(groups, self._loss, self._max_new_tokens, self._distill)
            metrics = update.metrics | self._staleness(groups, step)
            if index == 0:
                metrics |= taken.engine_counts
            updates.append(replace(update, metrics=metrics))
        return Batch(updates, taken.position)

    def _staleness(self, groups: list[Group], step: int) -> dict[str, float]:
        """A token's version is the step of its weights. The engine gets new ones once a batch."""
        calls = [call for group in groups for episode in group.episodes for call in episode.calls]
        versions = np.concatenate([np.zeros(0, np.int32), *(call.versions for call in calls)])
        ages = (step - versions) // self.steps_per_batch
        return {
            "policy/staleness_max": int(ages.max(initial=0)),
            "policy/staleness_mean": float(ages.sum() / max(len(ages), 1)),
        }

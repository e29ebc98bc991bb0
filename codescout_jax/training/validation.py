"""The two ways to validate: play tasks, or measure the loss on conversations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from codescout_jax.episodes.records import Episode, Group
from codescout_jax.episodes.summary import summarize_by_source
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.packing import pack_update
from codescout_jax.learning.updates import cut_update
from codescout_jax.rollout.rollouts import Rollouts
from codescout_jax.runtime.stopwatch import Stopwatch
from codescout_jax.tasks.task import Task

Validation = Callable[[Learner, int], tuple[dict[str, float], list[Group]]]
"""From the learner at a step to the metrics, and the episodes to store."""


@dataclass(frozen=True)
class TaskValidation:
    """One episode of each task."""

    tasks: Sequence[Task]
    rollouts: Rollouts

    def __call__(self, learner: Learner, step: int) -> tuple[dict[str, float], list[Group]]:
        groups, engine_counts = self.rollouts.validate(self.tasks, learner.model, step)
        return engine_counts | summarize_by_source(groups), groups


@dataclass(frozen=True)
class LossValidation:
    """The mean loss over all the supervised tokens, however they are batched."""

    rows: Sequence[Episode]
    batch_size: int
    max_tokens: int
    stopwatch: Stopwatch

    def __call__(self, learner: Learner, step: int) -> tuple[dict[str, float], list[Group]]:
        loss = 0.0
        tokens = 0
        cut_rows = 0.0
        with self.stopwatch("validation"):
            for start in range(0, len(self.rows), self.batch_size):
                places = range(start, min(start + self.batch_size, len(self.rows)))
                update = cut_update([self.rows[place] for place in places], self.max_tokens)
                forest = pack_update(update, learner.compute.layout).forest
                loss -= float(learner.logprobs(forest).sum(dtype=np.float64))
                tokens += int((forest.targets.place >= 0).sum())
                cut_rows += update.metrics["rows/cut"]
        metrics = {
            "validation/loss": loss / tokens if tokens else math.nan,
            "validation/tokens": tokens,
            "rows/count": len(self.rows),
            "rows/cut": cut_rows,
        }
        return metrics, []

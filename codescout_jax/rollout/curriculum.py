"""Draw tasks by how the policy last did on them, as prime-rl does."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from codescout_jax.config.data import CurriculumSettings
from codescout_jax.episodes.records import Group
from codescout_jax.tasks.task import Task, source_of

_STREAM = 2  # Apart from the seeds of training and validation episodes.


class Curriculum:
    """A task order that learns. `shares` weighs a mix's sources, whose shares it leaves alone."""

    def __init__(
        self,
        tasks: Sequence[Task],
        settings: CurriculumSettings,
        seed: int,
        shares: dict[str, float] | None = None,
    ) -> None:
        self._tasks = tasks
        self._settings = settings
        self._seed = seed
        shares = shares or {"": 1.0}
        self._shares = np.array(list(shares.values()))
        self._sources = np.array([list(shares).index(source_of(task)) for task in tasks])
        self._means = np.full(len(tasks), np.nan)
        self._drawn: dict[int, int] = {}
        """The task of each place that has been drawn and not yet taken."""

    def task_at(self, place: int) -> Task:
        """Drawn with replacement, the first time that the place is asked for."""
        if place not in self._drawn:
            weights = self._weights()
            weights *= (self._shares / np.bincount(self._sources, weights))[self._sources]
            random = np.random.default_rng([self._seed, _STREAM, place])
            self._drawn[place] = int(random.choice(len(weights), p=weights / weights.sum()))
        return self._tasks[self._drawn[place]]

    def note(self, place: int, group: Group) -> None:
        """The place's group has been taken."""
        index = self._drawn.pop(place)
        rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
        if rewards:
            self._means[index] = fmean(rewards)

    def state(self) -> dict[str, Any]:
        """For a checkpoint, as JSON."""
        seen = np.flatnonzero(~np.isnan(self._means))
        means = zip(seen.tolist(), self._means[seen].tolist(), strict=True)
        return {"means": list(map(list, means)), "drawn": sorted(map(list, self._drawn.items()))}

    def restore(self, state: dict[str, Any]) -> None:
        """The inverse of `state`."""
        for index, mean in state["means"]:
            self._means[index] = mean
        self._drawn = dict(state["drawn"])

    def _weights(self) -> np.ndarray:
        settings = self._settings
        weights = np.ones(len(self._means))
        weights[self._means <= settings.hard_up_to] = settings.hard_weight
        weights[self._means > settings.easy_above] = settings.easy_weight
        return weights

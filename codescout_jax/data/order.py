"""The order in which tasks are trained."""

from collections.abc import Sequence

import grain
import numpy as np

from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Task


class TaskOrder:
    """An endless order with random access: each run of `len(tasks)` positions is a fresh shuffle of all the tasks.

    `order[i]` depends only on the tasks, the seed and `i`, so one integer is all that a checkpoint needs.
    """

    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        if not tasks:
            raise CodeScoutError("There are no tasks to train on. Check data.train.")
        self.epoch_length = len(tasks)
        # Grain shuffles epoch e with seed + e: unmixed, a run with seed 1 would replay seed 0's second epoch.
        mixed = int(np.random.SeedSequence(seed % 2**64).generate_state(1)[0])
        self._tasks = grain.MapDataset.source(list(tasks)).shuffle(seed=mixed).repeat()

    def __getitem__(self, position: int) -> Task:
        if position < 0:
            raise IndexError("An endless order has no end to count back from.")
        return self._tasks[position]

"""The order in which tasks and rows are trained."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import grain
import numpy as np

from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Task

T = TypeVar("T")


def endless_order(items: Sequence[T], seed: int, *, shuffle: bool = True) -> Sequence[T]:
    """Epoch after epoch, each a fresh shuffle of all the items.

    `order[i]` depends only on the items, the seed and `i`, so a checkpoint needs just one integer.
    """
    order = grain.MapDataset.source(items)
    if shuffle:
        # Grain shuffles epoch e with seed + e. Unmixed, seed 1 would replay seed 0's second epoch.
        mixed = int(np.random.SeedSequence(seed % 2**64).generate_state(1)[0])
        order = order.shuffle(seed=mixed)
    return order.repeat()


def task_order(tasks: Sequence[Task], seed: int) -> Callable[[int], Task]:
    """From a place in the run's endless order to its task."""
    if not tasks:
        raise CodeScoutError("There are no tasks to train on. Check data.train.")
    return endless_order(list(tasks), seed).__getitem__

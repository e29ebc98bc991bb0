"""The order in which tasks and rows are trained."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import grain
import numpy as np

from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Task, source_of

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


def task_order(
    tasks: Sequence[Task], seed: int, shares: Mapping[str, float] | None = None
) -> Callable[[int], Task]:
    """From a place in the run's endless order to its task.

    `shares` weighs a mix's sources. They then take turns, each through epochs of its own.
    """
    if not tasks:
        raise CodeScoutError("There are no tasks to train on. Check data.train.")
    if not shares:
        return endless_order(list(tasks), seed).__getitem__
    parts = [[task for task in tasks if source_of(task) == name] for name in shares]
    orders: list[Any] = [endless_order(part, seed) for part in parts]
    return grain.MapDataset.mix(orders, list(shares.values())).__getitem__

"""Decide which tasks are played when. Synchronous training is the case `max_staleness == 0`.

Tasks are known by their place in the run's endless task order. A place is *open* from when its group starts until a
batch takes it. The open places go into each checkpoint, so a crash neither loses a task nor trains one twice.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from statistics import median
from typing import Any

from codescout_jax.episodes.records import Group

logger = logging.getLogger(__name__)

PlayGroup = Callable[[int, Counter[str]], Coroutine[Any, Any, Group]]

PATIENCE = 3
"""A group that is about to go stale is waited for until it has taken this many times as long as the median group."""


@dataclass(frozen=True)
class _Flight:
    task: asyncio.Task[Group]
    first_batch: int
    """The batch whose weights were live when it began."""
    discarded: Counter[str]
    began: float
    attempt: int


class Scheduler:
    def __init__(
        self,
        play_group: PlayGroup,
        *,
        groups_per_batch: int,
        batches: int,
        max_staleness: int,
        position: dict[str, Any] | None = None,
    ) -> None:
        self._play_group, self._size, self._batches, self._max_staleness = (
            play_group,
            groups_per_batch,
            batches,
            max_staleness,
        )
        self._issued: int = position["issued"] if position else 0
        self._unstarted: list[int] = list(position["open"]) if position else []
        self._flights: dict[int, _Flight] = {}
        self._batch = 0
        self._durations: deque[float] = deque(maxlen=256)

    def position(self) -> dict[str, Any]:
        return {"issued": self._issued, "open": sorted([*self._unstarted, *self._flights])}

    async def advance(self, batch: int) -> None:
        """The engine has the weights that batch number `batch` will train: start what the staleness bound allows."""
        self._batch = batch
        for place, flight in list(self._flights.items()):
            if batch - flight.first_batch > self._max_staleness:
                logger.warning(
                    "Task %d of the run fell behind rollout.max_staleness, and starts again.",
                    place + 1,
                )
                flight.task.cancel()
                await asyncio.wait([flight.task])
                if not flight.task.cancelled():
                    flight.discarded["stale"] += sum(
                        one.sampled_tokens for one in flight.task.result().episodes
                    )
                self._start(place, flight.discarded, flight.attempt + 1)
        while len(self._flights) < min(self._max_staleness + 1, self._batches - batch) * self._size:
            if not self._unstarted:
                self._unstarted.append(self._issued)
                self._issued += 1
            self._start(self._unstarted.pop(0), Counter(), attempt=1)

    async def take(self) -> list[Group]:
        """The oldest groups that are ready, in task order. A slow group is passed over while the bound allows."""
        while True:
            ready = {
                place: flight.task.result()
                for place, flight in self._flights.items()
                if flight.task.done()
            }
            grace = self._grace() if len(ready) >= self._size else None
            if grace is not None and grace <= 0:
                break
            running = [flight.task for place, flight in self._flights.items() if place not in ready]
            await asyncio.wait(running, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
        taken = sorted(ready, key=lambda place: (self._flights[place].first_batch, place))[
            : self._size
        ]
        for place in taken:
            del self._flights[place]
        return [ready[place] for place in sorted(taken)]

    async def close(self) -> None:
        tasks = [flight.task for flight in self._flights.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(
            *tasks, return_exceptions=True
        )  # their places stay open, to be played after a resume

    def _grace(self) -> float:
        """Seconds to wait yet for the oldest groups, if this batch must take more of them than are ready.

        Always restarting them would waste their tokens and tilt training towards short episodes; always waiting would
        let a hung one stall the run.
        """
        oldest = min(flight.first_batch for flight in self._flights.values())
        cohort = [flight for flight in self._flights.values() if flight.first_batch == oldest]
        later_batches = oldest + self._max_staleness - self._batch
        running = [flight for flight in cohort if not flight.task.done()]
        if len(cohort) - len(running) >= min(len(cohort) - later_batches * self._size, self._size):
            return 0
        patience = PATIENCE * median(self._durations)
        return (
            max(flight.began + flight.attempt * patience for flight in running) - time.monotonic()
        )

    def _start(self, place: int, discarded: Counter[str], attempt: int) -> None:
        began = time.monotonic()

        async def play() -> Group:
            group = await self._play_group(place, discarded)
            self._durations.append(time.monotonic() - began)
            return group

        self._flights[place] = _Flight(
            asyncio.create_task(play()), self._batch, discarded, began, attempt
        )

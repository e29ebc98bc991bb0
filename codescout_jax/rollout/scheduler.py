"""Decide which tasks are played when. Synchronous training is the case `max_staleness == 0`.

Tasks are known by their place in the run's endless task order. A place is *open* from when its
group starts until a batch takes it. The open places go into each checkpoint, so a crash neither
loses a task nor trains one twice.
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
"""A group that is about to go stale may take this many times as long as the median group."""


@dataclass(frozen=True)
class _StartedGroup:
    """A group that has started, and that no batch has taken yet."""

    task: asyncio.Task[Group]
    first_batch: int
    """The batch whose weights were live when it began."""
    discarded: Counter[str]
    began: float
    attempt: int


class Scheduler:
    """Starts groups ahead of the trainer, as far as `max_staleness` allows, and batches them.

    `play_group` plays the task at a place in the order: `AgentSource` passes it to a `Runner`.
    """

    def __init__(
        self,
        play_group: PlayGroup,
        *,
        groups_per_batch: int,
        batches: int,
        max_staleness: int,
        position: dict[str, Any] | None = None,
    ) -> None:
        self._play_group = play_group
        self._size = groups_per_batch
        self._batches = batches
        self._max_staleness = max_staleness
        self._issued: int = position["issued"] if position else 0
        self._unstarted: list[int] = list(position["open"]) if position else []
        self._started: dict[int, _StartedGroup] = {}
        self._batch = 0
        self._synced: asyncio.Future[None] | None = None
        self._durations: deque[float] = deque(maxlen=256)

    def position(self) -> dict[str, Any]:
        """What a checkpoint keeps: how many places were issued, and which are still open."""
        return {"issued": self._issued, "open": sorted([*self._unstarted, *self._started])}

    async def advance(self, batch: int, synced: asyncio.Future[None] | None = None) -> None:
        """Start the groups that the staleness bound allows, and restart those that are beyond it.

        They play only once the engine has the weights that batch number `batch` will train: now, or
        when `synced` is done. Tokens from the weights before could be past the bound.
        """
        self._batch = batch
        self._synced = synced
        for place, group in list(self._started.items()):
            if batch - group.first_batch > self._max_staleness:
                logger.warning(
                    "Task %d of the run fell behind rollout.max_staleness, and starts again.",
                    place + 1,
                )
                group.task.cancel()
                await asyncio.wait([group.task])
                if not group.task.cancelled():
                    episodes = group.task.result().episodes
                    group.discarded["stale"] += sum(episode.sampled_tokens for episode in episodes)
                self._start(place, group.discarded, group.attempt + 1)
        batches_ahead = min(self._max_staleness + 1, self._batches - batch)
        while len(self._started) < batches_ahead * self._size:
            self._start_next()

    async def take(self) -> list[Group]:
        """The oldest groups that are ready, in task order.

        A slow group is passed over while the staleness bound allows.
        """
        return list((await self.take_by_place(self._size)).values())

    async def take_more(self, count: int) -> dict[int, Group]:
        """Groups beyond the batch's own. As many start, so that later batches lose none."""
        for _ in range(count):
            self._start_next()
        return await self.take_by_place(count)

    async def take_by_place(self, count: int) -> dict[int, Group]:
        """As `take`."""
        while True:
            ready = {
                place: group.task.result()
                for place, group in self._started.items()
                if group.task.done()
            }
            seconds = self._seconds_to_wait(count) if len(ready) >= count else None
            if seconds is not None and seconds <= 0:
                break
            running = [group.task for place, group in self._started.items() if place not in ready]
            await asyncio.wait(running, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        oldest_first = sorted(ready, key=lambda place: (self._started[place].first_batch, place))
        taken = oldest_first[:count]
        for place in taken:
            del self._started[place]
        return {place: ready[place] for place in sorted(taken)}

    async def close(self) -> None:
        """Cancel the groups in play. Their places stay open, to be played after a resume."""
        tasks = [group.task for group in self._started.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _seconds_to_wait(self, count: int) -> float:
        """How long to wait for the oldest groups, if this batch needs more of them than are ready.

        Always restarting them would waste their tokens and tilt training towards short episodes.
        Always waiting would let a hung one stall the run.
        """
        oldest = min(group.first_batch for group in self._started.values())
        cohort = [group for group in self._started.values() if group.first_batch == oldest]
        later_batches = oldest + self._max_staleness - self._batch
        running = [group for group in cohort if not group.task.done()]
        # Those that no later batch has room for must go into this one.
        needed = min(len(cohort) - later_batches * self._size, count)
        if len(cohort) - len(running) >= needed:
            return 0
        patience = PATIENCE * median(self._durations)
        deadline = max(group.began + group.attempt * patience for group in running)
        return deadline - time.monotonic()

    def _start_next(self) -> None:
        if not self._unstarted:
            self._unstarted.append(self._issued)
            self._issued += 1
        self._start(self._unstarted.pop(0), Counter(), attempt=1)

    def _start(self, place: int, discarded: Counter[str], attempt: int) -> None:
        began = time.monotonic()
        synced = self._synced

        async def play() -> Group:
            if synced and not synced.done():
                await asyncio.shield(synced)
            group = await self._play_group(place, discarded)
            self._durations.append(time.monotonic() - began)
            return group

        task = asyncio.create_task(play())
        self._started[place] = _StartedGroup(task, self._batch, discarded, began, attempt)

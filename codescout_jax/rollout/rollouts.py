"""The trainer's handle on a source of groups and its engine, which run in the background."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from codescout_jax.engines.protocol import Engine
from codescout_jax.episodes.records import Group
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.names import kept_dtype
from codescout_jax.rollout.source import GroupSource, Position
from codescout_jax.runtime import hosts
from codescout_jax.runtime.background import BackgroundLoop
from codescout_jax.runtime.stopwatch import Stopwatch
from codescout_jax.tasks.task import Task

T = TypeVar("T")


class Taken(NamedTuple):
    """One batch from a source."""

    groups: list[Group]
    position: Position
    engine_counts: dict[str, float]


class Rollouts:
    """Every host makes each call. The first host plays the episodes, and all get the result.

    Use it inside `running`. `dtype` is that in which the engine gets its weights. The trainer waits
    only until the engine has copied them. The rest of a sync runs beside the next update, unless
    that update needs episodes from these very weights.
    """

    def __init__(
        self, source: GroupSource, dtype: np.dtype, stopwatch: Stopwatch, stop: Callable[[], bool]
    ) -> None:
        self._source = source
        self._dtype = dtype
        self._stopwatch = stopwatch
        self._stop = stop
        self._published_step: int | None = None
        self._sync: asyncio.Task[None] | None = None

    @contextmanager
    def running(self, new_engine: Callable[[], Engine], position: Position) -> Iterator[None]:
        """Start the engine and the source, and close them afterwards."""
        with ExitStack() as stack:

            def start() -> None:
                self._loop = stack.enter_context(closing(BackgroundLoop()))
                self._engine = new_engine()
                self._loop.run(self._engine.start(), self._stop)
                stack.callback(lambda: self._loop.run(self._engine.close()))
                self._loop.run(self._source.start(self._engine, position))
                stack.callback(lambda: self._loop.run(self._source.close()))
                stack.callback(lambda: self._loop.run(self._abandon_sync()))

            hosts.from_leader(start)
            yield

    def take(self, batch: int, model: Decoder, step: int) -> Taken:
        """Give the engine `model`, the weights of `step`, and wait for that batch's groups."""

        async def take() -> Taken:
            assert self._sync
            groups, position = await _unless_it_fails(
                self._sync, self._source.take(batch, self._sync)
            )
            return Taken(groups, position, self._engine.drain_metrics())

        self._publish(model, step, to_the_end=not self._source.runs_ahead)
        with self._stopwatch("wait"):
            return self._on_leader(take, self._stop)

    def validate(
        self, tasks: Sequence[Task], model: Decoder, step: int
    ) -> tuple[list[Group], dict[str, float]]:
        """As `take`: a group of one episode for each task, and the engine's counts."""

        async def play() -> tuple[list[Group], dict[str, float]]:
            return await self._source.validate(tasks, step), self._engine.drain_metrics()

        self._publish(model, step, to_the_end=True)
        with self._stopwatch("validation"):
            return self._on_leader(play, self._stop)

    def acknowledge(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        """Tell the source what an update made of its groups."""
        self._on_leader(lambda: self._source.acknowledge(groups, metrics))

    def _publish(self, model: Decoder, step: int, *, to_the_end: bool) -> None:
        is_first = self._published_step is None
        with self._stopwatch("sync"):
            if self._published_step != step:
                self._on_leader(self._finish_sync)  # So that at most one copy waits in memory.
                weights = model.weights()
                changing = weights
                if model.lora and not is_first and not self._engine_merges():
                    changing = {name: weights[name] for name in weights if ".lora_" in name}
                copies = hosts.local_copy(changing, lambda name: kept_dtype(name, self._dtype))
                local = model.with_weights(weights | copies)
                self._on_leader(lambda: self._begin_sync(local, step))
                self._published_step = step
            if to_the_end or is_first:
                self._on_leader(self._finish_sync)

    def _engine_merges(self) -> bool:
        return hosts.from_leader(lambda: self._engine.merges_adapters)

    async def _begin_sync(self, model: Decoder, step: int) -> None:
        """Returns once the engine no longer needs the model's arrays."""
        copied = asyncio.Event()

        async def sync() -> None:
            await self._engine.update_weights(model, step, copied.set)
            await self._source.serve(step)

        self._sync = asyncio.create_task(sync())
        await _unless_it_fails(self._sync, copied.wait())

    async def _finish_sync(self) -> None:
        if self._sync:
            await self._sync

    async def _abandon_sync(self) -> None:
        """The run is ending, so no episode would use these weights."""
        if self._sync:
            self._sync.cancel()
            await asyncio.gather(self._sync, return_exceptions=True)

    def _on_leader(
        self, work: Callable[[], Coroutine[Any, Any, T]], stop: Callable[[], bool] = lambda: False
    ) -> T:
        return hosts.from_leader(lambda: self._loop.run(work(), stop))


async def _unless_it_fails(sync: asyncio.Task[None], work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`, or the error of a sync that fails meanwhile."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([sync, task], return_when=asyncio.FIRST_COMPLETED)
        if sync.done():
            sync.result()
        return await task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

"""The trainer's handle on a source of groups and its engine, which run in the background."""

from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from codescout_jax.engines.protocol import Engine
from codescout_jax.episodes.records import Group
from codescout_jax.models.decoder import Decoder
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

    Use it inside `running`. `dtype` is that in which the engine gets its weights.
    """

    def __init__(
        self, source: GroupSource, dtype: np.dtype, stopwatch: Stopwatch, stop: Callable[[], bool]
    ) -> None:
        self._source = source
        self._dtype = dtype
        self._stopwatch = stopwatch
        self._stop = stop
        self._published_step: int | None = None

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

            hosts.from_leader(start)
            yield

    def take(self, batch: int, model: Decoder, step: int) -> Taken:
        """Give the engine `model`, the weights of `step`, and wait for that batch's groups."""

        async def take() -> Taken:
            groups, position = await self._source.take(batch)
            return Taken(groups, position, self._engine.drain_metrics())

        self._publish(model, step)
        with self._stopwatch("wait"):
            return self._on_leader(take, self._stop)

    def validate(
        self, tasks: Sequence[Task], model: Decoder, step: int
    ) -> tuple[list[Group], dict[str, float]]:
        """As `take`: a group of one episode for each task, and the engine's counts."""

        async def play() -> tuple[list[Group], dict[str, float]]:
            return await self._source.validate(tasks, step), self._engine.drain_metrics()

        self._publish(model, step)
        with self._stopwatch("validation"):
            return self._on_leader(play, self._stop)

    def acknowledge(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        """Tell the source what an update made of its groups."""
        self._on_leader(lambda: self._source.acknowledge(groups, metrics))

    def _publish(self, model: Decoder, step: int) -> None:
        if self._published_step == step:
            return
        with self._stopwatch("sync"):
            whole = model.with_weights(hosts.local_copy(model.weights(), self._dtype))
            self._on_leader(lambda: self._engine.update_weights(whole, step))
            self._on_leader(lambda: self._source.serve(step))
        self._published_step = step

    def _on_leader(
        self, work: Callable[[], Coroutine[Any, Any, T]], stop: Callable[[], bool] = lambda: False
    ) -> T:
        return hosts.from_leader(lambda: self._loop.run(work(), stop))

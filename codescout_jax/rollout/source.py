"""The trainer's handle on the episodes that are being played in the background."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from codescout_jax.chat.template import Chat
from codescout_jax.config.rollout import RolloutSettings, Sampling
from codescout_jax.config.root import Config
from codescout_jax.data.order import TaskOrder
from codescout_jax.engines.build import build_engine
from codescout_jax.envs.localization.env import add_baseline_scores
from codescout_jax.envs.protocol import Env
from codescout_jax.episodes.records import Group
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.source import ModelSource
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.rollout.policies import TokenPolicy
from codescout_jax.rollout.runner import FAILURE_WINDOW, Runner, check_failures, together
from codescout_jax.rollout.scheduler import Scheduler
from codescout_jax.runtime.background import BackgroundLoop
from codescout_jax.tasks.task import Task

_TRAINING, _VALIDATION = 0, 1  # keeps their random draws apart


Taken = tuple[list[Group], dict[str, Any] | None, dict[str, float]]
"""A batch's groups, the position in the tasks after them, and the engine's counts."""


class Rollouts(ABC):
    """What the loop asks of any source of episodes, and the engine that they all sample from."""

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        loop: BackgroundLoop,
        stop: Callable[[], bool],
        *,
        lock_step: bool,
    ) -> None:
        self._config, self._loop, self._stop = config, loop, stop
        self._engine = build_engine(
            config.engine,
            source,
            jax.local_devices(),
            context=config.rollout.context,
            log_dir=config.run_dir / "servers",
            training=True,
            lock_step=lock_step,
        )
        loop.run(self._engine.start(), stop)

    def publish(self, model: Decoder, version: int) -> None:
        self._loop.run(self._engine.update_weights(model, version))

    @abstractmethod
    def schedule(self, tasks: Sequence[Task], position: dict[str, Any] | None) -> None: ...

    @abstractmethod
    def take(self, batch: int) -> Taken: ...

    @abstractmethod
    def validate(
        self, tasks: Sequence[Task], step: int
    ) -> tuple[list[Group], dict[str, float]]: ...

    def close(self) -> None:
        self._loop.run(self._engine.close())


class EnvRollouts(Rollouts):
    """The project's own agent loop plays them."""

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        chat: Chat,
        env: Env,
        loop: BackgroundLoop,
        stop: Callable[[], bool],
    ) -> None:
        lock_step = config.rollout.max_staleness == 0 and jax.default_backend() == "cpu"
        super().__init__(config, source, loop, stop, lock_step=lock_step)
        self._chat, self._env = chat, env
        self._scheduler: Scheduler | None = None
        self._recent: deque[list[Group]] = deque(maxlen=FAILURE_WINDOW)

    def schedule(self, tasks: Sequence[Task], position: dict[str, Any] | None) -> None:
        config, settings = self._config, self._config.rollout
        order, runner = (
            TaskOrder(tasks, config.seed),
            self._runner(settings, Sampling(temperature=settings.temperature)),
        )

        async def play_group(place: int, discarded: Counter[str]) -> Group:
            return await runner.play_group(
                order[place], settings.group_size, (config.seed, _TRAINING, place), discarded
            )

        self._scheduler = Scheduler(
            play_group,
            groups_per_batch=settings.groups_per_step * config.loss.updates_per_batch,
            batches=config.steps // config.loss.updates_per_batch,
            max_staleness=settings.max_staleness,
            position=position,
        )

    def take(self, batch: int) -> Taken:
        async def take() -> Taken:
            assert self._scheduler is not None
            await self._scheduler.advance(batch)
            return (
                await self._scheduler.take(),
                self._scheduler.position(),
                self._engine.drain_metrics(),
            )

        taken = self._loop.run(take(), self._stop)
        self._recent.append(taken[0])
        check_failures(
            [group for groups in self._recent for group in groups],
            self._config.rollout.max_failure_rate,
        )
        return taken

    def validate(self, tasks: Sequence[Task], step: int) -> tuple[list[Group], dict[str, float]]:
        config = self._config
        own = config.validation.model_dump(
            include={"max_turns", "last_turn_reminder"}, exclude_none=True
        )
        runner = self._runner(config.rollout.model_copy(update=own), config.validation.sampling)

        async def play() -> tuple[list[Group], dict[str, float]]:
            seeds = [(config.seed, _VALIDATION, step, index) for index in range(len(tasks))]
            groups = await together(
                runner.play_group(task, 1, seed) for task, seed in zip(tasks, seeds, strict=True)
            )
            for task, group in zip(tasks, groups, strict=True):
                await add_baseline_scores(self._env, task, group.episodes[0])
            return groups, self._engine.drain_metrics()

        groups, counts = self._loop.run(play(), self._stop)
        check_failures(groups, config.rollout.max_failure_rate)
        return groups, counts

    def close(self) -> None:
        if self._scheduler:
            self._loop.run(self._scheduler.close())
        super().close()

    def _runner(self, settings: RolloutSettings, sampling: Sampling) -> Runner:
        new_policy = partial(
            TokenPolicy,
            engine=self._engine,
            chat=self._chat,
            sampling=sampling,
            context=settings.context,
            max_new_tokens=settings.max_new_tokens,
        )
        return Runner(
            self._env, new_policy, settings, self._engine.caller, IssueLimit(settings, self._chat)
        )

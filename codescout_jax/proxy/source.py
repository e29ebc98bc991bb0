"""Rollouts that outside agents play, through the recording proxy."""

import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

from codescout_jax.chat.template import Chat
from codescout_jax.config.env import ExternalSettings
from codescout_jax.config.root import Config
from codescout_jax.data.run_data import RunData, task_fingerprint
from codescout_jax.data.sources import load_splits
from codescout_jax.episodes.records import Group
from codescout_jax.episodes.store import read_table
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.source import ModelSource
from codescout_jax.proxy.commands import located
from codescout_jax.proxy.server import listen
from codescout_jax.proxy.service import Proxy, open_store
from codescout_jax.rollout.runner import check_failures
from codescout_jax.rollout.source import Rollouts, Taken
from codescout_jax.runs.folder import episode_file
from codescout_jax.runtime import hosts
from codescout_jax.runtime.background import BackgroundLoop
from codescout_jax.tasks.task import Task
from codescout_jax.training.loop import Loop

logger = logging.getLogger(__name__)


class ExternalRollouts(Rollouts):
    def __init__(
        self,
        config: Config,
        source: ModelSource,
        chat: Chat,
        loop: BackgroundLoop,
        stop: Callable[[], bool],
    ) -> None:
        super().__init__(
            config, source, loop, stop, lock_step=False
        )  # agents call whenever they like
        self._proxy = Proxy(config, chat, self._engine)

    def publish(self, model: Decoder, version: int) -> None:
        super().publish(model, version)
        self._loop.run(self._proxy.serve(version))

    def schedule(self, tasks: Sequence[Task], position: dict[str, Any] | None) -> None:
        """The proxy's store knows the position, so checkpoints hold none."""
        if self._proxy.launcher:
            self._proxy.launcher.schedule(tasks)

    def take(self, batch: int) -> Taken:
        async def take() -> Taken:
            return await self._proxy.take(batch), None, self._engine.drain_metrics()

        return self._loop.run(take(), self._stop)

    def validate(self, tasks: Sequence[Task], step: int) -> tuple[list[Group], dict[str, float]]:
        async def play() -> tuple[list[Group], dict[str, float]]:
            return await self._proxy.validate(tasks), self._engine.drain_metrics()

        groups, counts = self._loop.run(play(), self._stop)
        check_failures(groups, self._config.rollout.max_failure_rate)
        return groups, counts

    def settle(self, loop: Loop, before: int, stage_ended: bool) -> None:
        """An observer of the loop. The proxy's status is made from what the updates wrote down, so the two agree."""
        outcomes = {}
        for line in loop.recorder.lines[before - loop.step :]:
            skipped = (
                "nonfinite_gradient" if line.get("tokens/dropped/nonfinite_gradient") else None
            )
            path = episode_file(self._config.run_dir, line["stage"], line["step"])
            for row in read_table(path, ["info", "untrained"]).to_pylist():
                outcomes[json.loads(row["info"])["report"]] = (
                    row["untrained"] or skipped or "trained"
                )
        self._loop.run(self._proxy.settle(outcomes))

    def close(self) -> None:
        try:
            self._loop.run(self._proxy.close())
        finally:
            super().close()


def without_update_if_frozen(config: Config) -> Config:
    """The control arm marks every episode as untrained, and a KL term would train them all the same."""
    if isinstance(config.env, ExternalSettings) and config.env.frozen:
        return config.model_copy(update={"loss": config.loss.model_copy(update={"kl": 0.0})})
    return config


def load_external_data(config: Config) -> RunData:
    """The tasks of a launched agent, and whatever can be checked before the weights are loaded."""
    env, data = config.env, config.data
    assert isinstance(env, ExternalSettings)
    if config.sft:
        raise CodeScoutError(
            "An external environment has no SFT stage. Train that first, and start from its export."
        )
    if config.rewards:
        raise CodeScoutError(
            "An external agent is scored by its reports or env.grader. Set `rewards: []`."
        )
    if env.agent and data.train is None:
        raise CodeScoutError(
            "env.agent is launched once for each task and rollout. Add data.train=FILE."
        )
    if not env.agent and (data.train or data.validation):
        raise CodeScoutError(
            "The tasks in `data` would go unused. Set env.agent and env.grader, or remove them."
        )
    if config.rollout.max_staleness and not config.loss.importance_cap and not env.frozen:
        logger.warning(
            "Calls from older weights will be trained with no correction. Set loss.importance_cap=2."
        )

    def check() -> tuple[list[Task], list[Task]]:
        listen(config.proxy).close()
        open_store(config).close()
        if env.agent:
            located(env.agent, "env.agent")
            located(env.grader, "env.grader")
        return load_splits(data, config.repos, config.seed)

    tasks, validation = hosts.from_leader(check)
    return RunData(task_fingerprint(tasks), tasks=tasks, validation_tasks=validation)

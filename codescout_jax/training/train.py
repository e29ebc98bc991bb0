"""Put a run together: check what can be checked, load, resume, and hand over to the loop."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from codescout_jax.chat.template import Chat
from codescout_jax.config.env import ExternalSettings
from codescout_jax.config.root import Config
from codescout_jax.data.run_data import RunData, load_data
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.learner import Learner
from codescout_jax.models.kernels.check import self_check
from codescout_jax.models.load import load_model
from codescout_jax.models.sharding import check_divisible, make_mesh
from codescout_jax.models.source import ModelSource
from codescout_jax.plan.checks import check_context, check_settings
from codescout_jax.proxy.source import (
    ExternalRollouts,
    load_external_data,
    without_update_if_frozen,
)
from codescout_jax.rollout.source import EnvRollouts
from codescout_jax.runs.checkpoints import Checkpoints
from codescout_jax.runs.exporter import Exporter
from codescout_jax.runs.folder import claim
from codescout_jax.runs.recorder import Recorder
from codescout_jax.runtime import hosts
from codescout_jax.runtime.background import BackgroundLoop, StoppedError
from codescout_jax.training.diagnoses import LiveDiagnoses
from codescout_jax.training.loop import Loop
from codescout_jax.training.stages import Position

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    step: int
    finished: bool
    """False if it was asked to stop."""
    lines: list[dict[str, Any]]
    """Those of metrics.jsonl."""


def train(config: Config, stop: Callable[[], bool] = lambda: False) -> Result:
    """Start the run, or resume it. `stop` is polled; once it is true, the run saves and returns."""
    check_settings(config)
    with ExitStack() as stack:
        hosts.from_leader(lambda: stack.enter_context(claim(config)))
        config, external = (
            without_update_if_frozen(config),
            isinstance(config.env, ExternalSettings),
        )
        mesh, source = make_mesh(config.mesh), ModelSource.open(config.model, weights=False)
        check_divisible(source.config, mesh)
        check_context(config, source.config)
        chat = Chat.load(source.folder, config.model.template_args)
        data = load_external_data(config) if external else load_data(config, chat)

        checkpoints = stack.enter_context(
            closing(Checkpoints(config.run_dir / "checkpoints", config.checkpoint.keep))
        )
        step, position = _resume_point(checkpoints, data, source)
        source = ModelSource.open(config.model)
        learner = Learner(config, load_model(source, mesh, config.seed), mesh)
        self_check(learner.kernels, learner.config, learner.dtype)
        if step:
            logger.info("Resuming from step %d.", step)
            learner.restore(checkpoints, step, ["weights"])
        recorder = stack.enter_context(closing(Recorder(config.run_dir, step)))
        loop = Loop(
            config,
            data,
            mesh,
            learner,
            None,
            checkpoints,
            recorder,
            stop,
            step,
            position,
            source.commit,
        )
        loop.observers.append(LiveDiagnoses())
        loop.observers.append(exporter := Exporter(config, source))

        def start_rollouts() -> None:
            background = stack.enter_context(closing(BackgroundLoop()))
            if external:
                proxied = stack.enter_context(
                    closing(ExternalRollouts(config, source, chat, background, stop))
                )
                loop.rollouts = proxied
                loop.observers.insert(0, proxied.settle)
            elif data.env and (config.steps or data.validation_tasks):
                own = EnvRollouts(config, source, chat, data.env, background, stop)
                loop.rollouts = stack.enter_context(closing(own))

        try:
            hosts.from_leader(start_rollouts)
            loop.run()
        except StoppedError:
            return Result(loop.step, False, recorder.lines)
        exporter.finish(loop)
        return Result(loop.step, True, recorder.lines)


def _resume_point(
    checkpoints: Checkpoints, data: RunData, source: ModelSource
) -> tuple[int, Position]:
    if not checkpoints.steps:
        return 0, None
    saved = checkpoints.position(checkpoints.steps[-1])
    if saved["data"] != data.fingerprint:
        raise CodeScoutError(
            "The training data has changed since the last checkpoint, so the run's position in it means nothing. "
            "Put the data back, or set another run_dir."
        )
    if saved["model"] != source.commit:
        raise CodeScoutError(
            f"The hub's {source.settings.path} is now at commit {source.commit}, and this run began on another. "
            f"Set model.revision={saved['model']} to go on."
        )
    return checkpoints.steps[-1], saved["tasks"]

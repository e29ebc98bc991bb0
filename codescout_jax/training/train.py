"""Put a run together: check what can be checked, load, resume, and hand over to the loop.

Here the config is taken apart, and each part gets its own section.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from codescout_jax.analysis.runs import Run, metrics_frame
from codescout_jax.chat.template import Chat
from codescout_jax.config.root import Config
from codescout_jax.engines.build import build_engine
from codescout_jax.engines.protocol import Engine
from codescout_jax.errors import StoppedError
from codescout_jax.learning.step import Compute, Method
from codescout_jax.learning.teachers import Teacher, find_teacher
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.load import load_model
from codescout_jax.models.sharding import check_divisible, make_mesh
from codescout_jax.models.source import ModelSource
from codescout_jax.plan.checks import check_settings
from codescout_jax.plan.planner import training_bytes
from codescout_jax.rollout.rollouts import Rollouts
from codescout_jax.rollout.source import GroupSource
from codescout_jax.runs.checkpoints import Checkpoints
from codescout_jax.runs.claim import claim, write_config
from codescout_jax.runs.exporter import Exporter
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runs.origin import Origin
from codescout_jax.runs.recorder import Recorder
from codescout_jax.runs.saver import Saver
from codescout_jax.runtime import hosts
from codescout_jax.runtime.stopwatch import Stopwatch
from codescout_jax.training.diagnoses import LiveDiagnoses
from codescout_jax.training.inputs import Inputs, load_inputs
from codescout_jax.training.loop import Loop, Observer, StepRecord
from codescout_jax.training.stages import RlStage, SftStage, Stage, sft_steps
from codescout_jax.training.validation import LossValidation, TaskValidation, Validation

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """How far a call of `train` got."""

    step: int
    finished: bool
    """False if it was asked to stop."""
    lines: list[dict[str, Any]]
    """Those of metrics.jsonl."""


def train(config: Config, stop: Callable[[], bool] = lambda: False) -> Result:
    """Start the run, or resume it. `stop` is polled; once it is true, the run saves and returns."""
    check_settings(config)
    folder = RunFolder(config.run_dir)
    with ExitStack() as stack:
        # All that can be refused comes before the weights, which are slow to load.
        origin = hosts.from_leader(lambda: stack.enter_context(claim(config)))
        mesh = make_mesh(config.mesh)
        base = origin.open_base(config.model)
        check_divisible(base.config, mesh)
        base.config.check_context(config.context)
        teacher = None
        if config.distill and config.steps:
            teacher = find_teacher(config.distill.teacher, base, config.context)
        chat = Chat.load(base.folder, config.model.template_args)
        inputs = load_inputs(_within_saved_states(config, base), chat)
        checkpoints = Checkpoints(folder.checkpoints, config.checkpoint.keep)
        stack.callback(checkpoints.close)
        saver = Saver(checkpoints, inputs.fingerprint, base)
        origin = _completed(origin, config, base, inputs, saver.resumed_step)
        hosts.from_leader(lambda: write_config(config, origin, inputs.sandbox))

        base = ModelSource.open(base.settings)
        compute = Compute.choose(mesh, base.config, config.model, config.trainer, config.context)
        compute = compute.tried(base.config)
        model = _load_weights(base, compute, saver, config.seed)
        if teacher:
            teacher.load(compute, config.trainer, config.context)

        recorder = stack.enter_context(closing(Recorder(folder, saver.resumed_step, config)))
        stopwatch = Stopwatch()
        exporter = Exporter(config.export, base, config.agent_settings())
        run = Run(folder.path.name, folder.path, metrics_frame([]), config)
        observers: list[Observer] = [
            LiveDiagnoses(
                run, recorder, checkpoints, stop_on_collapse=config.trainer.stop_on_collapse
            ),
            partial(_export_if_due, exporter, folder, stopwatch),
        ]
        rollouts = None
        if inputs.source:
            rollouts = Rollouts(inputs.source, compute.dtype, stopwatch, stop)
            observers.insert(0, partial(_acknowledge, rollouts))
        loop = Loop(
            step=saver.resumed_step,
            compute=compute,
            settings=config.trainer,
            saver=saver,
            save_every=config.checkpoint.every,
            validation=_validation(config, inputs, rollouts, stopwatch),
            validate_every=config.validation.every,
            recorder=recorder,
            observers=observers,
            stopwatch=stopwatch,
            trace_folder=folder.tensorboard,
            stop=stop,
        )

        try:
            if inputs.source and rollouts:
                reserved = _room_for_training(config, compute, base)
                new_engine = partial(_new_engine, config, base, inputs.source, reserved)
                stack.enter_context(rollouts.running(new_engine, saver.position))
            model = loop.run(_stages(config, origin, inputs, rollouts, teacher), model)
        except StoppedError:
            return Result(loop.step, False, recorder.lines)
        exporter.write(model, loop.step, folder.export())
        return Result(loop.step, True, recorder.lines)


def _completed(
    origin: Origin, config: Config, base: ModelSource, inputs: Inputs, resumed_step: int
) -> Origin:
    """Fix what is not fixed yet."""
    sft_length = origin.sft_steps
    if sft_length is None:
        sft_length = max(sft_steps(inputs.sft_rows, config.sft), resumed_step) if config.sft else 0
    return Origin(config.model.revision, base.commit, sft_length, origin.rl_steps or config.steps)


def _load_weights(base: ModelSource, compute: Compute, saver: Saver, seed: int) -> Decoder:
    model = load_model(base, compute.mesh, seed)
    if not saver.resumed_step:
        return model
    logger.info("Resuming from step %d.", saver.resumed_step)
    trained, frozen = compute.split(model)
    return model.with_weights(frozen | saver.restore(saver.resumed_step, "weights", trained))


def _within_saved_states(config: Config, base: ModelSource) -> Config:
    """With more episodes in play, each one's recurrent state would be gone by its next turn."""
    limit = config.engine.max_batch
    saves_states = base.config.recurrence and config.engine.kind == "jax" and config.plays_episodes
    if not saves_states or config.env.kind == "external" or config.rollout.concurrency <= limit:
        return config
    logger.info("Playing %d episodes at once (engine.max_batch), to keep their states.", limit)
    rollout = config.rollout.model_copy(update={"concurrency": limit})
    return config.model_copy(update={"rollout": rollout})


def _room_for_training(config: Config, compute: Compute, base: ModelSource) -> int:
    """What a built-in engine that sizes its own cache must leave free on an accelerator."""
    sizes_itself = config.engine.kind == "jax" and not config.engine.cache_tokens
    is_needed = sizes_itself and jax.default_backend() != "cpu"
    return training_bytes(config, compute, base) if is_needed else 0


def _new_engine(config: Config, base: ModelSource, source: GroupSource, reserved: int) -> Engine:
    return build_engine(
        config.engine,
        base,
        jax.local_devices(),
        context=config.rollout.context,
        log_dir=RunFolder(config.run_dir).server_logs,
        training=True,
        lock_step=source.is_synchronous and jax.default_backend() == "cpu",
        trainer_bytes=reserved,
    )


def _stages(
    config: Config,
    origin: Origin,
    inputs: Inputs,
    rollouts: Rollouts | None,
    teacher: Teacher | None,
) -> list[Stage]:
    stages: list[Stage] = []
    if config.sft:
        rows = inputs.sft_rows
        stages.append(SftStage(rows, config.sft, config.sft_tokens, config.seed, origin.sft_steps))
    if config.steps and rollouts:
        loss = config.effective_loss
        weight = config.distill.weight if config.distill else 0.0
        stage = RlStage(
            rollouts,
            Method.rl(loss, config.optimizer, config.rollout.temperature, teacher, weight),
            loss,
            steps=config.steps,
            planned_steps=origin.rl_steps or config.steps,
            max_new_tokens=config.rollout.max_new_tokens,
            distill=config.distill,
        )
        stages.append(stage)
    return stages


def _validation(
    config: Config, inputs: Inputs, rollouts: Rollouts | None, stopwatch: Stopwatch
) -> Validation | None:
    if inputs.validation_tasks and rollouts:
        return TaskValidation(inputs.validation_tasks, rollouts)
    if inputs.validation_rows and config.sft:
        batch_size = config.sft.batch_size
        return LossValidation(inputs.validation_rows, batch_size, config.sft_tokens, stopwatch)
    return None


def _acknowledge(rollouts: Rollouts, record: StepRecord) -> None:
    for update in record.updates:
        if update.groups:
            rollouts.acknowledge(update.groups, update.metrics)


def _export_if_due(
    exporter: Exporter, folder: RunFolder, stopwatch: Stopwatch, record: StepRecord
) -> None:
    if record.is_due(exporter.settings.every):
        with stopwatch("checkpoint"):
            exporter.write(record.model, record.step, folder.export(record.step))

"""The one training loop, for SFT and RL, synchronous or not.

After each batch: log, save, validate. A crash at any point resumes from the last checkpoint, forgets what was logged
after it, and validates if that is still owed.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeVar, cast

import jax
from jax.sharding import Mesh

from codescout_jax.config.root import Config
from codescout_jax.data.run_data import RunData
from codescout_jax.episodes.records import Group
from codescout_jax.episodes.summary import summarize
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.learner import Learner, Packed
from codescout_jax.learning.schedule import learning_rate
from codescout_jax.learning.speed import Stopwatch, speed_metrics, update_flops
from codescout_jax.rollout.source import Rollouts
from codescout_jax.runs.checkpoints import Checkpoints
from codescout_jax.runs.recorder import Recorder
from codescout_jax.runtime import hosts
from codescout_jax.runtime.background import StoppedError
from codescout_jax.training.progress import StageProgress, describe
from codescout_jax.training.sft import SftStage, validation_loss
from codescout_jax.training.stages import Position, RlStage, Stage

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Loop:
    config: Config
    data: RunData
    mesh: Mesh
    learner: Learner
    rollouts: Rollouts | None
    """Only on the first host, and only if episodes are played."""
    checkpoints: Checkpoints
    recorder: Recorder
    stop: Callable[[], bool]
    step: int = 0
    position: Position = None
    model_commit: str | None = None
    observers: list[Callable[["Loop", int, bool], None]] = field(default_factory=list)
    """Called on every host between a batch and its checkpoint, with the step before it and whether the stage ended."""
    watch: Stopwatch = field(default_factory=Stopwatch)
    _published: int | None = None
    _mid_batch: bool = False

    def run(self) -> None:
        """Raises StoppedError if it was asked to stop. That, and any error between batches, saves first."""
        stages: list[Stage] = [SftStage(self.config, self.data.sft_rows)] if self.config.sft else []
        if self.config.steps:
            stages.append(RlStage(self.config, sum(stage.steps for stage in stages), self._take))
        first = 0
        try:
            for stage in stages:
                if self.step <= first + stage.steps:
                    self._run_stage(stage, first)
                first += stage.steps
        except Exception as error:
            # Saving takes every host, and only the expected errors reach them all.
            everywhere = jax.process_count() == 1 or isinstance(
                error, StoppedError | CodeScoutError
            )
            if everywhere and not self._mid_batch:
                self._save()
            raise

    def _run_stage(self, stage: Stage, first: int) -> None:
        config, last = self.config, first + stage.steps
        self.learner.use(stage.optimizer, stage.objective, stage.temperature)
        if self.step < last:
            self._prepare(stage, resumed=self.step > first)
        before = self.step - (config.loss.updates_per_batch if stage.name == "rl" else 1)
        with StageProgress(stage.name, self.step, last) as progress:
            while True:
                if self.step in (first, last) or is_due(config.validation.every, before, self.step):
                    self._validate()
                if self.step == last:
                    return
                if hosts.on_any_host(self.stop()):
                    raise StoppedError
                before = self.step
                self._train_batch(stage, first, progress)
                for observe in self.observers:
                    observe(self, before, self.step == last)
                if self.step == last or is_due(config.checkpoint.every, before, self.step):
                    self._save()

    def _prepare(self, stage: Stage, *, resumed: bool) -> None:
        self.learner.reset_moments()
        if stage.name == "rl" and self.config.loss.kl:
            self.learner.fix_reference()
        if stage.name == "rl" and self.rollouts:
            self.rollouts.schedule(self.data.tasks, self.position)
        if resumed:
            self.learner.restore(
                self.checkpoints, self.step, self.learner.state().keys() - {"weights"}
            )

    def _train_batch(self, stage: Stage, first: int, progress: StageProgress) -> None:
        batch = stage.batch(self.step - first)
        with self.watch("update"):
            packs = [
                self.learner.pack(update, keep_old=index > 0)
                for index, update in enumerate(batch.updates)
            ]
        self._mid_batch = True
        for index, packed in enumerate(packs):
            metrics = self._update(
                packed, learning_rate(stage.optimizer, self.step - first, stage.steps)
            )
            self.step += 1
            self.recorder.record(
                stage.name, self.step, metrics, batch.groups[index] if batch.groups else ()
            )
            progress.show(self.step, metrics)
            if (gap := metrics.get("policy/logprob_gap", 0)) > self.config.trainer.max_logprob_gap:
                raise CodeScoutError(
                    f"At step {self.step}, trainer and sampler differ by {gap:.2f} in log-probability a token, more "
                    "than trainer.max_logprob_gap. The sampler has other weights or RoPE, or its samples are too stale."
                )
        self.position, self._mid_batch = batch.position, False

    def _update(self, packed: Packed, rate: float) -> dict[str, float]:
        profiled = self.step + 1 in self.config.trainer.profile_steps
        trace = (
            jax.profiler.trace(self.config.run_dir / "tensorboard") if profiled else nullcontext()
        )
        with trace, self.watch("update"):
            metrics = self.learner.train(packed, rate)
        times, frozen_base = self.watch.lap(), self.config.model.lora is not None
        flops = update_flops(
            self.learner.config, packed.forest, packed.tokens, frozen_base=frozen_base
        )
        return (
            metrics | times | speed_metrics(flops, packed.tokens, times["time/update"], self.mesh)
        )

    def _take(self, batch: int) -> tuple[list[Group], Position, dict[str, float]]:
        self._publish()
        with self.watch("wait"):
            return self._ask(lambda rollouts: rollouts.take(batch))

    def _publish(self) -> None:
        if self._published != self.step:
            with self.watch("sync"):
                model = hosts.local_model(self.learner.model, self.learner.dtype)
                self._ask(lambda rollouts: rollouts.publish(model, self.step))
            self._published = self.step

    def _validate(self) -> None:
        data = self.data
        groups: list[Group] = []
        if self.step in self.recorder.validated or not (
            data.validation_tasks or data.validation_rows
        ):
            return
        if data.validation_tasks:
            self._publish()
        with self.watch("validation"):
            if data.validation_tasks:
                groups, metrics = self._ask(
                    lambda rollouts: rollouts.validate(data.validation_tasks, self.step)
                )
                metrics |= summarize(groups)
            else:
                metrics = validation_loss(self.config, self.learner, data.validation_rows)
        self.recorder.record("eval", self.step, metrics, groups)
        logger.info("Validation at step %d: %s", self.step, describe(metrics))

    def _save(self) -> None:
        if self.step and self.step not in self.checkpoints.steps:
            with self.watch("checkpoint"):
                position = {
                    "data": self.data.fingerprint,
                    "tasks": self.position,
                    "model": self.model_commit,
                }
                self.checkpoints.save(self.step, self.learner.state(), position)

    def _ask(self, question: Callable[[Rollouts], T]) -> T:
        return hosts.from_leader(lambda: question(cast(Rollouts, self.rollouts)))


def is_due(every: int | None, before: int, after: int) -> bool:
    return every is not None and before // every < after // every

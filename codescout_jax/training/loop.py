"""The one training loop, for SFT and RL, synchronous or not.

A batch goes one way: the stage's updates, their rows, the learner. Then it is logged, observed,
saved and validated. After a crash the run resumes from its last checkpoint, sets aside what was
logged after it, and validates if that is still owed.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType

import jax

from codescout_jax.config.training import TrainerSettings
from codescout_jax.episodes.records import Group
from codescout_jax.errors import CodeScoutError, StoppedError
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.packing import Packed, pack_update
from codescout_jax.learning.schedule import learning_rate
from codescout_jax.learning.speed import speed_metrics, update_flops
from codescout_jax.learning.step import Compute
from codescout_jax.models.decoder import Decoder
from codescout_jax.runs.folder import VALIDATION
from codescout_jax.runs.recorder import Recorder
from codescout_jax.runs.saver import Saver
from codescout_jax.runtime import hosts
from codescout_jax.runtime.stopwatch import Stopwatch
from codescout_jax.training.progress import StageProgress, describe
from codescout_jax.training.stages import Stage
from codescout_jax.training.validation import Validation

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class UpdateRecord:
    """One update, as it was logged."""

    metrics: Mapping[str, float]
    groups: tuple[Group, ...]


@dataclass(frozen=True)
class StepRecord:
    """What an observer is told after a batch, which is one step unless a batch is used for more."""

    stage: str
    step: int
    ends_stage: bool
    updates: tuple[UpdateRecord, ...]
    model: Decoder
    """Valid until the observer returns."""

    @property
    def step_before(self) -> int:
        """The run's step when the batch began."""
        return self.step - len(self.updates)

    def is_due(self, every: int | None) -> bool:
        """Whether the batch reached a multiple of `every` steps."""
        return _is_due(every, self.step_before, self.step)


Observer = Callable[[StepRecord], None]
"""Called on every host, between a batch and its checkpoint."""


@dataclass
class Loop:
    """Runs stages, one after another, from `step` on."""

    step: int
    compute: Compute
    settings: TrainerSettings
    saver: Saver
    save_every: int
    validation: Validation | None
    validate_every: int | None
    recorder: Recorder
    observers: Sequence[Observer]
    stopwatch: Stopwatch
    trace_folder: Path
    stop: Callable[[], bool]
    _is_mid_batch: bool = False

    def run(self, stages: Sequence[Stage], model: Decoder) -> Decoder:
        """The trained model. A stop raises StoppedError; that, or any error, saves first."""
        lengths = ", then ".join(f"{stage.steps} of {stage.name}" for stage in stages)
        logger.info("Steps: %s.", lengths or "none")
        first = 0
        for stage in stages:
            if self.step <= first + stage.steps:
                model = self._run_stage(stage, first, model)
            first += stage.steps
        return model

    def _run_stage(self, stage: Stage, first: int, model: Decoder) -> Decoder:
        """`first` is the run's step at which the stage begins."""
        is_resumed = first < self.step < first + stage.steps
        restore = partial(self.saver.restore, self.step) if is_resumed else None
        learner = Learner(self.compute, model, stage.method, restore)
        try:
            self._train_stage(stage, first, learner)
        except Exception as error:
            # Saving takes every host, and only the expected errors reach them all.
            is_expected = isinstance(error, StoppedError | CodeScoutError)
            if (is_expected or jax.process_count() == 1) and not self._is_mid_batch:
                self._save(learner)
            raise
        return learner.model

    def _train_stage(self, stage: Stage, first: int, learner: Learner) -> None:
        last = first + stage.steps
        with StageProgress(stage.name, self.step, last) as progress:
            while True:
                self.saver.check()
                is_due = _is_due(self.validate_every, self.step - stage.steps_per_batch, self.step)
                if is_due or self.step in (first, last):
                    self._validate(learner)
                if self.step == last:
                    return
                if hosts.on_any_host(self.stop()):
                    raise StoppedError
                updates = self._train_batch(stage, self.step - first, learner, progress)
                record = StepRecord(
                    stage.name, self.step, self.step == last, updates, learner.model
                )
                for observe in self.observers:
                    observe(record)
                if record.ends_stage or record.is_due(self.save_every):
                    self._save(learner)

    def _train_batch(
        self, stage: Stage, done: int, learner: Learner, progress: StageProgress
    ) -> tuple[UpdateRecord, ...]:
        batch = stage.batch(done, learner.model, self.step)
        with self.stopwatch("update"):
            packs = [pack_update(update, self.compute.layout) for update in batch.updates]
        optimizer = stage.method.optimizer
        rates = [
            learning_rate(optimizer, done + index, stage.steps, stage.planned_steps)
            for index in range(len(packs))
        ]

        self._is_mid_batch = True  # Until its end, the weights match no position in the data.
        results = learner.train(packs, rates)
        records = []
        for packed in packs:
            metrics = self._timed(results, packed, learner)
            self.step += 1
            self.recorder.record(stage.name, self.step, metrics, packed.update.groups)
            progress.show(self.step, metrics)
            self._check_sampler(metrics)
            records.append(UpdateRecord(MappingProxyType(metrics), tuple(packed.update.groups)))
        self.saver.position = batch.position
        self._is_mid_batch = False
        return tuple(records)

    def _timed(
        self, results: Iterator[dict[str, float]], packed: Packed, learner: Learner
    ) -> dict[str, float]:
        """Make the next update, and add the times and speeds to its metrics."""
        is_profiled = self.step + 1 in self.settings.profile_steps
        trace = jax.profiler.trace(self.trace_folder) if is_profiled else nullcontext()
        with trace, self.stopwatch("update"):
            metrics = next(results)
        times = self.stopwatch.lap()
        model = learner.model
        flops = update_flops(
            model.config, packed.forest, packed.tokens, frozen_base=bool(model.lora)
        )
        speeds = speed_metrics(flops, packed.tokens, times["time/update"], self.compute.mesh)
        return metrics | times | speeds

    def _check_sampler(self, metrics: dict[str, float]) -> None:
        gap = metrics.get("policy/logprob_gap", 0)
        if gap > self.settings.max_logprob_gap:
            raise CodeScoutError(
                f"At step {self.step}, trainer and sampler differ by {gap:.2f} in log-probability "
                "a token, more than trainer.max_logprob_gap. The sampler has other weights or "
                "RoPE, or its samples are too stale."
            )

    def _validate(self, learner: Learner) -> None:
        if self.validation is None or self.step in self.recorder.validated:
            return
        metrics, groups = self.validation(learner, self.step)
        self.recorder.record(VALIDATION, self.step, metrics, groups)
        logger.info("Validation at step %d: %s", self.step, describe(metrics))

    def _save(self, learner: Learner) -> None:
        with self.stopwatch("checkpoint"):
            self.saver.save(self.step, learner.state())


def _is_due(every: int | None, before: int, after: int) -> bool:
    return every is not None and before // every < after // every

"""Diagnose a run as it goes, keep its last good checkpoint, and stop it on a collapse if asked."""

import logging
from dataclasses import replace

from codescout_jax.analysis.diagnoses import diagnose
from codescout_jax.analysis.falls import sampling_lag
from codescout_jax.analysis.findings import Finding
from codescout_jax.analysis.runs import Run, metrics_frame
from codescout_jax.analysis.trends import checkpoints_to_keep
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.checkpoints import Checkpoints
from codescout_jax.runs.recorder import Recorder
from codescout_jax.runtime import hosts
from codescout_jax.training.loop import StepRecord

logger = logging.getLogger(__name__)

_INTERVAL_WITHOUT_EPISODES = 50
"""SFT steps can be quick and many, and nothing in them is urgent."""


class LiveDiagnoses:
    """An observer. It decides from the logged metrics alone, so a resumed run decides the same.

    `run` gives the name and the config. Its metrics are read from `recorder` at each look.
    """

    def __init__(
        self, run: Run, recorder: Recorder, checkpoints: Checkpoints, *, stop_on_collapse: bool
    ) -> None:
        self._run = run
        self._recorder = recorder
        self._checkpoints = checkpoints
        self._stop_on_collapse = stop_on_collapse
        self._said: set[str] = set()

    def __call__(self, record: StepRecord) -> None:
        has_episodes = any(update.groups for update in record.updates)
        is_edge = record.step_before == 0 or record.ends_stage
        if not (has_episodes or is_edge or record.is_due(_INTERVAL_WITHOUT_EPISODES)):
            return
        saved = tuple(self._checkpoints.steps)
        collapse, needed = hosts.from_leader(lambda: self._look(record.step, saved))
        self._checkpoints.protect(needed)
        if collapse and self._stop_on_collapse and not record.ends_stage:
            raise CodeScoutError(
                f"Stopped at step {record.step}, on a collapse. {collapse.message} "
                "To go on regardless, add trainer.stop_on_collapse=false."
            )

    def _look(self, step: int, saved: tuple[int, ...]) -> tuple[Finding | None, set[int]]:
        """A collapse, if there is one, and the checkpoints to keep."""
        run = replace(self._run, metrics=metrics_frame(self._recorder.lines), checkpoints=saved)
        findings = {finding.code: finding for finding in diagnose(run)}
        for code, finding in findings.items():
            if code not in self._said:
                logger.warning("Diagnosis at step %d, %s: %s", step, code, finding.message)
        self._said |= findings.keys()
        return findings.get("collapse"), checkpoints_to_keep(run.curve(), saved, sampling_lag(run))

"""Diagnose a run as it goes, keep its last good checkpoint, and stop it on a collapse if it is set to."""

import logging

from codescout_jax.analysis.diagnoses import Finding, diagnose, sampling_lag
from codescout_jax.analysis.runs import Run, metrics_frame
from codescout_jax.analysis.trends import checkpoints_to_keep
from codescout_jax.errors import CodeScoutError
from codescout_jax.runtime import hosts
from codescout_jax.training.loop import Loop, is_due

logger = logging.getLogger(__name__)

_SFT_INTERVAL = 50
"""SFT steps can be quick and many, and nothing in them is urgent."""


class LiveDiagnoses:
    """An observer of the loop. What it decides comes from the logged metrics, so a resumed run decides the same."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, loop: Loop, before: int, stage_ended: bool) -> None:
        saved = tuple(loop.checkpoints.steps)
        collapse, needed = hosts.from_leader(lambda: self._look(loop, saved, before, stage_ended))
        loop.checkpoints.protect(needed)
        if collapse and loop.config.trainer.stop_on_collapse and not stage_ended:
            raise CodeScoutError(
                f"Stopped at step {loop.step}, on a collapse. {collapse.message} "
                "To go on regardless, add trainer.stop_on_collapse=false."
            )

    def _look(
        self, loop: Loop, saved: tuple[int, ...], before: int, stage_ended: bool
    ) -> tuple[Finding | None, set[int]]:
        lines, folder = loop.recorder.lines, loop.config.run_dir
        if (
            lines[-1]["stage"] == "sft"
            and before
            and not (stage_ended or is_due(_SFT_INTERVAL, before, loop.step))
        ):
            return None, set()
        run = Run(folder.name, folder, metrics_frame(lines), loop.config, saved)
        findings = {finding.code: finding for finding in diagnose(run)}
        for code, finding in findings.items():
            if code not in self._said:
                logger.warning("Diagnosis at step %d, %s: %s", loop.step, code, finding.message)
        self._said |= findings.keys()
        return findings.get("collapse"), checkpoints_to_keep(run.curve(), saved, sampling_lag(run))

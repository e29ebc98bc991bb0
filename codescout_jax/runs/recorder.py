"""What a run leaves in its folder as it goes. Only the first host writes."""

from collections.abc import Sequence
from pathlib import Path

from codescout_jax.episodes.records import Group
from codescout_jax.episodes.store import write_groups
from codescout_jax.runs.folder import episode_file, forget_episodes_after
from codescout_jax.runs.metrics import MetricsLog
from codescout_jax.runtime import hosts


class Recorder:
    def __init__(self, run_dir: Path, resumed_step: int) -> None:
        self._run_dir = run_dir
        self._log = MetricsLog(run_dir, resumed_step) if hosts.is_leader() else None
        if self._log:
            forget_episodes_after(run_dir, resumed_step)
        self.lines = self._log.lines if self._log else []
        self.validated = hosts.from_leader(
            lambda: {line["step"] for line in self.lines if line["stage"] == "eval"}
        )

    def record(
        self, stage: str, step: int, metrics: dict[str, float], groups: Sequence[Group] = ()
    ) -> None:
        if stage == "eval":
            self.validated.add(step)
        if not self._log:
            return
        if groups:
            write_groups(episode_file(self._run_dir, stage, step), groups)
        sample = next(
            (episode for group in groups for episode in group.episodes if episode.messages), None
        )
        self._log.write(stage, step, metrics, sample)

    def close(self) -> None:
        if self._log:
            self._log.close()

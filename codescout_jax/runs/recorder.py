"""What a run leaves in its folder as it goes. Only the first host writes."""

from collections.abc import Sequence

from codescout_jax.episodes.records import Group
from codescout_jax.episodes.store import write_groups
from codescout_jax.runs.folder import VALIDATION, RunFolder
from codescout_jax.runs.metrics import MetricsLog
from codescout_jax.runtime import hosts


class Recorder:
    """Writes each step's metrics and episodes. What was written after `resumed_step` is removed."""

    def __init__(self, folder: RunFolder, resumed_step: int) -> None:
        self._folder = folder
        self._log = None
        if hosts.is_leader():
            self._log = MetricsLog(folder, resumed_step)
            for (_, step), path in folder.episode_files().items():
                if step > resumed_step:
                    path.unlink()
        self.lines = self._log.lines if self._log else []
        """Those of metrics.jsonl. Empty on the other hosts."""
        self.validated = hosts.from_leader(
            lambda: {line["step"] for line in self.lines if line["stage"] == VALIDATION}
        )
        """The steps that have been validated, on every host."""

    def record(
        self, stage: str, step: int, metrics: dict[str, float], groups: Sequence[Group] = ()
    ) -> None:
        """The episodes are on disk before the line that tells of them."""
        if stage == VALIDATION:
            self.validated.add(step)
        if not self._log:
            return
        if groups:
            write_groups(self._folder.episode_file(stage, step), groups)
        episodes = (episode for group in groups for episode in group.episodes)
        sample = next((episode for episode in episodes if episode.messages), None)
        self._log.write(stage, step, metrics, sample)

    def close(self) -> None:
        """Flush TensorBoard's files."""
        if self._log:
            self._log.close()

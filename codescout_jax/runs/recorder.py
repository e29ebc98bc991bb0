"""What a run leaves in its folder as it goes. Only the first host writes."""

import logging
import shutil
from collections.abc import Sequence

from codescout_jax.config.root import Config
from codescout_jax.episodes.records import Group
from codescout_jax.episodes.store import write_groups
from codescout_jax.runs.folder import VALIDATION, RunFolder
from codescout_jax.runs.metric_lines import read_metric_lines
from codescout_jax.runs.metrics import MetricsLog, as_markdown
from codescout_jax.runs.trackers import Tracker
from codescout_jax.runtime import hosts

logger = logging.getLogger(__name__)


class Recorder:
    """Writes each step's metrics and episodes. What came after `resumed_step` is set aside."""

    def __init__(self, folder: RunFolder, resumed_step: int, config: Config | None = None) -> None:
        self._folder = folder
        self._trackers: list[Tracker] = []
        self._log = None
        if hosts.is_leader():
            _set_aside(folder, resumed_step)
            self._log = MetricsLog(folder, resumed_step)
            if config:
                settings = config.model_dump(mode="json")
                names = dict.fromkeys(config.trackers)
                self._trackers = [Tracker(name, folder, settings) for name in names]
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
        for tracker in self._trackers:
            tracker.write(stage, step, metrics, as_markdown(sample) if sample else None)

    def close(self) -> None:
        """Flush TensorBoard's files, and the trackers."""
        if self._log:
            self._log.close()
        for tracker in self._trackers:
            tracker.close()


def _set_aside(folder: RunFolder, resumed_step: int) -> None:
    """Keep the later steps' episodes, and the metrics as they are, if a resume will drop any."""
    episodes = [path for (_, step), path in folder.episode_files().items() if step > resumed_step]
    written = folder.metrics.read_bytes() if folder.metrics.exists() else b""
    lines = read_metric_lines(folder.metrics, quiet=True)
    kept = sum(line["step"] <= resumed_step for line in lines)
    if not episodes and kept == sum(bool(text.strip()) for text in written.splitlines()):
        return
    abandoned = folder.next_abandoned()
    abandoned.episodes.mkdir(parents=True)
    abandoned.metrics.write_bytes(written)
    for path in episodes:
        shutil.move(path, abandoned.episodes)
    logger.warning(
        "The run goes on from step %d. Its metrics as they were, and any later episodes, "
        "are kept in %s.",
        resumed_step,
        abandoned.path,
    )

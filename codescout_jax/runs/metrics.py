"""metrics.jsonl and TensorBoard, written together under the same names."""

import json
import math
import os
import textwrap
import time

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from codescout_jax.episodes.records import Episode
from codescout_jax.files import replacing
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runs.metric_lines import read_metric_lines

_SAMPLE_CHARACTERS = 20_000


class MetricsLog:
    """A run's metrics. Each stage is a TensorBoard run, so one plot shows them side by side."""

    def __init__(self, folder: RunFolder, resumed_step: int) -> None:
        """Forgets what was logged after `resumed_step`: those steps are taken again."""
        self._path = folder.metrics
        self._boards = folder.tensorboard
        self._resumed_step = resumed_step
        self._writers: dict[str, EventFileWriter] = {}
        written = read_metric_lines(self._path)
        self.lines = [line for line in written if line["step"] <= resumed_step]
        with replacing(self._path) as draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in self.lines))

    def write(
        self, stage: str, step: int, metrics: dict[str, float], sample: Episode | None = None
    ) -> None:
        """`sample` is shown as text in TensorBoard."""
        values = [
            summary_pb2.Summary.Value(tag=name, simple_value=value)
            for name, value in metrics.items()
        ]
        if sample:
            values += text_pb("episode", as_markdown(sample)).value
        writer = self._writer(stage)
        writer.add_event(
            event_pb2.Event(
                wall_time=time.time(), step=step, summary=summary_pb2.Summary(value=values)
            )
        )
        writer.flush()

        finite = {
            name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())
        }
        self.lines.append({"stage": stage, "step": step, **finite})
        with self._path.open("a") as file:
            file.write(json.dumps(self.lines[-1]) + "\n")
            file.flush()
            os.fsync(file.fileno())  # before any checkpoint of this step can exist

    def close(self) -> None:
        """Flush TensorBoard's files."""
        for writer in self._writers.values():
            writer.close()

    def _writer(self, stage: str) -> EventFileWriter:
        if stage not in self._writers:
            self._writers[stage] = EventFileWriter(str(self._boards / stage))
            # Readers drop what earlier files hold from this step on.
            restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._writers[stage].add_event(
                event_pb2.Event(
                    wall_time=time.time(), step=self._resumed_step + 1, session_log=restart
                )
            )
        return self._writers[stage]


def as_markdown(episode: Episode) -> str:
    """One indented code block, so that nothing in an episode is read as Markdown or HTML."""
    parts = [f"{episode.task_id}: reward {episode.reward}, {episode.ending}"]
    sampled = iter(episode.calls)
    for message in episode.messages:
        call = next(sampled, None) if message["role"] == "assistant" else None
        parts.append(f"[{message['role']}]\n{call.text if call else message.get('content')}")
    text = textwrap.indent("\n\n".join(parts)[:_SAMPLE_CHARACTERS], "    ")
    return text.encode(errors="replace").decode()

"""The lines of metrics.jsonl, rebuilt from TensorBoard's event files."""

import logging
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from codescout_jax.runs.folder import STAGES, RunFolder

logger = logging.getLogger(__name__)

# A record is a header (its data's length, and a checksum of that), the data, and a checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


def event_files(path: Path) -> list[Path]:
    """Those of a run folder, its tensorboard/ folder or one stage's folder; or the file itself."""
    if path.is_file():
        return [path] if "tfevents" in path.name else []
    boards = RunFolder(path).tensorboard
    folder = boards if boards.is_dir() else path
    files = []
    for subfolder in (".", *STAGES):
        files += sorted((folder / subfolder).glob("*tfevents*"))
    return files


def read_events(files: list[Path]) -> list[dict[str, Any]]:
    """A file's folder names its stage. Files that were moved out of theirs count as RL."""
    lines: dict[tuple[str, int], dict[str, Any]] = {}
    for stage, events in _oldest_first(files):
        for event in events:
            if event.session_log.status == event.session_log.START:
                _forget_from(lines, stage, event.step)  # A resumed run takes these steps again.
            scalars = _scalars(event)
            if scalars:
                line = lines.setdefault((stage, event.step), {"stage": stage, "step": event.step})
                line.update(scalars)
    return sorted(lines.values(), key=lambda line: (line["step"], STAGES.index(line["stage"])))


def _oldest_first(files: list[Path]) -> list[tuple[str, list[Any]]]:
    """The stage and the events of each file that has any."""
    found = []
    for file in files:
        stage = file.parent.name if file.parent.name in STAGES else "rl"
        events = list(_events(file))
        if events:
            found.append((stage, events))
    return sorted(found, key=lambda pair: pair[1][0].wall_time)


def _forget_from(lines: dict[tuple[str, int], Any], stage: str, first_step: int) -> None:
    for line_stage, step in list(lines):
        if line_stage == stage and step >= first_step:
            del lines[stage, step]


def _scalars(event: Any) -> dict[str, float]:
    values = event.summary.value
    return {value.tag: value.simple_value for value in values if value.HasField("simple_value")}


def _events(file: Path) -> Iterator[Any]:
    # TensorBoard's own loader is slow: it imports TensorFlow where that is installed, and elsewhere
    # checksums each byte in Python.
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    data = file.read_bytes()
    start = _HEADER.size
    while start <= len(data):
        length, _ = _HEADER.unpack_from(data, start - _HEADER.size)
        end = start + length
        if end + _CHECKSUM_BYTES > len(data):
            return  # This record is still being written.
        try:
            yield Event.FromString(data[start:end])
        except DecodeError:
            logger.warning("Skipped the rest of %s, which is damaged at byte %d.", file, start)
            return
        start = end + _CHECKSUM_BYTES + _HEADER.size

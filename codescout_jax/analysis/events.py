"""The lines of metrics.jsonl, rebuilt from TensorBoard's event files."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import RunFolder

STAGES = ("sft", "rl", "eval")
"""In the order in which the lines of one step are written."""
_HEADER, _CHECKSUM = struct.Struct("<QI"), 4


def event_files(path: Path) -> list[Path]:
    """Those of a run folder, its tensorboard/ folder or one stage's folder; or the file itself."""
    if path.is_file():
        return [path] if "tfevents" in path.name else []
    boards = RunFolder(path).tensorboard
    folder = boards if boards.is_dir() else path
    return [
        file for stage in (".", *STAGES) for file in sorted((folder / stage).glob("*tfevents*"))
    ]


def read_events(files: list[Path]) -> list[dict[str, Any]]:
    """A file's folder names its stage. Files that were moved out of theirs count as RL."""
    lines: dict[tuple[str, int], dict[str, Any]] = {}
    sessions = [(file.parent.name, events) for file in files if (events := list(_events(file)))]
    for folder, events in sorted(sessions, key=lambda session: session[1][0].wall_time):
        stage = folder if folder in STAGES else "rl"
        for event in events:
            if (
                event.session_log.status == event.session_log.START
            ):  # a resumed run takes these steps again
                lines = {
                    key: line
                    for key, line in lines.items()
                    if key[0] != stage or key[1] < event.step
                }
            scalars = {
                value.tag: value.simple_value
                for value in event.summary.value
                if value.HasField("simple_value")
            }
            if scalars:
                lines.setdefault((stage, event.step), {"stage": stage, "step": event.step}).update(
                    scalars
                )
    return sorted(lines.values(), key=lambda line: (line["step"], STAGES.index(line["stage"])))


def _events(file: Path) -> Iterator[Any]:
    # TensorBoard's own loader imports TensorFlow where it is installed, and elsewhere checksums each byte in Python.
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    data, start = file.read_bytes(), _HEADER.size
    while start <= len(data):
        end = start + _HEADER.unpack_from(data, start - _HEADER.size)[0]
        if end + _CHECKSUM > len(data):
            return  # a record that is still being written
        try:
            yield Event.FromString(data[start:end])
        except DecodeError as error:
            raise CodeScoutError(
                f"{file} is damaged at byte {start}. Move it away to read the others."
            ) from error
        start = end + _CHECKSUM + _HEADER.size

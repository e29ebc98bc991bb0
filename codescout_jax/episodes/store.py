"""Episodes on disk: one parquet file a step, one row an episode.

A call keeps only the part of its prompt that no earlier call of its episode holds, so a file grows
with the distinct tokens. Columns can be read alone, which keeps summaries of long runs quick.
"""

import json
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from codescout_jax.episodes.forest import common_prefix
from codescout_jax.episodes.records import Call, Ending, Episode, Group, Ids
from codescout_jax.errors import CodeScoutError
from codescout_jax.files import replacing

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_VERSION_KEY = b"codescout.episodes.version"
_JSON_COLUMNS = ("reward_parts", "stats", "info", "messages", "tools")
_IDS = pa.list_(pa.int32())
_CALL = pa.struct(
    {
        # The earlier call whose prompt and sampled ids begin this prompt, or -1.
        "parent": pa.int32(),
        "shared": pa.int32(),  # How many of the parent's ids it begins with.
        "prompt_rest": _IDS,
        "sampled": _IDS,
        "logprobs": pa.list_(pa.float32()),
        "versions": _IDS,
        "text": pa.string(),
    }
)
_SCHEMA = pa.schema(
    {
        "group": pa.int32(),
        "group_key": pa.string(),
        "task_id": pa.string(),
        "ending": pa.string(),
        "reward": pa.float64(),
        "untrained": pa.string(),
        "turns": pa.int32(),
        "sampled_tokens": pa.int32(),
        **dict.fromkeys(_JSON_COLUMNS, pa.string()),
        "calls": pa.list_(_CALL),
    },
    metadata={_VERSION_KEY: str(FORMAT_VERSION)},
)


class DamagedEpisodesError(CodeScoutError):
    """A file is cut short, overwritten, or not an episode file at all."""


@contextmanager
def skipping_damage() -> Iterator[None]:
    """For a reader of many files: leave the block at one that is damaged, and say so."""
    try:
        yield
    except DamagedEpisodesError as error:
        logger.warning("Skipped: %s", error)


def write_groups(path: Path, groups: Iterable[Group]) -> None:
    """Replace the file in one step, so that no reader sees half of it."""
    rows = [
        {
            "group": index,
            "group_key": group.key,
            "task_id": episode.task_id,
            "ending": episode.ending.value,
            "reward": episode.reward,
            "untrained": episode.untrained,
            "turns": len(episode.calls),
            "sampled_tokens": episode.sampled_tokens,
            **{column: json.dumps(getattr(episode, column)) for column in _JSON_COLUMNS},
            "calls": list(encode_calls(episode.calls)),
        }
        for index, group in enumerate(groups)
        for episode in group.episodes
    ]
    with replacing(path) as draft:
        pq.write_table(
            pa.Table.from_pylist(rows, _SCHEMA), draft, compression="zstd", write_page_checksum=True
        )


def is_episode_file(path: Path) -> bool:
    """Whether `path` is a parquet file that carries this format's version."""
    try:
        return path.is_file() and _VERSION_KEY in (pq.read_schema(path).metadata or {})
    except (pa.ArrowInvalid, OSError):
        return False


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    """The stored rows, or some of their columns. Another kind of file is refused."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            version = (file.schema_arrow.metadata or {}).get(_VERSION_KEY)
            if version is None:
                raise DamagedEpisodesError(
                    f"{path} does not hold episodes. They are in a run's episodes/ folder."
                )
            if int(version) > FORMAT_VERSION:
                raise CodeScoutError(
                    f"{path} has episode format {int(version)}. Upgrade codescout-jax to read it."
                )
            return file.read(columns)
    except (pa.ArrowException, OSError, ValueError) as error:  # Arrow raises each of them.
        raise DamagedEpisodesError(
            f"{path} is not a readable episode file ({str(error).strip()}). "
            "Restore it, or remove it."
        ) from error


def read_groups(path: Path, only: Collection[int] | None = None) -> list[Group]:
    """The file's groups, with their calls. `only` picks groups by their number in the file."""
    groups: dict[int, Group] = {}
    table = read_table(path)
    if only is not None:
        table = table.filter(np.isin(table["group"], list(only)))
    for row in table.to_pylist():
        groups.setdefault(row["group"], Group(row["group_key"], [])).episodes.append(_episode(row))
    return list(groups.values())


def episodes_in(table: pa.Table, rows: list[int]) -> list[Episode]:
    """Those in these rows of a file's whole table."""
    return [_episode(row) for row in table.take(pa.array(rows, pa.int64())).to_pylist()]


def _episode(row: dict[str, Any]) -> Episode:
    return Episode(
        task_id=row["task_id"],
        calls=decode_calls(row["calls"]),
        ending=Ending(row["ending"]),
        reward=row["reward"],
        untrained=row["untrained"],
        **{column: json.loads(row[column]) for column in _JSON_COLUMNS},
    )


def encode_calls(calls: list[Call]) -> Iterator[dict[str, Any]]:
    """Calls as they are stored: a prompt points to the earlier call that holds most of it."""
    earlier: list[Ids] = []
    for call in calls:
        overlaps = (
            (common_prefix(call.prompt, tokens), index) for index, tokens in enumerate(earlier)
        )
        shared, parent = max(overlaps, default=(0, -1))
        yield {
            "parent": parent,
            "shared": shared,
            "prompt_rest": call.prompt[shared:],
            "sampled": call.sampled,
            "logprobs": call.logprobs,
            "versions": call.versions,
            "text": call.text,
        }
        earlier.append(np.concatenate([call.prompt, call.sampled]))


def decode_calls(rows: list[dict[str, Any]]) -> list[Call]:
    """The inverse of `encode_calls`."""
    calls: list[Call] = []
    for row in rows:
        prompt = np.array(row["prompt_rest"], np.int32)
        if row["shared"]:
            parent = calls[row["parent"]]
            parent_ids = np.concatenate([parent.prompt, parent.sampled])
            prompt = np.concatenate([parent_ids[: row["shared"]], prompt])
        sampled = np.array(row["sampled"], np.int32)
        logprobs = np.array(row["logprobs"], np.float32)
        versions = np.array(row["versions"], np.int32)
        calls.append(Call(prompt, sampled, logprobs, versions, row["text"]))
    return calls

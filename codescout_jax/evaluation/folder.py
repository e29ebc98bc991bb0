"""An evaluation on disk.

Each episode is a file of its own, written whole, so a kill loses only the episodes in play.

settings.json   what was asked; the folder refuses other settings
episodes/       TASK-ROLLOUT.parquet, by the task's place in its set
result.json, predictions.jsonl   made from the episodes
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.episodes.store import read_table
from codescout_jax.errors import CodeScoutError
from codescout_jax.files import replacing, sole_writer

FORMAT_VERSION = 1
SETTINGS = "settings.json"
RESULT = "result.json"
PREDICTIONS = "predictions.jsonl"
SERVER_LOGS = "servers"
"""Beside the evaluations' folders, as the checkpoints of a run share their servers."""
TASK_COLUMNS = "tasks' other columns"
"""A setting that older evaluations lack. Theirs can't be checked."""
_EPISODES = "episodes"

# Stored evaluations may lack these keys, and were then played with these values.
_UNSTATED = {"env.test_network": False, "env.search": False, "env.search_hits": 5}


@contextmanager
def claim(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for an evaluation with these settings, unless another one has it."""
    busy = f"Another process is evaluating in {folder}. Stop it, or set another eval.dir."
    with sole_writer(folder, busy):
        if (folder / SETTINGS).exists():
            _check_same(folder, settings)
        else:
            _check_unused(folder)
        write_json(folder / SETTINGS, {"settings": settings})
        # These are removed, so that neither is ever older than the episodes.
        for name in (RESULT, PREDICTIONS):
            (folder / name).unlink(missing_ok=True)
        yield


def episode_file(folder: Path, place: int, rollout: int) -> Path:
    """`place` is the task's position in its set."""
    return folder / _EPISODES / f"{place:06}-{rollout:03}.parquet"


def read_outcome(path: Path) -> Episode:
    """An episode without its conversation and tokens, which scores don't need."""
    json_columns = ("reward_parts", "stats", "info")
    (row,) = read_table(path, ["task_id", "ending", "reward", *json_columns]).to_pylist()
    nested = {column: json.loads(row[column]) for column in json_columns}
    return Episode(row["task_id"], ending=Ending(row["ending"]), reward=row["reward"], **nested)


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Replace the file in one step, with the format's version added."""
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format": FORMAT_VERSION, **values}, indent=1) + "\n")


def read_json(path: Path, key: str) -> dict[str, Any]:
    """What `write_json` wrote. A file that lacks `key` is of another kind, and is refused."""
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise CodeScoutError(
            f"{path} is not valid JSON ({error}). Give what `codescout eval` wrote."
        ) from error
    found = values.get("format") if isinstance(values, dict) else None
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise CodeScoutError(f"{path} has format {found}. Upgrade codescout-jax to read it.")
    if not isinstance(found, int) or key not in values:
        raise CodeScoutError(
            f"{path} has no `format` and `{key}`. Give what `codescout eval` wrote."
        )
    return values


def changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, list[Any]]:
    """Each setting that differs, with its two values."""
    before = _UNSTATED | before
    now = _UNSTATED | now
    unknown = {TASK_COLUMNS} - (before.keys() & now.keys())
    keys = sorted((before.keys() | now.keys()) - unknown)
    return {key: [before.get(key), now.get(key)] for key in keys if before.get(key) != now.get(key)}


def _check_unused(folder: Path) -> None:
    for name in (_EPISODES, RESULT, PREDICTIONS):
        if (folder / name).exists():
            raise CodeScoutError(
                f"{folder} has {name}, which no evaluation wrote. Set another eval.dir."
            )


def _check_same(folder: Path, settings: dict[str, Any]) -> None:
    changed = changes(read_json(folder / SETTINGS, "settings")["settings"], settings)
    if not changed:
        return
    paths = list((folder / _EPISODES).glob("*.parquet"))
    if any(read_outcome(path).ending != Ending.FAILED for path in paths):
        listed = "".join(f"\n  {key}: {old!r} -> {new!r}" for key, (old, new) in changed.items())
        raise CodeScoutError(
            f"{folder} holds an evaluation with other settings:{listed}\n"
            "Put them back to resume it, or set another eval.dir to start a new one."
        )
    # Every episode failed, perhaps because of the setting that has now changed, so start again.
    for path in paths:
        path.unlink()

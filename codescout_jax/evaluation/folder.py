"""An evaluation on disk. Each episode is a file of its own, written whole, so a kill loses only those in play.

settings.json   what was asked; the same folder takes no other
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
SETTINGS, RESULT, PREDICTIONS = "settings.json", "result.json", "predictions.jsonl"
# Stored evaluations may lack these keys, and were then played with these values.
_UNSTATED = {"env.search": False, "env.search_hits": 5}


@contextmanager
def claim(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    with sole_writer(
        folder, f"Another process is evaluating in {folder}. Stop it, or set another eval.dir."
    ):
        if (folder / SETTINGS).exists():
            _check_same(folder, settings)
        elif taken := [
            name for name in ("episodes", RESULT, PREDICTIONS) if (folder / name).exists()
        ]:
            raise CodeScoutError(
                f"{folder} has {taken[0]}, which no evaluation wrote. Set another eval.dir."
            )
        write_json(folder / SETTINGS, {"settings": settings})
        for name in (RESULT, PREDICTIONS):  # so that neither is ever older than the episodes
            (folder / name).unlink(missing_ok=True)
        yield


def episode_file(folder: Path, place: int, rollout: int) -> Path:
    return folder / "episodes" / f"{place:06}-{rollout:03}.parquet"


def read_outcome(path: Path) -> Episode:
    """An episode without its conversation and tokens, which scores don't need."""
    (row,) = read_table(
        path, ["task_id", "ending", "reward", "reward_parts", "stats", "info"]
    ).to_pylist()
    nested = {column: json.loads(row[column]) for column in ("reward_parts", "stats", "info")}
    return Episode(row["task_id"], ending=Ending(row["ending"]), reward=row["reward"], **nested)


def write_json(path: Path, values: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format": FORMAT_VERSION, **values}, indent=1) + "\n")


def read_json(path: Path, key: str) -> dict[str, Any]:
    """`key` is one that a file of the expected kind has."""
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
    before = _UNSTATED | before
    now = _UNSTATED | now
    keys = sorted(before.keys() | now.keys())
    return {key: [before.get(key), now.get(key)] for key in keys if before.get(key) != now.get(key)}


def _check_same(folder: Path, settings: dict[str, Any]) -> None:
    changed = changes(read_json(folder / SETTINGS, "settings")["settings"], settings)
    if not changed:
        return
    paths = list(folder.glob("episodes/*.parquet"))
    if any(read_outcome(path).ending != Ending.FAILED for path in paths):
        listed = "".join(
            f"\n  {key}: {before!r} -> {now!r}" for key, (before, now) in changed.items()
        )
        raise CodeScoutError(
            f"{folder} holds an evaluation with other settings:{listed}\n"
            "Put them back to resume it, or set another eval.dir to start a new one."
        )
    for path in (
        paths
    ):  # It never got as far as a score, perhaps because of the setting that has now been mended.
        path.unlink()

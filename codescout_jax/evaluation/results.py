"""From episodes to scores with intervals; and two results, compared task by task."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from codescout_jax.episodes.records import Ending, Episode, Group
from codescout_jax.episodes.summary import summarize
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation.folder import RESULT, changes, read_json
from codescout_jax.evaluation.intervals import bootstrap

_NOT_OF_A_TASK = ("reward/std", "episodes/count", "episodes/failed", "turns/mean")


def score_episodes(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Each task's scores, and their means with intervals.

    A task's score is the mean of its graded episodes. A task with none is in no mean, and is listed
    as unscored.
    """
    by_task: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        by_task[episode.task_id].append(episode)
    scores = {
        task: _task_scores(task, own)
        for task, own in by_task.items()
        if any(episode.ending != Ending.FAILED for episode in own)
    }
    failures = [
        {"instance_id": episode.task_id, "error": episode.info["error"]}
        for episode in episodes
        if episode.ending == Ending.FAILED
    ]
    metrics = {
        name: bootstrap(values) | {"tasks": len(values)}
        for name, values in _by_metric(scores).items()
    }
    return {
        "tasks": len(scores),
        "episodes": len(episodes),
        "failures": failures,
        "unscored": [task for task in by_task if task not in scores],
        "metrics": metrics,
        "scores": scores,
    }


def predictions(episodes: Sequence[Episode], model: str) -> Iterator[dict[str, Any]]:
    """Each task's first graded answer: locations for `codescout score`, a patch for SWE-bench."""
    graded = {episode.task_id for episode in episodes if episode.ending != Ending.FAILED}
    seen = set()
    for episode in episodes:
        # A patch that we could not grade is still a prediction.
        is_all_there_is = episode.task_id not in graded and "patch" in episode.info
        if (episode.ending == Ending.FAILED and not is_all_there_is) or episode.task_id in seen:
            continue
        seen.add(episode.task_id)
        if "patch" in episode.info:
            yield {
                "instance_id": episode.task_id,
                "model_name_or_path": model,
                "model_patch": episode.info["patch"],
            }
        elif "locations" in episode.info:
            yield {"instance_id": episode.task_id, "locations": episode.info["locations"]}


def compare(first: str | Path, second: str | Path) -> dict[str, Any]:
    """Second minus first, for each metric, over the tasks that both scored.

    Give result files or their folders. Tasks are resampled with both of their scores, so their
    difficulty cancels out of the interval.
    """
    one = _read_result(first)
    other = _read_result(second)
    shared = [task for task in one["scores"] if task in other["scores"]]
    if not shared:
        raise CodeScoutError(
            f"{first} and {second} have no scored task in common. Evaluate both on the same tasks."
        )
    unlike = [task for task in shared if not _is_same_task(task, one, other)]
    if unlike:
        raise CodeScoutError(
            f"{len(unlike)} task(s) have one id in both results, but another issue, commit or "
            f"labels, or other columns (first: {unlike[0]!r}). Evaluate both on the same tasks."
        )
    pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for task in shared:
        for name in one["scores"][task].keys() & other["scores"][task].keys():
            pairs[name].append((one["scores"][task][name], other["scores"][task][name]))
    return {
        "first": one["model"],
        "second": other["model"],
        "tasks": len(shared),
        "unpaired": sorted(one["scores"].keys() ^ other["scores"].keys()),
        "settings": changes(one["settings"], other["settings"]),
        "metrics": {name: _paired(pairs[name]) for name in sorted(pairs)},
    }


def _is_same_task(task: str, one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Older results have no `column_digests`."""
    kinds = [kind for kind in ("digests", "column_digests") if kind in one and kind in other]
    return all(one[kind][task] == other[kind][task] for kind in kinds)


def _paired(pairs: list[tuple[float, float]]) -> dict[str, Any]:
    differences = [second - first for first, second in pairs]
    return {
        "first": sum(first for first, _ in pairs) / len(pairs),
        "second": sum(second for _, second in pairs) / len(pairs),
        **bootstrap(differences),
        "tasks": len(pairs),
        "higher": sum(difference > 0 for difference in differences),
        "lower": sum(difference < 0 for difference in differences),
    }


def _task_scores(task: str, episodes: list[Episode]) -> dict[str, float]:
    summary = summarize([Group(task, episodes)])
    return {name: value for name, value in summary.items() if name not in _NOT_OF_A_TASK}


def _by_metric(scores: dict[str, dict[str, float]]) -> dict[str, list[float]]:
    names = sorted({name for own in scores.values() for name in own})
    return {name: [own[name] for own in scores.values() if name in own] for name in names}


def _read_result(place: str | Path) -> dict[str, Any]:
    path = Path(place).expanduser()
    path = path / RESULT if path.is_dir() else path
    if not path.is_file():
        nearby = sorted(path.parent.glob(f"*/{RESULT}"))
        inside = ", ".join(str(file.parent) for file in nearby[:8])
        cure = f"Give one of {inside}." if inside else "Give the folder of a finished evaluation."
        raise CodeScoutError(f"There is no {path}. {cure}")
    return read_json(path, "scores")

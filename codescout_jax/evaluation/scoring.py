"""Scores of locations over a set of tasks, with the same arithmetic as the training reward."""

import logging
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from codescout_jax.envs.localization.answers import LEVELS, Score, score_levels
from codescout_jax.envs.localization.predictions import Predictions
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Locations, Task

logger = logging.getLogger(__name__)


def score_tasks(
    tasks: Sequence[Task], answers: Mapping[str, Locations]
) -> dict[str, dict[str, Score]]:
    """Each task's score at each level. A task without an answer scores 0."""
    scores = {}
    for task in tasks:
        if task.gold is None:
            raise CodeScoutError(
                f"The task {task.instance_id} has no `file_changes` to score against. "
                "Compute them from the patches with `codescout tasks label`."
            )
        answer = answers.get(task.instance_id, Locations())
        scores[task.instance_id] = score_levels(answer, task.gold)
    return scores


def score_predictions(tasks: Sequence[Task], predictions: Predictions) -> dict[str, Any]:
    """Means over all the labelled tasks, answered or not, and the ids that did not pair up."""
    unlabelled = {task.instance_id for task in tasks if task.gold is None}
    labelled = [task for task in tasks if task.gold is not None]
    # If no task has labels, they are all passed on, and `score_tasks` raises the error.
    scores = score_tasks(labelled or tasks, predictions.answers)
    _warn_of_empty_levels(labelled, predictions)
    means = {
        level: {
            measure: fmean(getattr(task[level], measure) for task in scores.values())
            for measure in Score._fields
        }
        for level in LEVELS
    }
    return {
        "tasks": len(scores),
        **means,
        "missing": sorted(scores.keys() - predictions.answers.keys()),
        "unknown": sorted(predictions.answers.keys() - scores.keys() - unlabelled),
        "unlabelled": sorted(unlabelled),
        "repeated": predictions.repeated,
    }


def _warn_of_empty_levels(tasks: Sequence[Task], predictions: Predictions) -> None:
    """A level that a whole file lacks is more often misspelt than meant."""
    sides: dict[str, Sequence[Locations | None]] = {
        "task's labels name": [task.gold for task in tasks],
        "prediction names": list(predictions.answers.values()),
    }
    for side, all_locations in sides.items():
        empty = [
            level
            for level in LEVELS
            if not any(getattr(locations, f"{level}s") for locations in all_locations)
        ]
        if empty:
            logger.warning("No %s a %s, so every task scores 0 there.", side, " or a ".join(empty))

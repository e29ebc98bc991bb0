"""Patches made anywhere, in SWE-bench's form, graded as an episode's patch is."""

import logging
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from pydantic import Field, ValidationError

from codescout_jax.envs.repair.grading import Grader
from codescout_jax.envs.repair.verdict import Verdict, named_tests, repair_rewards
from codescout_jax.envs.rewards import Attempt
from codescout_jax.episodes.records import Ending
from codescout_jax.rollout.runner import together
from codescout_jax.tasks.read import RowModel, explain
from codescout_jax.tasks.rows import Row, read_rows
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)


class _PatchRow(RowModel):
    instance_id: str = Field(min_length=1)
    model_patch: str | None


def holds_patches(source: str) -> bool:
    """Whether the predictions are patches, and not locations."""
    return any("model_patch" in row.values for row in _patch_rows(source))


def _patch_rows(source: str) -> Iterator[Row]:
    """SWE-bench also takes one JSON object, with a prediction under each id."""
    for row in read_rows(source):
        if row.values and all(map(_is_prediction, row.values.values())):
            for instance_id, prediction in row.values.items():
                yield Row({"instance_id": instance_id} | prediction, f"{row.place}, {instance_id}")
        else:
            yield row


def _is_prediction(value: Any) -> bool:
    return isinstance(value, dict) and "model_patch" in value


def read_patches(source: str) -> tuple[dict[str, str], list[str]]:
    """Patches by instance id, and the ids with more than one row, of which the first counts."""
    patches: dict[str, str] = {}
    repeated = set()
    for row in _patch_rows(source):
        try:
            fields = _PatchRow.model_validate(row.values)
        except ValidationError as error:
            raise row.error(explain(error)) from error
        instance_id = fields.instance_id.strip()
        if instance_id in patches:
            repeated.add(instance_id)
        patches.setdefault(instance_id, fields.model_patch or "")
    return patches, sorted(repeated)


async def score_patches(tasks: Sequence[Task], source: str, grader: Grader) -> dict[str, Any]:
    """Grade each task's patch, with the default reward.

    A task without a prediction scores 0. A failure of the machine stops the scoring.
    """
    patches, repeated = read_patches(source)
    answered = [task for task in tasks if task.instance_id in patches]
    for task in answered:
        named_tests(task)  # It raises for a task that names none, before any test is run.
    grader.workspaces.check_writable(answered)
    graded = await together(grader.grade(task, patches[task.instance_id]) for task in answered)
    verdicts = {task.instance_id: Verdict() for task in tasks}
    for task, verdict in zip(answered, graded, strict=True):
        verdicts[task.instance_id] = verdict
        _warn_about(task, verdict)

    reward = repair_rewards()
    rewards = {}
    for task in tasks:
        attempt = Attempt(task, Ending.FINISHED, 0, verdicts[task.instance_id], {})
        rewards[task.instance_id] = sum(reward.parts(attempt).values())
    return {
        "tasks": len(tasks),
        "resolved": fmean(verdict.resolved for verdict in verdicts.values()),
        "rewards": rewards,
        "missing": sorted(verdicts.keys() - patches.keys()),
        "unknown": sorted(patches.keys() - verdicts.keys()),
        "repeated": repeated,
    }


def _warn_about(task: Task, verdict: Verdict) -> None:
    notes = [verdict.void, verdict.cut_short]
    if verdict.ignored:
        notes.append(f"changes to {', '.join(verdict.ignored[:5])} were not applied")
    for note in filter(None, notes):
        logger.warning("%s: %s", task.instance_id, note)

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
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.rollout.runner import together
from codescout_jax.tasks.read import RowModel, explain
from codescout_jax.tasks.rows import Row, read_rows
from codescout_jax.tasks.task import Task
from sandboxes.errors import SandboxError
from sandboxes.images import check_name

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

    A task without a prediction scores 0. One that can't be graded is listed, and is in no mean.
    """
    patches, repeated = read_patches(source)
    answered = [task for task in tasks if task.instance_id in patches]
    ungraded = {}
    for task in answered:
        try:
            named_tests(task)
            check_name(grader.workspaces.image(task) or "none")
        except (CodeScoutError, SandboxError) as error:
            ungraded[task.instance_id] = str(error)
    gradable = [task for task in answered if task.instance_id not in ungraded]
    grader.workspaces.check_writable(gradable)
    verdicts = {task.instance_id: Verdict() for task in tasks}

    async def grade(task: Task) -> None:
        try:
            verdicts[task.instance_id] = await grader.grade(task, patches[task.instance_id])
            _warn_about(task, verdicts[task.instance_id])
        except InfrastructureError as error:
            ungraded[task.instance_id] = str(error)

    await together(map(grade, gradable))
    if answered and len(ungraded) == len(answered):
        raise CodeScoutError(f"No patch could be graded. {ungraded[answered[0].instance_id]}")
    for name in sorted(ungraded):
        logger.warning("%s can't be graded: %s", name, ungraded[name])
    graded = [task for task in tasks if task.instance_id not in ungraded]

    reward = repair_rewards()
    rewards = {}
    for task in graded:
        attempt = Attempt(task, Ending.FINISHED, 0, verdicts[task.instance_id], {})
        parts = await reward.parts(attempt)
        rewards[task.instance_id] = sum(parts.values())
    return {
        "tasks": len(graded),
        "resolved": fmean(verdicts[task.instance_id].resolved for task in graded),
        "rewards": rewards,
        "missing": sorted(verdicts.keys() - patches.keys()),
        "unknown": sorted(patches.keys() - verdicts.keys()),
        "repeated": repeated,
        **({"ungraded": dict(sorted(ungraded.items()))} if ungraded else {}),
    }


def _warn_about(task: Task, verdict: Verdict) -> None:
    notes = [verdict.void, verdict.cut_short]
    if verdict.ignored:
        notes.append(f"changes to {', '.join(verdict.ignored[:5])} were not applied")
    for note in filter(None, notes):
        logger.warning("%s: %s", task.instance_id, note)

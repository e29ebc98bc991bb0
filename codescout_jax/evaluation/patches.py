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
    return any("model_patch" in row.values for row in _patch_rows(source))


def _patch_rows(source: str) -> Iterator[Row]:
    """SWE-bench also takes one JSON object, with a prediction under each id."""
    for row in read_rows(source):
        if row.values and all(
            isinstance(value, dict) and "model_patch" in value for value in row.values.values()
        ):
            yield from (
                Row({"instance_id": key} | value, f"{row.place}, {key}")
                for key, value in row.values.items()
            )
        else:
            yield row


def read_patches(source: str) -> tuple[dict[str, str], list[str]]:
    """Patches by instance id, and the ids with more than one row, of which the first counts."""
    patches: dict[str, str] = {}
    repeated = set()
    for row in _patch_rows(source):
        try:
            fields = _PatchRow.model_validate(row.values)
        except ValidationError as error:
            raise row.error(explain(error)) from error
        if (instance_id := fields.instance_id.strip()) in patches:
            repeated.add(instance_id)
        patches.setdefault(instance_id, fields.model_patch or "")
    return patches, sorted(repeated)


async def score_patches(tasks: Sequence[Task], source: str, grader: Grader) -> dict[str, Any]:
    """With the default reward. A task without a prediction scores 0; a failure of the machine stops the scoring."""
    patches, repeated = read_patches(source)
    answered = [task for task in tasks if task.instance_id in patches]
    for task in answered:
        named_tests(task)
    grader.workspaces.check_writable(answered)
    graded = await together(grader.grade(task, patches[task.instance_id]) for task in answered)
    verdicts = {task.instance_id: Verdict() for task in tasks}
    for task, verdict in zip(answered, graded, strict=True):
        verdicts[task.instance_id] = verdict
        ignored = (
            verdict.ignored and f"changes to {', '.join(verdict.ignored[:5])} were not applied"
        )
        for note in filter(None, (verdict.void, verdict.cut_short, ignored)):
            logger.warning("%s: %s", task.instance_id, note)
    rewards = repair_rewards()
    attempts = [Attempt(task, Ending.FINISHED, 0, verdicts[task.instance_id], {}) for task in tasks]
    return {
        "tasks": len(tasks),
        "resolved": fmean(verdict.resolved for verdict in verdicts.values()),
        "rewards": {
            attempt.task.instance_id: sum(rewards.parts(attempt).values()) for attempt in attempts
        },
        "missing": sorted(verdicts.keys() - patches.keys()),
        "unknown": sorted(patches.keys() - verdicts.keys()),
        "repeated": repeated,
    }

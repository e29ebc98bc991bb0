"""The tests that a commit mends, which make it a repair task."""

import logging
from collections.abc import Iterator
from itertools import islice

from codescout_jax.curation.drops import Drops
from codescout_jax.curation.history.selection import TaskRow
from codescout_jax.envs.repair.grading import Grader
from codescout_jax.envs.repair.reports import Report
from codescout_jax.errors import InfrastructureError
from codescout_jax.rollout.runner import together
from codescout_jax.runtime.background import run_coroutine
from codescout_jax.tasks.patches import UnusablePatchError
from codescout_jax.tasks.read import parse_task
from codescout_jax.tasks.rows import Row
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)

REPEATS = 3


def with_tests(rows: Iterator[TaskRow], grader: Grader, drops: Drops) -> Iterator[TaskRow]:
    """The rows that mend a test, with FAIL_TO_PASS and PASS_TO_PASS. Flaky tests are in neither."""

    async def completed(row: TaskRow, task: Task) -> TaskRow | None:
        try:
            return row | await _find_tests(task, grader)
        except UnusablePatchError as error:
            drops.add(error.reason, f"{task.instance_id} {error.detail}".strip())
        except InfrastructureError as error:
            drops.add("its tests could not be set up", str(error))
        return None

    is_first = True
    while True:
        batch = list(islice(rows, grader.workers))
        if not batch:
            return
        tasks = [parse_task(Row(row, row["instance_id"])) for row in batch]
        if is_first:
            grader.workspaces.check_writable(tasks)
            is_first = False
        yield from filter(None, run_coroutine(together(map(completed, batch, tasks))))


async def _find_tests(task: Task, grader: Grader) -> dict[str, list[str]]:
    before: list[set[str]] = []
    after: list[set[str]] = []
    for _ in range(REPEATS):
        fixed = await grader.run(task, task.patch, None)
        after.append(_passed(fixed))
        if not after[-1]:
            said = " ".join(fixed.output.split())[-200:]
            raise UnusablePatchError("none of its tests passes in this environment", f"({said})")
        buggy = await grader.run(task, "", None)
        # An expected failure would count as a pass, so it is nothing to fix.
        before.append(_passed(buggy) | buggy.passing(after[-1]))
        always = set.intersection(*after)
        to_fix = always - set.union(*before)
        if not to_fix:
            is_flaky = len(after) > 1
            reason = "are flaky" if is_flaky else "pass without it, or fail with it"
            raise UnusablePatchError(f"the commit's tests {reason}")
    to_keep = always & set.intersection(*before)
    flaky = set.union(*after) - to_fix - to_keep
    logger.info("%s mends %d tests. %d are flaky.", task.instance_id, len(to_fix), len(flaky))
    return {"FAIL_TO_PASS": sorted(to_fix), "PASS_TO_PASS": sorted(to_keep)}


def _passed(report: Report) -> set[str]:
    if report.void:
        raise UnusablePatchError("its patch can't be graded", f"({report.void})")
    if report.cut_short and report.outcomes:  # With none, a file can't be imported without the fix.
        raise UnusablePatchError("its tests do not finish", f"({report.cut_short})")
    return {name for name, outcome in report.outcomes.items() if outcome == "passed"}

"""Which tests an injected bug breaks, which makes it a repair task."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from codescout_jax.curation.drops import Drops
from codescout_jax.envs.repair.grading import Grader
from codescout_jax.envs.repair.reports import Report
from codescout_jax.errors import CodeScoutError
from codescout_jax.rollout.runner import together
from codescout_jax.tasks.read import parse_task
from codescout_jax.tasks.rows import Row
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)


async def with_broken_tests(
    bugs: Iterator[dict[str, Any]], count: int, grader: Grader
) -> list[dict[str, Any]]:
    """The first `count` bugs that break a test, with FAIL_TO_PASS and PASS_TO_PASS."""
    rows: list[dict[str, Any]] = []
    sound_tests: dict[str, set[str]] = {}
    drops = Drops()
    while True:
        batch = list(itertools.islice(bugs, min(grader.workers, count - len(rows))))
        if not batch:
            break
        tasks = [_without_bug(bug) for bug in batch]
        for task in tasks:
            if task.repo not in sound_tests:
                sound_tests[task.repo] = await _passing_without_bugs(task, grader)
        runs = (grader.run(task, task.patch, sound_tests[task.repo]) for task in tasks)
        reports = await together(runs)
        for bug, task, report in zip(batch, tasks, reports, strict=True):
            sound = sound_tests[task.repo]
            passing = report.passing(sound)
            reason = _flaw(report, passing, sound)
            if reason:
                drops.add(reason, task.instance_id)
            else:
                tests = {"FAIL_TO_PASS": sorted(sound - passing), "PASS_TO_PASS": sorted(passing)}
                rows.append(bug | tests)
    if drops.by_reason and not rows:
        problem = "No bug makes a repair task. Give source with more tests."
        raise CodeScoutError("\n".join([problem, *drops.lines()]))
    for line in drops.lines():
        logger.info(line)
    return rows


def _without_bug(row: dict[str, Any]) -> Task:
    """The row's task on the unbroken source, so that the bug can be graded as a patch."""
    task = parse_task(Row(row, row["instance_id"]))
    return replace(task, use_patch=False)


async def _passing_without_bugs(task: Task, grader: Grader) -> set[str]:
    """The tests that pass twice, which weeds out the flakiest. `tasks check` looks harder."""
    first, second = await together(grader.run(task, "", None) for _ in range(2))
    stopped = first.cut_short or second.cut_short
    if stopped:
        raise CodeScoutError(
            f"The tests of {task.repo} do not finish ({stopped}). "
            "If they need longer, raise --test-seconds."
        )
    passed = [name for name, outcome in first.outcomes.items() if outcome == "passed"]
    passing = second.passing(passed)
    if not passing:
        raise CodeScoutError(
            f"No test of {task.repo} passes even without a bug. The source must hold its tests, "
            "and what they import must be installed in the Python environment. "
            f"pytest said:\n{first.output}"
        )
    total = len(first.outcomes)
    logger.info("%s: %d of %d tests pass without a bug.", task.repo, len(passing), total)
    return passing


def _flaw(report: Report, passing: set[str], sound: set[str]) -> str | None:
    if report.cut_short or report.void:
        return "the bug keeps the tests from finishing"
    if passing == sound:
        return "no test notices the bug"
    return None if passing else "the bug breaks every test"

"""The filter for repair and Harbor tasks: keep those whose tests tell right from wrong."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from codescout_jax.config.env import HarborSettings
from codescout_jax.envs.harbor.checks import NOT_GRADED
from codescout_jax.envs.harbor.env import HarborEnv
from codescout_jax.envs.harbor.machines import UnplayableError
from codescout_jax.envs.repair.grading import Grader
from codescout_jax.envs.repair.reports import Report
from codescout_jax.envs.repair.verdict import TaskTests, named_tests
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.rollout.runner import together
from codescout_jax.tasks.harbor import FOLDER
from codescout_jax.tasks.task import Task
from sandboxes.errors import SandboxError
from sandboxes.images import check_name

logger = logging.getLogger(__name__)

LOG_FORMAT = 1
UNCHECKED = "the task could not be set up"
"""The one reason that may not be the task's fault. A later run tries again."""


_Finding = tuple[str | None, str] | tuple[None, str, tuple[str, ...]]
"""A Decision's fields after the first."""


@dataclass(frozen=True)
class Decision:
    """Whether one task is kept."""

    instance_id: str
    reason: str | None = None
    """Why the task is rejected, in the same words for all with that fault. None if it is kept."""
    detail: str = ""
    pruned: tuple[str, ...] = ()
    """The tests to take out of its row."""

    def row_of(self, task: Task) -> dict[str, Any]:
        """The task's row, without the pruned tests."""
        if not self.pruned:
            return task.row
        tests = named_tests(task)
        lists = {"FAIL_TO_PASS": tests.fail_to_pass, "PASS_TO_PASS": tests.pass_to_pass or ()}
        pruned = set(self.pruned)
        row = dict(task.row)
        for key in lists.keys() & row.keys():
            kept = [name for name in lists[key] if name not in pruned]
            row[key] = json.dumps(kept) if isinstance(row[key], str) else kept  # As it was stored.
        return row


async def check_tasks(
    tasks: Iterable[Task], grader: Grader, repeats: int, log: Path, setup: str, prune: bool = False
) -> list[Decision]:
    """A decision for each task, in order. Only the tasks being checked are held in memory.

    Each is appended to `log` at once, and holds until its row or the options change.
    """
    decisions = _read_log(log)
    if decisions:
        logger.info("%s has %d decisions, which are not made again.", log, len(decisions))
    harbor = HarborEnv(HarborSettings(), (), grader.workspaces)
    keys: list[str] = []
    machine_is_checked_for: set[str] = set()
    waiting = iter(tasks)

    async def decide(task: Task) -> Decision:
        if task.row.get(FOLDER):
            if "harbor" not in machine_is_checked_for:
                harbor.check_machine()
                machine_is_checked_for.add("harbor")
            return Decision(task.instance_id, *await _find_harbor_fault(task, harbor))
        try:
            image = grader.workspaces.image(task)
            check_name(image or "none")
        except (CodeScoutError, SandboxError) as error:
            return Decision(task.instance_id, "it names no usable image", str(error))
        kind = "images" if image else "python"
        if kind not in machine_is_checked_for:
            grader.workspaces.check_writable([task])
            machine_is_checked_for.add(kind)
        return Decision(task.instance_id, *await _find_fault(task, grader, repeats, prune))

    async def work() -> None:
        for task in waiting:
            key = _key(task, f"{repeats} {setup}{' prune' * prune}")
            keys.append(key)
            number = len(keys)
            if key not in decisions:
                decision = await decide(task)
                decisions[key] = decision
                entry = {"format": LOG_FORMAT, **asdict(decision), "key": key}
                with log.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(entry) + "\n")
                logger.info("[%d] %s: %s", number, task.instance_id, decision.reason or "kept")

    await together(work() for _ in range(grader.workers))
    return [decisions[key] for key in keys]


async def _find_harbor_fault(task: Task, env: HarborEnv) -> tuple[str | None, str]:
    try:
        await env.check_task(task)
    except UnplayableError as fault:
        return UNCHECKED if fault.reason == NOT_GRADED else fault.reason, fault.detail
    return None, ""


async def _find_fault(task: Task, grader: Grader, repeats: int, prune: bool) -> _Finding:
    try:
        tests = named_tests(task)
    except CodeScoutError as error:
        return "the row does not list its tests", str(error)
    if not tests.to_fix:
        return "FAIL_TO_PASS is empty", ""
    if not task.patch.strip():
        return "the row has no patch", ""
    names = tests.to_fix | tests.to_keep
    buggy: list[Report] = []
    fixed: list[Report] = []
    try:
        for _ in range(repeats):
            with_bug = grader.run(task, "", names)
            # The fix goes in as an agent's patch would, so a task that is kept can be resolved.
            with_fix = grader.run(task, task.patch, names, reverse=task.use_patch)
            pair = await together([with_bug, with_fix])
            for report in pair:
                if report.void:
                    return "the true fix can't be graded", report.void
                if report.cut_short:
                    return "the tests do not finish", report.cut_short
            buggy.append(pair[0])
            fixed.append(pair[1])
    except InfrastructureError as error:
        return UNCHECKED, str(error)
    return _judge(tests, buggy, fixed, prune)


def _judge(tests: TaskTests, buggy: list[Report], fixed: list[Report], prune: bool) -> _Finding:
    def passing(report: Report) -> set[str]:
        return report.passing(tests.to_fix) | report.passing(tests.to_keep, or_skipped=True)

    before = [passing(report) for report in buggy]
    after = [passing(report) for report in fixed]
    flaky = {test for side in (before, after) for run in side for test in run ^ side[0]}
    unsound = (tests.to_fix | tests.to_keep) - after[0]
    # A task that would be left with nothing to fix is rejected as it stands.
    pruned = flaky | unsound if prune and tests.to_fix - flaky - unsound else set()
    faults = {
        "tests are flaky": flaky - pruned,
        "FAIL_TO_PASS tests pass despite the bug": (tests.to_fix & before[0]) - pruned,
        "tests fail without the bug": unsound - pruned,
        "PASS_TO_PASS tests fail with the bug": tests.to_keep - before[0] - pruned,
    }
    for reason, names in faults.items():
        if names:
            detail = f"{len(names)}: {', '.join(sorted(names)[:5])}"
            if not fixed[0].outcomes:
                detail += f"\nNone was collected. The tests said: {fixed[0].output[-500:]}"
            return reason, detail
    return None, "", tuple(sorted(pruned))


def _key(task: Task, setup: str) -> str:
    text = json.dumps([task.row, setup], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _read_log(log: Path) -> dict[str, Decision]:
    log.parent.mkdir(parents=True, exist_ok=True)
    content = log.read_bytes() if log.exists() else b""
    whole, newline, torn = content.rpartition(b"\n")
    decisions = {}
    for number, line in enumerate(whole.splitlines(), 1):
        try:
            entry = json.loads(line)
            if entry["format"] > LOG_FORMAT:
                raise CodeScoutError(
                    f"{log} has format {entry['format']}. Upgrade codescout-jax to read it."
                )
            if entry["reason"] != UNCHECKED:
                pruned = tuple(entry.get("pruned", ()))
                decision = Decision(entry["instance_id"], entry["reason"], entry["detail"], pruned)
                decisions[entry["key"]] = decision
        except (ValueError, KeyError, TypeError) as error:
            raise CodeScoutError(
                f"{log}, line {number}: not a decision. Delete the file to start over."
            ) from error
    if torn:  # A run was killed in the middle of this line.
        os.truncate(log, len(whole + newline))
    return decisions

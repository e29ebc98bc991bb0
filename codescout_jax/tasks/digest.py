"""Tell whether tasks are the ones that a run or an evaluation began with."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import astuple

from codescout_jax.tasks.task import Task

_TEST_COLUMNS = ("FAIL_TO_PASS", "PASS_TO_PASS", "test_patch")


def task_digest(task: Task) -> str:
    """A hash of what the agent sees and is graded by. It is stored, so it must never change."""
    bug = task.use_patch and task.patch
    tests = [task.row.get(column) for column in _TEST_COLUMNS]
    content = [task.problem_statement, task.repo, task.base_commit, bug, _labels(task), tests]
    return _short_hash(json.dumps(content, default=str))


def tasks_digest(tasks: Sequence[Task]) -> str:
    """A hash of the tasks' ids, digests and order."""
    return _short_hash(json.dumps({task.instance_id: task_digest(task) for task in tasks}))


def fingerprints(tasks: Sequence[Task]) -> list[str]:
    """The hashes that a checkpoint of a run on these tasks can hold: current, then older."""
    older = hashlib.sha256()
    for task in tasks:
        tests = [str(task.row.get(column)) for column in _TEST_COLUMNS]
        state = [task.repo, task.base_commit, task.patch, task.use_patch]
        content = [task.instance_id, task.problem_statement, state, _labels(task), tests]
        older.update(json.dumps(content).encode())
    return [tasks_digest(tasks), older.hexdigest()]


def _labels(task: Task) -> list[list[str]] | None:
    return [sorted(level) for level in astuple(task.gold)] if task.gold else None


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

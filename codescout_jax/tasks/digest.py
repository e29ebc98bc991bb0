"""Tell whether tasks are the ones that a run or an evaluation began with."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from codescout_jax.tasks.fields import is_nan
from codescout_jax.tasks.harbor import FOLDER
from codescout_jax.tasks.published import commit_holds_the_bug
from codescout_jax.tasks.read import COLUMNS
from codescout_jax.tasks.task import Task

_TEST_COLUMNS = ("FAIL_TO_PASS", "PASS_TO_PASS", "test_patch")


def task_digest(task: Task) -> str:
    """A hash of the issue, code, labels and tests. It is stored, so it must never change."""
    bug = task.use_patch and task.patch
    tests = [_as_written(task, column) for column in _TEST_COLUMNS]
    content = [task.problem_statement, task.repo, _commit(task), bug, _labels(task), tests]
    return _short_hash(json.dumps(content, default=str))


def tasks_digest(tasks: Sequence[Task]) -> str:
    """A hash of the tasks' ids, digests and order."""
    return _short_hash(json.dumps({task.instance_id: task_digest(task) for task in tasks}))


def columns_digest(task: Task) -> str:
    """A hash of all else, which a reward, grader or environment may read. It too is stored.

    The order of the columns does not count, and a null is the same as no column.
    """
    others = {
        name: value
        for name, value in task.row.items()
        if name == "image_name" or name not in COLUMNS
        if name != FOLDER  # It may move. Another column has a hash of what it holds.
        if value is not None and not is_nan(value)
    }
    return _short_hash(json.dumps([task.patch, others], sort_keys=True, default=str))


def all_columns_digest(tasks: Sequence[Task]) -> str:
    """A hash of each task's `columns_digest`, in order."""
    return _short_hash("".join(map(columns_digest, tasks)))


def fingerprints(tasks: Sequence[Task]) -> list[str]:
    """The hashes that a checkpoint of a run on these tasks can hold: current, then older."""
    older = hashlib.sha256()
    for task in tasks:
        tests = [str(_as_written(task, column)) for column in _TEST_COLUMNS]
        state = [task.repo, _commit(task), task.patch, task.use_patch]
        for place, column in enumerate(("repo", "base_commit", "patch")):
            if column in task.nan_columns:
                state[place] = "nan"  # As it was read when these hashes were stored.
        content = [task.instance_id, task.problem_statement, state, _labels(task), tests]
        older.update(json.dumps(content).encode())
    without_columns = tasks_digest(tasks)
    return [f"{without_columns}-{all_columns_digest(tasks)}", without_columns, older.hexdigest()]


def _commit(task: Task) -> str | None:
    """As the row has it, even where it is not used."""
    if commit_holds_the_bug(task.row):
        return str(task.row.get("base_commit") or "").strip() or None
    return task.base_commit


def _as_written(task: Task, column: str) -> Any:
    return math.nan if column in task.nan_columns else task.row.get(column)


def _labels(task: Task) -> list[list[str]] | None:
    return [sorted(level) for level in astuple(task.gold)] if task.gold else None


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""The training and validation tasks that a config names."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from codescout_jax.config.data import (
    DataSettings,
    GitSettings,
    InjectSettings,
    RepoSettings,
    TaskSource,
)
from codescout_jax.config.env import RepairSettings
from codescout_jax.config.fixes import FIX_PATTERN
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.curation.drops import Drops
from codescout_jax.curation.history.mining import History, Rules, fix_rows
from codescout_jax.curation.history.selection import TaskRow, describe, in_turn
from codescout_jax.curation.inject import inject_rows
from codescout_jax.envs.repair.grading import Grader
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.read import parse_task, read_tasks
from codescout_jax.tasks.rows import Row
from codescout_jax.tasks.task import SOURCE_COLUMN, Task
from sandboxes.repositories import Repositories

logger = logging.getLogger(__name__)

HOLDOUT_SEED = 42
"""CodeScout's seed. It is not the run's, so that runs with any seed validate on the same tasks."""


def load_splits(
    data: DataSettings,
    repos: RepoSettings,
    seed: int,
    warn: bool = True,
    sandbox: SandboxSettings | None = None,
) -> tuple[list[Task], list[Task]]:
    """The training and the validation tasks. A split that is not set is empty."""
    if isinstance(data.train, tuple):
        train = []
        validation = load_tasks(data.validation, repos, seed, sandbox)
        for source in data.train:
            train += _of_source(load_tasks(source.tasks, repos, seed, sandbox), source.name)
            held_out = load_tasks(source.validation, repos, seed, sandbox)
            validation += _of_source(held_out, source.name)
    elif data.holdout:
        train, validation = _hold_out(load_tasks(data.train, repos, seed, sandbox), data.holdout)
    else:
        train = load_tasks(data.train, repos, seed, sandbox)
        validation = load_tasks(data.validation, repos, seed, sandbox)
    if warn:
        for warning in overlaps(train, validation):
            logger.warning(warning)
    return train, validation


def load_tasks(
    source: TaskSource | None,
    repos: RepoSettings,
    seed: int,
    sandbox: SandboxSettings | None = None,
) -> list[Task]:
    """Read the tasks of a file or data set, or make them from source code or a git history."""
    if isinstance(source, InjectSettings):
        grader = None
        if source.find_tests:
            grader = Grader(Workspaces(repos, sandbox or SandboxSettings()), RepairSettings())
        rows = inject_rows(source, seed, repos.cache_dir, grader=grader)
        return [parse_task(Row(row, row["instance_id"])) for row in rows]
    if isinstance(source, GitSettings):
        return [parse_task(Row(row, row["instance_id"])) for row in _history_rows(source, repos)]
    return [] if source is None else read_tasks(source)


def _of_source(tasks: list[Task], name: str) -> list[Task]:
    return [replace(task, row=task.row | {SOURCE_COLUMN: name}) for task in tasks]


def _history_rows(source: GitSettings, repos: RepoSettings) -> list[TaskRow]:
    repositories = Repositories(repos.source, repos.cache_dir, int(repos.cache_gb * 2**30))
    rules = Rules(re.compile(FIX_PATTERN, re.IGNORECASE), source.min_words)
    drops = Drops()
    streams = []
    for name in source.from_git:
        repo, _, revision = name.partition("@")
        git_dir, head = repositories.resolve(repo, revision)
        streams.append(fix_rows(History(repo, git_dir, head), rules, drops))
    logger.info("Making %d tasks from git histories", source.count)
    rows = list(islice(in_turn(streams), source.count))
    for line in drops.lines():
        logger.info(line)
    if not rows:
        raise CodeScoutError(
            f"No commit of {', '.join(source.from_git)} makes a task. "
            "Lower min_words, or use full clones."
        )
    if len(rows) < source.count:
        logger.warning(
            "The histories give only %d of the %d tasks asked for.", len(rows), source.count
        )
    for line in describe(rows, [name.partition("@")[0] for name in source.from_git]):
        logger.info(line)
    return rows


def overlaps(train: Sequence[Task], held_out: Sequence[Task]) -> list[str]:
    """Warnings about what the held-out tasks share with the training tasks."""
    warnings = []
    ids = {task.instance_id for task in train}
    patches = {task.patch for task in train} - {""}
    seen = [task for task in held_out if task.instance_id in ids or task.patch in patches]
    if seen:
        warnings.append(
            f"{len(seen)} of {len(held_out)} held-out tasks are also training tasks, by id or by "
            f"patch (first: {seen[0].instance_id}). "
            "Their scores measure memory: take them out of one set."
        )

    train_repos = {_origin(task) for task in train} - {""}
    shared = sorted(train_repos & {_origin(task) for task in held_out})
    if shared:
        examples = ", ".join(shared[:3]) + (", …" if len(shared) > 3 else "")
        warnings.append(
            f"Training and held-out tasks share {len(shared)} of their repositories "
            f"({examples}), so the scores may not carry over to other code."
        )
    return warnings


def _origin(task: Task) -> str:
    """`swesmith/pallets__jinja.ada0a9a6` is a copy of `pallets/jinja`."""
    repo = task.repo.lower()
    if repo.startswith("swesmith/"):
        return repo.removeprefix("swesmith/").rpartition(".")[0].replace("__", "/", 1)
    return repo


def _hold_out(tasks: list[Task], count: int) -> tuple[list[Task], list[Task]]:
    if count >= len(tasks):
        raise CodeScoutError(
            f"data.holdout is {count}, but data.train has only {len(tasks)} tasks. Lower it."
        )
    # The legacy generator is the one behind pandas' `sample`, which made the published split.
    order = np.random.RandomState(HOLDOUT_SEED).permutation(len(tasks))
    shuffled = [tasks[index] for index in order]
    return shuffled[:-count], shuffled[-count:]

"""Everything that a run trains and validates on, read and checked before the weights are loaded."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from codescout_jax.chat.template import Chat
from codescout_jax.config.root import Config
from codescout_jax.data.sft_rows import load_sft_rows
from codescout_jax.data.sources import load_splits
from codescout_jax.data.warm_start import demonstration_rows
from codescout_jax.envs.build import build_env
from codescout_jax.envs.protocol import Env
from codescout_jax.episodes.records import Episode
from codescout_jax.errors import CodeScoutError
from codescout_jax.runtime import hosts
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    fingerprint: str
    """Changes with the training data. A position in other data would mean nothing."""
    env: Env | None = None
    tasks: Sequence[Task] = ()
    validation_tasks: Sequence[Task] = ()
    sft_rows: Sequence[Episode] = ()
    validation_rows: Sequence[Episode] = ()


def load_data(config: Config, chat: Chat) -> RunData:
    if config.data.train is None:
        raise CodeScoutError(
            "data.train is not set, so there is nothing to train on. Add data.train=FILE."
        )
    if not config.plays_episodes:
        return _conversations(config, chat)
    env = build_env(config.env, config.rewards, config.repos, config.sandbox)
    tasks, validation = hosts.from_leader(lambda: _checked_tasks(config, env))
    logger.info("%d training tasks and %d for validation.", len(tasks), len(validation))
    rows = (
        hosts.from_leader(lambda: demonstration_rows(config, chat, env, tasks))
        if config.sft
        else ()
    )
    return RunData(task_fingerprint(tasks), env, tasks, validation, rows)


def task_fingerprint(tasks: Sequence[Task]) -> str:
    digest = hashlib.sha256()
    for task in tasks:
        gold = [sorted(level) for level in astuple(task.gold)] if task.gold else None
        tests = [
            str(task.row.get(column)) for column in ("FAIL_TO_PASS", "PASS_TO_PASS", "test_patch")
        ]
        state = [task.repo, task.base_commit, task.patch, task.use_patch]
        digest.update(
            json.dumps([task.instance_id, task.problem_statement, state, gold, tests]).encode()
        )
    return digest.hexdigest()


def _conversations(config: Config, chat: Chat) -> RunData:
    """Each host reads them for itself: they are too large to pass around."""
    rows, validation, fingerprint = load_sft_rows(config, chat)
    own = fingerprint, len(validation)
    if hosts.on_any_host(own != hosts.from_leader(lambda: own)):
        raise CodeScoutError("The hosts read different conversations. Give each the same files.")
    return RunData(fingerprint, sft_rows=rows, validation_rows=validation)


def _checked_tasks(config: Config, env: Env) -> tuple[list[Task], list[Task]]:
    tasks, validation = load_splits(config.data, config.repos, config.seed, sandbox=config.sandbox)
    env.check([*tasks, *validation])
    return tasks, validation

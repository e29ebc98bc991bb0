"""Everything that a run trains and validates on, read and checked before the weights are loaded."""

import asyncio
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import fmean

from codescout_jax.chat.template import Chat
from codescout_jax.config.run import Config
from codescout_jax.curation.sft_rows import load_sft_rows
from codescout_jax.curation.sources import load_splits
from codescout_jax.envs.build import build_env
from codescout_jax.envs.protocol import Env
from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.errors import CodeScoutError
from codescout_jax.rollout.demonstrations import demonstration
from codescout_jax.rollout.policies import ScriptPolicy
from codescout_jax.rollout.runner import Runner, check_failures, together
from codescout_jax.tasks.order import TaskOrder
from codescout_jax.tasks.task import Task
from codescout_jax.training import hosts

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
        raise CodeScoutError("data.train is not set, so there is nothing to train on. Add data.train=FILE.")
    if not config.plays_episodes:
        return _conversations(config, chat)
    env = build_env(config.env, config.rewards, config.repos, config.sandbox)
    tasks, validation = hosts.from_leader(lambda: _checked_tasks(config, env))
    logger.info("%d training tasks and %d for validation.", len(tasks), len(validation))
    rows = hosts.from_leader(lambda: _scripted_rows(config, chat, env, tasks)) if config.sft else ()
    return RunData(task_fingerprint(tasks), env, tasks, validation, rows)


def task_fingerprint(tasks: Sequence[Task]) -> str:
    digest = hashlib.sha256()
    for task in tasks:
        gold = [sorted(level) for level in astuple(task.gold)] if task.gold else None
        tests = [str(task.row.get(column)) for column in ("FAIL_TO_PASS", "PASS_TO_PASS", "test_patch")]
        state = [task.repo, task.base_commit, task.patch, task.use_patch]
        digest.update(json.dumps([task.instance_id, task.problem_statement, state, gold, tests]).encode())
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


def _scripted_rows(config: Config, chat: Chat, env: Env, tasks: Sequence[Task]) -> list[Episode]:
    assert config.sft is not None
    script = getattr(env, "demonstrate", None)
    if script is None:
        raise CodeScoutError("sft.source=scripted needs an environment with a `demonstrate` function; this has none.")
    order = TaskOrder(tasks, config.seed + 1)  # not the tasks that RL is about to begin with
    chosen = [order[place] for place in range(min(config.sft.scripted_tasks or len(tasks), len(tasks)))]
    runner = Runner(env, lambda seat: ScriptPolicy(script), config.rollout)
    groups = asyncio.run(together(runner.play_group(task, 1, ()) for task in chosen))
    check_failures(groups, config.rollout.max_failure_rate)

    episodes = [group.episodes[0] for group in groups]
    kept = [episode for episode in episodes if episode.ending == Ending.FINISHED and (episode.reward or 0) > 0]
    if not kept:
        raise CodeScoutError(f"The scripted agent earned nothing on any of {len(chosen)} tasks, so it can't teach.")
    logger.info(
        "The scripted agent wrote %d episodes, of mean reward %.2f.", len(kept), fmean(e.reward or 0 for e in kept)
    )
    if len(kept) < len(episodes):
        reasons = Counter(
            "no reward" if e.ending == Ending.FINISHED else e.ending.value for e in episodes if e not in kept
        )
        logger.warning("Its other episodes are left out: %s.", dict(reasons))
    return [demonstration(chat, e.task_id, e.messages, e.tools, config.sft.history) for e in kept]

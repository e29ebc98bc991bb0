"""Look for the tasks' repositories before the first episode, and not when each task comes up."""

import inspect
import logging
from collections.abc import Sequence

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.env import (
    CustomEnvSettings,
    EnvSettings,
    ExternalSettings,
    HarborSettings,
)
from codescout_jax.config.plugins import resolve
from codescout_jax.envs.workspace import open_repositories
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 5


def check_repositories(
    tasks: Sequence[Task], env: EnvSettings, repos: RepoSettings, tolerated: float = 0
) -> None:
    """Refuse if more than `tolerated` tasks lack their repository or commit, and else warn.

    A custom environment only draws the warning: it may have repositories from elsewhere.
    """
    if isinstance(env, CustomEnvSettings):
        if "repos" not in inspect.signature(resolve(env.kind, {}, "environment")).parameters:
            return
        tolerated = len(tasks)
    is_optional = isinstance(env, CustomEnvSettings | ExternalSettings | HarborSettings)
    needy = [task for task in tasks if task.repo or not is_optional]
    if not needy:
        return
    problems = open_repositories(repos).missing((task.repo, task.base_commit) for task in needy)
    lacking = [task for task in needy if (task.repo, task.base_commit) in problems]
    if not lacking:
        return

    names = list(dict.fromkeys(task.repo or "no `repo`" for task in lacking))
    shown = ", ".join(names[:_NAMES_SHOWN]) + (", …" if len(names) > _NAMES_SHOWN else "")
    first = lacking[0]
    message = (
        f"{len(lacking)} of {len(tasks)} tasks lack their repository or commit ({shown}). "
        f"The first, {first.instance_id!r}: {problems[first.repo, first.base_commit]}"
    )
    if len(lacking) > tolerated:
        raise CodeScoutError(f"{message} Or take these tasks out.")
    logger.warning("%s Their episodes will be lost to the infrastructure.", message)

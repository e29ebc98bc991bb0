"""A Harbor task is sound if its solution earns the whole reward, and doing nothing does not."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from codescout_jax.envs.harbor.definition import Definition
from codescout_jax.envs.harbor.machines import UnplayableError
from codescout_jax.envs.harbor.trial import Graded, start_trial
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.errors import InfrastructureError
from codescout_jax.tasks.harbor import DIGEST
from codescout_jax.tasks.task import Task

NOT_GRADED = "it can't be set up or graded"


async def check_soundness(
    workspaces: Workspaces, definition: Definition, *, keep_processes: bool
) -> None:
    """Raises UnplayableError. A task with no solution only has to give less than 1 for nothing."""

    async def attempt(*, solves: bool) -> Graded:
        async with start_trial(workspaces, definition, definition.machine) as trial:
            said = (await trial.solve()).render() if solves else ""
            graded = await trial.grade(keep_processes=keep_processes)
        return Graded(graded.rewards, f"solve.sh: {said[-300:]}\ntest.sh: {graded.output[-300:]}")

    try:
        idle = await attempt(solves=False)
        solved = await attempt(solves=True) if definition.solution else None
    except InfrastructureError as error:
        raise UnplayableError(NOT_GRADED, str(error)) from error
    if idle.reward >= 1:
        raise UnplayableError("doing nothing earns the whole reward")
    if solved and solved.reward < 1:
        detail = f"{solved.reward:g}. {solved.output}"
        raise UnplayableError("its solution does not earn the whole reward", detail)


def receipt(workspaces: Workspaces, task: Task, *, keep_processes: bool) -> Path | None:
    """A file in the cache that says that the task was sound, under these very settings."""
    if not task.row.get(DIGEST):
        return None
    settings = workspaces.settings
    setup = [str(workspaces.isolation), asdict(workspaces.limits), settings.images, keep_processes]
    text = json.dumps([task.row[DIGEST], str(workspaces.interpreter), setup])
    return workspaces.cache_root / "harbor" / hashlib.sha256(text.encode()).hexdigest()[:32]

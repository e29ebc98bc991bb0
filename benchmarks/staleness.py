"""Runs of the tiny model with slow and uneven episodes, to compare `rollout.max_staleness`."""

import asyncio
import json
import random
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benchmarks import workloads
from codescout_jax.chat.messages import Message, Reply, Tool
from codescout_jax.config.root import Config
from codescout_jax.envs.protocol import Outcome
from codescout_jax.episodes.records import Ending
from codescout_jax.episodes.store import read_groups
from codescout_jax.tasks.task import Task
from codescout_jax.training.train import train

STEPS = 20
GROUPS = 2


class SlowEnv:
    """A task's tool takes a log-normal time, with a median of half a second."""

    last_turn_reminder = ""

    def check(self, tasks: Sequence[Task]) -> None:
        """Any task will do."""

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator["_SlowSession"]:
        """One turn, which earns a point for each letter of the reply."""
        yield _SlowSession(task)


class _SlowSession:
    def __init__(self, task: Task) -> None:
        self.messages: list[Message] = [{"role": "user", "content": task.problem_statement}]
        self.tools: list[Tool] = []
        self._seconds = 0.5 * random.Random(task.instance_id).lognormvariate(0, 1)

    async def step(self, reply: Reply) -> Ending:
        await asyncio.sleep(self._seconds)
        self._letters = sum(character.isalpha() for character in reply.content)
        return Ending.FINISHED

    async def grade(self, ending: Ending, turns: int) -> Outcome:
        return Outcome(self._letters)


def run(staleness: int) -> dict[str, Any]:
    """Train with this bound. Gives the steps' time, the tasks trained and the most staleness."""
    with tempfile.TemporaryDirectory() as name:
        tasks = Path(name, "tasks.jsonl")
        task = {"problem_statement": "Go.", "repo": "a/b", "base_commit": "main"}
        rows = [task | {"instance_id": str(number)} for number in range(STEPS * GROUPS)]
        tasks.write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = {
            "run_dir": f"{name}/run",
            "steps": STEPS,
            "model": {"path": "tiny-random"},
            "env": {"kind": "benchmarks.staleness:SlowEnv"},
            "data": {"train": str(tasks)},
            "rollout": {
                "groups_per_step": GROUPS,
                "context": 256,
                "max_new_tokens": 8,
                "max_staleness": staleness,
            },
        }
        lines = train(Config.model_validate(config)).lines
        stored = Path(name).glob("run/episodes/*")
        trained = sorted(group.key for path in stored for group in read_groups(path))
    return {
        "seconds": sum(line["time/step"] for line in lines),
        "check": trained,
        "staleness_max": max(line["policy/staleness_max"] for line in lines),
    }


if __name__ == "__main__":
    workloads.serve({"run": run})

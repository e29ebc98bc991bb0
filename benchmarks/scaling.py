"""Whole RL steps of the tiny model, at ten times the usual size in one way at a time.

The model costs so little that whatever else grows too fast shows.
"""

import json
import random
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from benchmarks import workloads
from codescout_jax.chat.messages import Message, Reply, Tool
from codescout_jax.config.root import Config
from codescout_jax.envs.protocol import Outcome
from codescout_jax.episodes.records import Ending
from codescout_jax.tasks.task import Task
from codescout_jax.training.train import train

USUAL = {"turns": 3, "group_size": 8, "groups": 2, "tasks": 1000}
GROWN = {
    "context": "turns",
    "group_size": "group_size",
    "episodes_at_once": "groups",
    "tasks": "tasks",
}
_TOKENS_A_TURN = 80


class ChatterEnv:
    """Answers each reply with a few letters, until the turns run out."""

    last_turn_reminder = ""

    def check(self, tasks: Sequence[Task]) -> None:
        """Any task will do."""

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator["_Chatter"]:
        """It earns a point for each letter of its replies."""
        yield _Chatter(task)


class _Chatter:
    def __init__(self, task: Task) -> None:
        self.messages: list[Message] = [{"role": "user", "content": task.instance_id}]
        self.tools: list[Tool] = []
        self._letters = 0

    async def step(self, reply: Reply) -> list[Message]:
        self._letters += sum(character.isalpha() for character in reply.content)
        output = random.Random(reply.content).choices(ascii_lowercase, k=32)
        return [{"role": "user", "content": "".join(output)}]

    async def grade(self, ending: Ending, turns: int) -> Outcome:
        return Outcome(self._letters)


def _step_seconds(turns: int, group_size: int, groups: int, tasks: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        task = {"problem_statement": "Go.", "repo": "a/b", "base_commit": "main"}
        rows = [task | {"instance_id": str(number)} for number in range(tasks)]
        Path(name, "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = {
            "run_dir": f"{name}/run",
            "steps": 3,
            "model": {"path": "tiny-random"},
            "env": {"kind": "benchmarks.scaling:ChatterEnv"},
            "data": {"train": f"{name}/tasks.jsonl"},
            "rollout": {
                "groups_per_step": groups,
                "group_size": group_size,
                "max_turns": turns,
                "context": turns * _TOKENS_A_TURN,
                "max_new_tokens": 8,
            },
        }
        lines = train(Config.model_validate(config)).lines
    if any(line["turns/mean"] != turns for line in lines):
        raise RuntimeError("Episodes ended early, so the work did not grow as it should.")
    return float(min(line["time/step"] for line in lines))


def steps() -> dict[str, Any]:
    """The best step of three, as a multiple of that at the usual size."""
    usual = _step_seconds(**USUAL)
    return {
        name: _step_seconds(**USUAL | {size: 10 * USUAL[size]}) / usual
        for name, size in GROWN.items()
    }


if __name__ == "__main__":
    workloads.serve({"steps": steps})

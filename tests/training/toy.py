"""A two-turn game for whole runs, in which only the second turn can earn the reward."""

import asyncio
import json
import os
import re
from contextlib import asynccontextmanager

import jax.numpy as jnp
import yaml

from codescout_jax.envs.protocol import Outcome
from codescout_jax.episodes.records import Ending
from codescout_jax.errors import InfrastructureError
from codescout_jax.learning.losses import grpo
from tests.training.helpers import ROOT


class Game:
    last_turn_reminder = ""

    def __init__(self, delay=0.0, broken=(), sessions=10**9):
        self.delay, self.broken, self.sessions = delay, broken, sessions

    def check(self, tasks):
        pass

    @asynccontextmanager
    async def session(self, task):
        self.sessions -= 1
        if self.sessions < 0:
            raise KeyError("an odd episode")
        if task.instance_id in self.broken:
            raise InfrastructureError("The clone failed.")
        await asyncio.sleep(self.delay * (1 + 20 * task.instance_id.endswith("3")))
        yield Round(task)


class Round:
    tools = ()

    def __init__(self, task):
        self.messages, self.replies = [{"role": "user", "content": task.problem_statement}], []

    async def step(self, reply):
        self.replies.append(reply.content)
        return (
            Ending.FINISHED if self.replies[1:] else [{"role": "tool", "content": "Now capitals!"}]
        )

    async def grade(self, ending, turns):
        return Outcome(len(re.findall("[A-Z0-9]", self.replies[1])) / 4)


def first_turn_only(inputs):
    """The mask bug that CodeScout's reproducers met."""
    return jnp.where(inputs.turn == 0, grpo(inputs), 0)


def write_config(folder, **sections):
    for name, count in (("train", 40), ("validation", 3)):
        rows = [
            {"instance_id": f"{name}-{n}", "problem_statement": f"Go {n}", "repo": f"toy/{name}"}
            for n in range(count)
        ]
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(row | {"base_commit": "main"}) + "\n" for row in rows)
        )
    config = {
        "run_dir": str(folder / "run"),
        "steps": 6,
        "model": {"path": "tiny-random"},
        "data": {name: str(folder / f"{name}.jsonl") for name in ("train", "validation")},
        "env": {"kind": "tests.training.toy:Game"},
        "rollout": {
            "group_size": 8,
            "groups_per_step": 2,
            "context": 128,
            "max_new_tokens": 4,
            "temperature": 0.6,
        },
        "trainer": {"row_tokens": 512},
        "loss": {"kind": "grpo"},
        "optimizer": {"lr": 3e-3},
        "checkpoint": {"every": 2, "keep": 2},
        "validation": {"every": 3},
    }
    (folder / "toy.yaml").write_text(yaml.safe_dump(config | sections))
    return folder / "toy.yaml"


def environment(devices=1, **variables):
    return os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": str(devices), **variables}

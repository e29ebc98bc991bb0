"""A small environment and a scripted engine, for tests of what lies between them."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import numpy as np

from codescout_jax.engines.protocol import Generation
from codescout_jax.envs.protocol import Outcome
from codescout_jax.episodes.records import Ending
from codescout_jax.errors import InfrastructureError
from tests.chat.helpers import TOOLS


class EchoEnv:
    """Answers each tool call with `output`. The first `failures` steps fail, or hang."""

    last_turn_reminder = "Last turn."
    messages = [  # noqa: RUF012
        {"role": "system", "content": "Search."},
        {"role": "user", "content": "Find the bug."},
    ]
    tools = TOOLS

    def __init__(self, output="a.py:1:def f", failures=0, hang=False):
        self.output, self.failures, self.hang = output, failures, hang

    def check(self, tasks):
        pass

    @asynccontextmanager
    async def session(self, task):
        yield self

    async def step(self, reply):
        if self.failures:
            self.failures -= 1
            if self.hang:
                await asyncio.Event().wait()
            raise InfrastructureError("The disk is on fire.")
        return [
            {"role": "tool", "content": self.output} for _ in reply.tool_calls
        ] or Ending.NO_TOOL_CALL

    async def grade(self, ending, turns):
        return Outcome(float(turns))


class ScriptedEngine:
    """Samples the given turns, each a list of ids, in order and then again."""

    max_tokens = 10**6
    caller = nullcontext

    def __init__(self, turns):
        self.turns, self.requests = turns, []

    async def generate(self, request):
        tokens = np.array(
            self.turns[len(self.requests) % len(self.turns)][: request.max_new_tokens], np.int32
        )
        self.requests.append(request)
        finish = "stop" if tokens[-1] in request.stop_ids else "length"
        return Generation(
            tokens, np.full(len(tokens), -1, np.float32), np.zeros(len(tokens), np.int32), finish
        )

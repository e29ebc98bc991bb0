from contextlib import asynccontextmanager
from typing import ClassVar

from codescout_jax.envs.protocol import Outcome
from codescout_jax.episodes.records import Ending


class Echo:
    """Rewards the length of the one reply."""

    last_turn_reminder = ""
    messages: ClassVar = [{"role": "user", "content": "Speak."}]
    tools: ClassVar = []

    def check(self, tasks):
        pass

    @asynccontextmanager
    async def session(self, task):
        yield Echo()

    async def step(self, reply):
        self.said = reply.content
        return Ending.FINISHED

    async def grade(self, ending, turns):
        return Outcome(len(self.said), stats={"words": len(self.said.split())})

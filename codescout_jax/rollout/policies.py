"""What answers the agent loop. A policy object serves one episode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from codescout_jax.chat.messages import Message, Reply, Tool
from codescout_jax.chat.template import Chat
from codescout_jax.config.rollout import Sampling
from codescout_jax.engines.protocol import Engine, Request
from codescout_jax.episodes.records import Call


class ContextFullError(Exception):
    """The conversation has outgrown the context."""


class Policy(Protocol):
    """Writes the assistant's turns of one episode."""

    calls: list[Call]
    """What it sampled so far, if it deals in tokens."""

    async def reply(self, messages: list[Message], tools: list[Tool]) -> Reply:
        """The next turn. Raises ContextFullError if there is no room for it."""


@dataclass(frozen=True)
class EpisodeKey:
    """Identifies an episode to the policy that plays it."""

    group: str
    """Its group's key. A group's requests share a prefix, so they should meet the same cache."""
    seed: tuple[int, ...]
    """Differs between any two episodes of a run, and is the same when one is played again."""


class TokenPolicy:
    """Samples from an engine, and records each call.

    Each prompt is the last prompt, the ids that were sampled, and the new messages. Nothing that
    was sampled is encoded again.
    """

    def __init__(
        self,
        key: EpisodeKey,
        *,
        engine: Engine,
        chat: Chat,
        sampling: Sampling,
        context: int,
        max_new_tokens: int,
    ) -> None:
        self._key = key
        self._engine = engine
        self._chat = chat
        self._sampling = sampling
        self._context = min(context, engine.max_tokens)
        self._max_new_tokens = max_new_tokens
        self._messages_seen = 0
        self.calls: list[Call] = []
        self.cut_replies = 0
        """Replies that `max_new_tokens` ended."""

    async def reply(self, messages: list[Message], tools: list[Tool]) -> Reply:
        """A reply that the context cuts off is recorded before ContextFullError is raised."""
        already_read = 0
        if self.calls:
            last = self.calls[-1]
            already_read = len(last.prompt) + len(last.sampled) - 1
            prompt = self._chat.extend(last.prompt, last.sampled, messages[self._messages_seen :])
        else:
            prompt = self._chat.prompt(messages, tools)
        self._messages_seen = len(messages) + 1  # The loop will append the reply.
        room = self._context - len(prompt)
        if room < 1:
            raise ContextFullError
        random = np.random.default_rng([*self._key.seed, len(self.calls)])
        seed = int(random.integers(2**63))
        limit = min(room, self._max_new_tokens)
        request = Request(
            prompt, limit, self._chat.stop_ids, self._sampling, seed, self._key.group, already_read
        )
        drawn = await self._engine.generate(request)
        text = self._chat.encoder.decode(drawn.tokens)
        self.calls.append(
            Call(prompt, drawn.tokens, drawn.logprobs, drawn.versions, text, drawn.routes)
        )
        if drawn.finish == "length" and limit == room:
            raise ContextFullError
        self.cut_replies += drawn.finish == "length"
        return self._chat.parse(drawn.tokens, tools, prompt)


class ScriptPolicy:
    """A function of the conversation, so it sees only what a model would."""

    def __init__(self, script: Callable[[list[Message]], Reply]) -> None:
        self._script = script
        self.calls: list[Call] = []

    async def reply(self, messages: list[Message], tools: Sequence[Tool]) -> Reply:
        """What the script makes of the messages. No call is recorded."""
        return self._script(messages)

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
    calls: list[Call]
    """What it sampled so far, if it deals in tokens."""

    async def reply(self, messages: list[Message], tools: list[Tool]) -> Reply: ...


@dataclass(frozen=True)
class EpisodeKey:
    """Which episode a policy plays."""

    group: str
    seed: tuple[int, ...]
    """Differs between any two episodes of a run, and is the same when one is played again."""


class TokenPolicy:
    """Token in, token out: each prompt is the last prompt, the ids that were sampled, and the new messages."""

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
        self._key, self._engine, self._chat, self._sampling = key, engine, chat, sampling
        self._context, self._max_new_tokens = min(context, engine.max_tokens), max_new_tokens
        self._messages_seen = 0
        self.calls: list[Call] = []

    async def reply(self, messages: list[Message], tools: list[Tool]) -> Reply:
        if self.calls:
            prompt = self._chat.extend(
                self.calls[-1].prompt, self.calls[-1].sampled, messages[self._messages_seen :]
            )
        else:
            prompt = self._chat.prompt(messages, tools)
        self._messages_seen = len(messages) + 1  # and the reply, which the loop appends
        room = self._context - len(prompt)
        if room < 1:
            raise ContextFullError
        seed = int(np.random.default_rng([*self._key.seed, len(self.calls)]).integers(2**63))
        limit = min(room, self._max_new_tokens)
        drawn = await self._engine.generate(
            Request(
                prompt, limit, self._chat.stop_ids, self._sampling, seed, affinity=self._key.group
            )
        )
        text = self._chat.encoder.decode(drawn.tokens)
        self.calls.append(Call(prompt, drawn.tokens, drawn.logprobs, drawn.versions, text))
        if drawn.finish == "length" and limit == room:
            raise ContextFullError
        return self._chat.parse(drawn.tokens, tools)


class ScriptPolicy:
    """A function of the conversation, so it sees only what a model would."""

    def __init__(self, script: Callable[[list[Message]], Reply]) -> None:
        self._script = script
        self.calls: list[Call] = []

    async def reply(self, messages: list[Message], tools: Sequence[Tool]) -> Reply:
        return self._script(messages)

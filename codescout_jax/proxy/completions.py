"""Answer a chat request from the engine, and record it."""

import asyncio
import logging
import secrets
from bisect import bisect_left
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from codescout_jax.chat.messages import Reply
from codescout_jax.chat.template import Chat
from codescout_jax.config.rollout import Sampling
from codescout_jax.engines.protocol import Engine, Generation, Request
from codescout_jax.episodes.records import Call, Ids
from codescout_jax.errors import InfrastructureError
from codescout_jax.proxy import calls
from codescout_jax.proxy.prompts import Rendering, render
from codescout_jax.proxy.replies import cut_at_stop, settled_reply, whole_reply
from codescout_jax.proxy.setup import ProxySetup
from codescout_jax.proxy.store import Store, used_bytes
from codescout_jax.proxy.wire import ChatRequest, RefusalError

logger = logging.getLogger(__name__)

_FIRST_PIECE, _LARGEST_PIECE = 8, 256
"""A stream is drawn in pieces that double. Each finds the last in the engine's prefix cache."""


@dataclass
class AttemptCalls:
    """What the trainer wants to know of the calls of an agent that it launched."""

    held_out: Sampling | None = None
    """For validation: its calls are sampled like this, and kept here instead of in the store."""
    calls: list[Call] = field(default_factory=list)
    answered: int = 0
    failure: str | None = None


@dataclass(frozen=True, eq=False)
class Admitted:
    receipt: str
    request: ChatRequest
    tags: list[str]
    rendering: Rendering
    prompt: Ids
    attempt: AttemptCalls


@dataclass(frozen=True)
class Answer:
    reply: Reply
    finish_reason: str
    tokens: int


class Completions:
    def __init__(self, setup: ProxySetup, chat: Chat, engine: Engine, store: Store) -> None:
        self._setup, self._chat, self._engine, self._store = setup, chat, engine, store
        self._helper_tags = set(setup.env.helper_tags)
        self.context = min(setup.rollout.context, engine.max_tokens)
        self.attempts: dict[str, AttemptCalls] = {}
        """By the tag that the calls carry."""
        self.ignored: Counter[str] = Counter()
        self.generating = 0
        self.failure: Exception | None = None
        """What broke the engine for good."""

    async def admit(self, request: ChatRequest, tags: list[str]) -> Admitted:
        """Everything that can refuse a request, so that a stream's status line is still free to say so."""
        attempt = next((self.attempts[tag] for tag in tags if tag in self.attempts), AttemptCalls())
        if await self._store.run(used_bytes) > self._setup.proxy.max_storage_gb * 2**30:
            attempt.failure = (
                "The recorded calls fill proxy.max_storage_gb. Room is freed as they are reported, trained and "
                "checkpointed. Or restart the run with a higher cap."
            )
            raise RefusalError(507, "storage_full", attempt.failure)
        rendering = await asyncio.to_thread(render, self._chat, request, self.context)
        spellings = await self._store.run(calls.spellings, calls.chain_keys(rendering.turns), tags)
        prompt = rendering.prompt(spellings, self.context)
        for name in request.ignored:
            if not self.ignored[name]:
                logger.info(
                    "A client set `%s`, which is ignored: the run's own sampling settings apply.",
                    name,
                )
            self.ignored[name] += 1
        return Admitted(
            f"chatcmpl-{secrets.token_hex(16)}", request, tags, rendering, prompt, attempt
        )

    async def answer(
        self, job: Admitted, show: Callable[[Reply], Awaitable[None]] | None = None
    ) -> Answer:
        """Returns once the call is on disk. `show` is given the reply so far, from time to time."""
        pieces: list[Generation] = []
        self.generating += 1
        try:
            await self._draw(job, pieces, show)
        except (asyncio.CancelledError, ConnectionError):
            await self._record_lost(job, pieces, "disconnected")
            raise
        except InfrastructureError as error:
            job.attempt.failure = str(error)
            await self._record_lost(job, pieces, "infrastructure")
            raise
        finally:
            self.generating -= 1

        drawn, stops = _tokens(pieces), job.request.stop
        text, stopped = cut_at_stop(self._text(drawn), stops)
        kept = len(drawn)
        if stopped:
            kept = bisect_left(
                range(kept), True, key=lambda size: cut_at_stop(self._text(drawn[:size]), stops)[1]
            )
        logprobs = np.concatenate([piece.logprobs for piece in pieces])[:kept]
        versions = np.concatenate([piece.versions for piece in pieces])[:kept]
        await self._record(
            job, Call(job.prompt, drawn[:kept], logprobs, versions), len(drawn) - kept
        )

        tools = job.rendering.tools if job.request.tool_choice != "none" else []
        reply = whole_reply(
            text,
            job.rendering.thinking,
            partial(self._chat.parse_text, tools=tools) if tools else None,
        )
        ended = stopped or pieces[-1].finish == "stop"
        return Answer(
            reply, "length" if not ended else "tool_calls" if reply.tool_calls else "stop", kept
        )

    async def _draw(
        self,
        job: Admitted,
        pieces: list[Generation],
        show: Callable[[Reply], Awaitable[None]] | None,
    ) -> None:
        request, settings = job.request, self._setup.rollout
        sampling = job.attempt.held_out or Sampling(temperature=settings.temperature)
        asked = request.max_completion_tokens or request.max_tokens or settings.max_new_tokens
        left = min(asked, settings.max_new_tokens, self.context - len(job.prompt))
        size = _FIRST_PIECE if show or request.stop else left
        # The first two turns tell tasks apart, and stay the same until the history is compacted.
        affinity = calls.chain_keys(job.rendering.turns[:2] or [job.rendering.header])[-1].hex()
        while True:
            prompt = np.concatenate([job.prompt, _tokens(pieces)])
            piece = Request(
                prompt,
                min(size, left),
                self._chat.stop_ids,
                sampling,
                secrets.randbits(63),
                affinity,
            )
            pieces.append(await self._generate(piece))
            left, size = left - len(pieces[-1].tokens), min(2 * size, _LARGEST_PIECE)
            text = self._text(_tokens(pieces))
            if pieces[-1].finish == "stop" or not left or cut_at_stop(text, request.stop)[1]:
                return
            if show:
                await show(settled_reply(text, job.rendering.thinking, request.stop))

    async def _generate(self, request: Request) -> Generation:
        try:
            return await self._engine.generate(request)
        except InfrastructureError:
            raise
        except Exception as error:
            # The request was sound, so the engine is not. Waiting for reports would be waiting for ever.
            self.failure = error
            raise InfrastructureError(f"The run is stopping: {error}") from error

    async def _record(self, job: Admitted, call: Call, overrun: int) -> None:
        if job.attempt.held_out:
            job.attempt.calls.append(call)
        elif self._helper_tags.intersection(job.tags):
            await self._store.run(
                calls.record_dropped, job.receipt, job.tags, len(call.sampled) + overrun, "helper"
            )
        else:
            turn = job.rendering.answered(self._chat, call.sampled)
            await self._store.run(calls.record, job.receipt, job.tags, call, overrun, *turn)
        job.attempt.answered += 1

    async def _record_lost(self, job: Admitted, pieces: list[Generation], reason: str) -> None:
        if not job.attempt.held_out:
            await self._store.run(
                calls.record_dropped, job.receipt, job.tags, len(_tokens(pieces)), reason
            )

    def _text(self, tokens: Ids) -> str:
        return self._chat.encoder.decode(
            tokens[:-1] if len(tokens) and tokens[-1] in self._chat.stop_ids else tokens
        )


def _tokens(pieces: list[Generation]) -> Ids:
    return np.concatenate([np.zeros(0, np.int32), *(piece.tokens for piece in pieces)])

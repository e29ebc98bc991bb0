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
from codescout_jax.proxy.prompts import Renderer, Rendering
from codescout_jax.proxy.replies import cut_at_stop, partial_reply, whole_reply
from codescout_jax.proxy.setup import ProxySetup
from codescout_jax.proxy.store import Store, used_bytes
from codescout_jax.proxy.wire import ChatRequest, RefusalError, TooLongError

logger = logging.getLogger(__name__)

# A stream is drawn in pieces that double. Each finds the last in the engine's prefix cache.
_FIRST_PIECE = 8
_LARGEST_PIECE = 256


@dataclass
class AttemptCalls:
    """How the calls went in one attempt by an agent that the trainer launched."""

    validation_sampling: Sampling | None = None
    """Set for a validation episode, whose calls are sampled like this and are not stored."""
    validation_calls: list[Call] = field(default_factory=list)
    answered: int = 0
    """How many calls got a reply."""
    failure: str | None = None
    """Why the proxy failed a call, if it did. The attempt is then not graded."""


@dataclass(frozen=True, eq=False)
class Admitted:
    """A request that has passed every check, with its prompt and the receipt that it will have."""

    receipt: str
    request: ChatRequest
    tags: list[str]
    rendering: Rendering
    prompt: Ids
    attempt_calls: AttemptCalls


@dataclass(frozen=True)
class Answer:
    """What the client is told: the reply, why it ended, and how many tokens it has."""

    reply: Reply
    finish_reason: str
    tokens: int
    stop: str | None = None
    """The stop string that ended it, if one did."""


class Completions:
    """Samples the replies to chat requests, and records each call before it is answered."""

    def __init__(self, setup: ProxySetup, chat: Chat, engine: Engine, store: Store) -> None:
        self._setup = setup
        self._chat = chat
        self._engine = engine
        self._store = store
        self._helper_tags = set(setup.env.helper_tags)
        self.context = min(setup.rollout.context, engine.max_tokens)
        self._renderer = Renderer(chat, self.context)
        self.calls_by_attempt: dict[str, AttemptCalls] = {}
        """The launched attempts in progress, by the tag that their calls carry."""
        self.ignored: Counter[str] = Counter()
        self.generating = 0
        self.failure: Exception | None = None
        """What broke the engine for good."""

    async def admit(self, request: ChatRequest, tags: list[str], receipt: str) -> Admitted:
        """Make every check that can refuse a request, before a stream has sent its status line."""
        attempt_calls = self._attempt_calls(tags)
        if await self._store.run(used_bytes) > self._setup.proxy.max_storage_gb * 2**30:
            attempt_calls.failure = (
                "The recorded calls fill proxy.max_storage_gb. Room is freed as they are reported, "
                "trained and checkpointed. Or restart the run with a higher cap."
            )
            raise RefusalError(507, "storage_full", attempt_calls.failure)
        rendering = await asyncio.to_thread(self._renderer.render, request)
        spellings = await self._store.run(calls.spellings, rendering.keys, tags)
        prompt = rendering.prompt(spellings, self.context)
        for name in request.ignored:
            if not self.ignored[name]:
                logger.info(
                    "A client set `%s`, which is ignored: the run's own settings apply.",
                    ascii(name)[1:-1],
                )
            self.ignored[name] += 1
        return Admitted(receipt, request, tags, rendering, prompt, attempt_calls)

    async def count(self, request: ChatRequest) -> int:
        """The tokens of its prompt. Nothing is sampled or recorded."""
        try:
            rendering = await asyncio.to_thread(self._renderer.render, request)
        except TooLongError as error:
            return error.tokens
        return sum(map(len, rendering.turns)) + len(rendering.header)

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
            job.attempt_calls.failure = str(error)
            await self._record_lost(job, pieces, "infrastructure")
            raise
        finally:
            self.generating -= 1

        drawn = _tokens(pieces)
        text, stopped = cut_at_stop(self._text(drawn), job.request.stop)
        kept = self._tokens_through_stop(drawn, job.request.stop) if stopped else len(drawn)
        logprobs = np.concatenate([piece.logprobs for piece in pieces])[:kept]
        versions = np.concatenate([piece.versions for piece in pieces])[:kept]
        call = Call(job.prompt, drawn[:kept], logprobs, versions)
        await self._record(job, call, overrun=len(drawn) - kept)

        tools = job.rendering.tools if job.request.choice != "none" else []
        read_calls = partial(self._chat.parse_text, tools=tools) if tools else None
        reply = whole_reply(text, job.rendering.thinking, read_calls)
        ended = stopped or pieces[-1].finish == "stop"
        if not ended:
            return Answer(reply, "length", kept)
        if not reply.tool_calls:
            rest = self._text(drawn)[len(text) :]
            return Answer(
                reply, "stop", kept, next(filter(rest.startswith, job.request.stop), None)
            )
        return Answer(reply, "function_call" if job.request.is_older_form else "tool_calls", kept)

    def _attempt_calls(self, tags: list[str]) -> AttemptCalls:
        """Those of the launched attempt that a tag names. An outside agent's are read by no one."""
        for tag in tags:
            if tag in self.calls_by_attempt:
                return self.calls_by_attempt[tag]
        return AttemptCalls()

    def _tokens_through_stop(self, drawn: Ids, stops: list[str]) -> int:
        """The fewest tokens whose text holds a whole stop string."""

        def has_stop(size: int) -> bool:
            return cut_at_stop(self._text(drawn[:size]), stops)[1]

        return bisect_left(range(len(drawn)), True, key=has_stop)

    async def _draw(
        self,
        job: Admitted,
        pieces: list[Generation],
        show: Callable[[Reply], Awaitable[None]] | None,
    ) -> None:
        """Sample into `pieces`, so that the caller can count them even if this is cancelled."""
        request = job.request
        settings = self._setup.rollout
        training_sampling = Sampling(temperature=settings.temperature)
        sampling = job.attempt_calls.validation_sampling or training_sampling
        asked = request.max_completion_tokens or request.max_tokens or settings.max_new_tokens
        left = min(asked, settings.max_new_tokens, self.context - len(job.prompt))
        size = _FIRST_PIECE if show or request.stop else left
        # The first two turns tell tasks apart, and stay the same until the history is compacted.
        opening = job.rendering.turns[:2] or [job.rendering.header]
        affinity = calls.chain_keys(opening)[-1].hex()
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
            left -= len(pieces[-1].tokens)
            size = min(2 * size, _LARGEST_PIECE)
            text = self._text(_tokens(pieces))
            if pieces[-1].finish == "stop" or not left or cut_at_stop(text, request.stop)[1]:
                return
            if show:
                has_tools = bool(job.rendering.tools)
                await show(partial_reply(text, job.rendering.thinking, request.stop, has_tools))

    async def _generate(self, request: Request) -> Generation:
        try:
            return await self._engine.generate(request)
        except InfrastructureError:
            raise
        except Exception as error:
            # The request passed its checks, so the engine is broken. The trainer must hear of it,
            # or it would wait for reports for ever.
            self.failure = error
            raise InfrastructureError(f"The run is stopping: {error}") from error

    async def _record(self, job: Admitted, call: Call, overrun: int) -> None:
        if job.attempt_calls.validation_sampling:
            job.attempt_calls.validation_calls.append(call)
        elif self._helper_tags.intersection(job.tags):
            tokens = len(call.sampled) + overrun
            await self._store.run(calls.record_dropped, job.receipt, job.tags, tokens, "helper")
        else:
            key, turn = job.rendering.answered(self._chat, call.sampled)
            await self._store.run(calls.record, job.receipt, job.tags, call, overrun, key, turn)
        job.attempt_calls.answered += 1

    async def _record_lost(self, job: Admitted, pieces: list[Generation], reason: str) -> None:
        if not job.attempt_calls.validation_sampling:
            tokens = len(_tokens(pieces))
            await self._store.run(calls.record_dropped, job.receipt, job.tags, tokens, reason)

    def _text(self, tokens: Ids) -> str:
        return self._chat.encoder.decode(self._chat.without_stop(tokens))


def _tokens(pieces: list[Generation]) -> Ids:
    return np.concatenate([np.zeros(0, np.int32), *(piece.tokens for piece in pieces)])

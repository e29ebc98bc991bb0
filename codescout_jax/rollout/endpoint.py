"""A policy that asks an OpenAI-compatible chat endpoint. With no token ids, it records no calls."""

import json
import os
import re
from typing import Any

import aiohttp
import numpy as np
from pydantic import BaseModel, Field, ValidationError
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_attempt

from codescout_jax.chat.call_formats import any_format
from codescout_jax.chat.messages import Message, Reply, Tool, ToolCall
from codescout_jax.chat.schemas import STRICT_JSON
from codescout_jax.chat.tool_calls import parse_reply
from codescout_jax.config.evaluation import ENDPOINT_KEY
from codescout_jax.config.rollout import Sampling
from codescout_jax.episodes.records import Call
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.rollout.policies import ContextFullError, EpisodeKey

_ATTEMPTS = 5
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60.0
# The protocol has no status for a prompt that is too long, and each server has its own words.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|(prompt|input) is too long|maximum (model|allowed) length",
    re.I,
)
_LIMIT_TOO_HIGH = re.compile(r"max_(completion_)?tokens\W* is too large")


class _Function(BaseModel):
    name: str
    arguments: Any = None


class _WireCall(BaseModel):
    id: str | None = None
    function: _Function


class _WireMessage(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """vLLM's and OpenRouter's name for the same."""
    tool_calls: list[_WireCall] | None = None


class _Choice(BaseModel):
    message: _WireMessage
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class _LimitError(InfrastructureError):
    """The server allows fewer new tokens than were asked for."""


class _TransientError(InfrastructureError):
    """The same request may succeed later. `seconds` is how long the server asked us to wait."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.seconds = float(retry_after) if retry_after.isdecimal() else 0.0


class Endpoint:
    """A server, and the fields that every request to it has. It lives on one event loop."""

    def __init__(self, url: str, model: str, fields: dict[str, Any]) -> None:
        self._url = f"{url}/chat/completions"
        self._fields = {"model": model, **fields}
        self._key = os.environ.get(ENDPOINT_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CodeScoutError(f"{ENDPOINT_KEY} holds characters that no key has. Set it again.")

    async def start(self) -> None:
        """Open the pool of connections, on the loop that will use it."""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=30),  # The episode has its own deadline.
            # A company's HTTP proxy is meant for outside hosts, not for a local server.
            trust_env=self._url.startswith("https:"),
        )

    async def close(self) -> None:
        """Close the connections. `start` may be called again."""
        await self._session.close()

    async def complete(self, request: dict[str, Any]) -> _Completion:
        """Post a request without its None fields, and try again after a transient failure."""
        fields = request | self._fields
        body = {name: value for name, value in fields.items() if value is not None}
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_TransientError),
            stop=stop_after_attempt(_ATTEMPTS),
            wait=_wait,
            reraise=True,
        )
        return await retrying(self._post, body)

    async def _post(self, body: dict[str, Any]) -> _Completion:
        try:
            async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _TransientError(
                f"{self._url} gave no answer ({error}). Check eval.endpoint and the server."
            ) from error
        redacted = text.replace(self._key, "[key]") if self._key else text
        quoted = " ".join(redacted[:300].split())
        problem = f"{self._url} answered {response.status}: {quoted}"
        if response.status == 200:
            try:
                return _Completion.model_validate(json.loads(text))
            except (ValueError, ValidationError):
                raise _TransientError(f"{problem}, which is no chat completion.") from None
        if response.status in (400, 413, 422):  # Only this request is bad: others can go on.
            if _LIMIT_TOO_HIGH.search(text):
                raise _LimitError(problem)
            if _TOO_LONG.search(text):
                raise ContextFullError
            raise InfrastructureError(problem)
        if response.status in (408, 409, 429) or response.status >= 500:
            raise _TransientError(problem, response.headers.get("Retry-After", ""))
        if response.status in (401, 403):
            raise CodeScoutError(f"{problem} Put its key in {ENDPOINT_KEY}.")
        raise CodeScoutError(
            f"{problem} Check eval.endpoint, which often ends in /v1, and the name in model.path."
        )


def _wait(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.seconds if isinstance(error, _TransientError) else 0.0
    backoff = _FIRST_WAIT_SECONDS * 2 ** (state.attempt_number - 1)
    return min(max(asked, backoff), _LONGEST_WAIT_SECONDS)


class EndpointPolicy:
    """Plays one episode through an endpoint, and keeps its history as the protocol spells it."""

    def __init__(
        self,
        key: EpisodeKey,
        *,
        endpoint: Endpoint,
        sampling: Sampling,
        context: int,
        max_new_tokens: int,
    ) -> None:
        self._key = key
        self._endpoint = endpoint
        self._sampling = sampling
        self._context = context
        self._max_new_tokens = max_new_tokens
        self._history: list[Message] = []
        self._unanswered: list[str] = []  # The ids of the tool calls that have no result yet.
        self.calls: list[Call] = []
        self.usage: list[tuple[int, int] | None] = []
        """The prompt and sampled tokens of each request, if the server told."""
        self.cut_replies = 0
        """Replies that the server ended for their length."""

    async def reply(self, messages: list[Message], tools: list[Tool]) -> Reply:
        """Raises ContextFullError beyond `context`, even if the server has more room."""
        for message in messages[len(self._history) :]:
            if message["role"] == "tool" and self._unanswered:
                message = message | {"tool_call_id": self._unanswered.pop(0)}
            self._history.append(message)
        random = np.random.default_rng([*self._key.seed, len(self.usage)])
        seed = int(random.integers(2**31))
        request = {
            "messages": self._history,
            "tools": tools or None,
            "seed": seed,
            **self._sampling.model_dump(),
        }
        limited = request | {"max_tokens": self._max_new_tokens}
        try:
            completion = await self._endpoint.complete(limited)
        except (ContextFullError, _LimitError):
            # A prompt that fits is refused too, if max_tokens won't fit after it.
            completion = await self._endpoint.complete(request)

        choice = completion.choices[0]
        usage = completion.usage
        if choice.finish_reason in ("abort", "error"):
            raise InfrastructureError(
                f"The endpoint broke off a reply (finish_reason: {choice.finish_reason})."
            )
        self.usage.append((usage.prompt_tokens, usage.completion_tokens) if usage else None)
        if usage and usage.prompt_tokens + usage.completion_tokens > self._context:
            raise ContextFullError
        self.cut_replies += choice.finish_reason == "length"
        return self._read(choice.message, tools)

    def _read(self, message: _WireMessage, tools: list[Tool]) -> Reply:
        """The message as a reply, which is also added to the history.

        A server without a tool parser leaves the calls in the text. They are read as our own
        engines' are.
        """
        wire = message.model_dump(exclude={"tool_calls", "reasoning"}, exclude_none=True)
        wire = {"role": "assistant", "content": "", **wire}
        reasoning = message.reasoning_content or message.reasoning
        thinking = False if reasoning else None  # The server has split it off, or we must guess.
        reply = parse_reply(message.content or "", any_format, tools, thinking)
        calls = reply.tool_calls
        if message.tool_calls:
            calls = tuple(_read_call(call.function) for call in message.tool_calls)
        self._unanswered = [f"call_{len(self.usage)}_{index}" for index in range(len(calls))]
        if message.tool_calls:
            self._unanswered = [
                call.id or own
                for call, own in zip(message.tool_calls, self._unanswered, strict=True)
            ]
            # Arguments are written again, because servers refuse a history that holds broken JSON,
            # even their own model's.
            wire["tool_calls"] = [
                {
                    "id": id_,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
                }
                for id_, call in zip(self._unanswered, calls, strict=True)
            ]
        self._history.append(wire)
        return Reply(reply.content, calls, reasoning or reply.reasoning, reply.trailing)


def _read_call(function: _Function) -> ToolCall:
    arguments = function.arguments or {}
    try:
        arguments = STRICT_JSON.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        return ToolCall(function.name, {}, f"The arguments are not valid JSON: {error}.")
    if not isinstance(arguments, dict):
        return ToolCall(function.name, {}, 'The "arguments" must be a JSON object.')
    return ToolCall(function.name, arguments)

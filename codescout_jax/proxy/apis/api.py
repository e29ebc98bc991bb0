"""What the server asks of an API, and the stream of events that they all send."""

import asyncio
import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from aiohttp import web

from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.proxy.completions import Admitted, Answer
from codescout_jax.proxy.wire import ChatRequest, RefusalError

RECEIPT_HEADER = "X-CodeScout-Receipt"
KEEP_ALIVE_SECONDS = 10.0

Json = dict[str, Any]


class Exchange(ABC):
    """One request, and its answer: whole, or as server-sent events.

    There are no frames of our own, which gateways would strip.
    """

    receipt_prefix: ClassVar[str]
    request: ChatRequest

    def __init__(self, body: Json) -> None:
        """Raises RefusalError for a body that is wrong."""
        self.request = self._read(body)
        self._sent = {"reasoning": 0, "content": 0}

    @staticmethod
    def error_body(refusal: RefusalError) -> Json:
        """In this API's shape."""
        return refusal.body

    def refuses_in_stream(self, refusal: RefusalError) -> bool:
        """Whether a client that streams expects this refusal as an event, and not as a status."""
        return False

    @abstractmethod
    def whole(self, job: Admitted, answer: Answer) -> Json:
        """For a request that does not stream."""

    async def open(self, request: web.Request, receipt: str) -> None:
        """Send the status line and the headers."""
        self.receipt = receipt
        headers = {
            "Content-Type": "text/event-stream",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
        self.response = web.StreamResponse(headers=headers | {RECEIPT_HEADER: receipt})
        await self.response.prepare(request)

    async def keep_alive(self) -> None:
        """So that a client does not give up on a long queue, prompt or tool call."""
        try:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await self._ping()
        except ConnectionError:
            return  # The handler meets the same disconnect, and accounts for it.

    @abstractmethod
    async def begin(self, job: Admitted) -> None:
        """Send what comes before any text."""

    async def show(self, reply: Reply) -> None:
        """Send the reasoning and content of `reply` that the client does not have yet."""
        for kind, text in (("reasoning", reply.reasoning or ""), ("content", reply.content)):
            new = text[self._sent[kind] :]
            if new:
                self._sent[kind] = len(text)
                await self._text(kind, new)

    @abstractmethod
    async def finish(self, job: Admitted, answer: Answer) -> None:
        """After all the text has been shown, send the tool calls and the ending."""

    @abstractmethod
    async def fail(self, refusal: RefusalError) -> None:
        """End the stream with an error."""

    @abstractmethod
    def _read(self, body: Json) -> ChatRequest: ...

    @abstractmethod
    async def _text(self, kind: str, new: str) -> None:
        """`kind` is `reasoning` or `content`."""

    async def _ping(self) -> None:
        await self.response.write(b": working\n\n")

    async def _send(self, event: Json) -> None:
        name = f"event: {event['type']}\n" if "type" in event else ""
        await self.response.write(f"{name}data: {json.dumps(event)}\n\n".encode())


def call_id(prefix: str, receipt: str, index: int) -> str:
    """Of a reply's tool call."""
    return f"{prefix}_{receipt[-20:]}_{index}"


def arguments_text(call: ToolCall) -> str:
    """As JSON."""
    return json.dumps(call.arguments, ensure_ascii=False)


def placeholder(kind: str, unused: list[str]) -> str:
    """For a tool's image or file. The model asked for it, so a refusal would end its session."""
    unused.append(f"tool results: {kind:.40}")
    return f"[{kind:.40} left out: only text can be shown]"


def not_text(place: str, kind: object) -> RefusalError:
    """For an image, a file, or anything else that the model can't be shown."""
    message = f"{place} has a part of type {kind!r:.40}. Only text and tool calls are supported."
    return RefusalError(400, "invalid_messages", message, place)


def as_parts(content: object) -> object:
    """Clients may send a plain string in place of a list of parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []

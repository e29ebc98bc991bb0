"""Answers in OpenAI's shapes: one JSON object, or a stream of events."""

import asyncio
import json
import time
from typing import Any

from aiohttp import web

from codescout_jax.chat.messages import Reply
from codescout_jax.proxy.completions import Admitted, Answer

RECEIPT_HEADER = "X-CodeScout-Receipt"
KEEP_ALIVE_SECONDS = 10.0


def completion(job: Admitted, answer: Answer) -> web.Response:
    """The whole answer as one JSON object, for a request that does not stream."""
    reply = answer.reply
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message |= {"content": reply.content or None, **_call_fields(job, reply)}
    choice = {
        "index": 0,
        "message": message,
        "logprobs": None,
        "finish_reason": answer.finish_reason,
    }
    body = _envelope(job, "chat.completion") | {"choices": [choice], "usage": _usage(job, answer)}
    return web.json_response(body, headers={RECEIPT_HEADER: job.receipt})


class EventStream:
    """An answer as server-sent events.

    Every chunk's id is the receipt. There are no frames of our own, which gateways would strip.
    """

    def __init__(self, job: Admitted) -> None:
        self._job = job
        self._envelope = _envelope(job, "chat.completion.chunk")
        self._sent = {"reasoning_content": 0, "content": 0}
        headers = {
            "Content-Type": "text/event-stream",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
        self.response = web.StreamResponse(headers=headers | {RECEIPT_HEADER: job.receipt})

    async def open(self, request: web.Request) -> None:
        """Send the status line, the headers and the first, empty chunk."""
        await self.response.prepare(request)
        await self._delta({"role": "assistant", "content": ""})

    async def keep_alive(self) -> None:
        """Send comments, so that a client does not give up on a long queue, prompt or tool call."""
        try:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await self.response.write(b": working\n\n")
        except ConnectionError:
            return  # The handler meets the same disconnect, and accounts for it.

    async def show(self, reply: Reply) -> None:
        """Send the reasoning and content of `reply` that the client does not have yet."""
        texts = {"reasoning_content": reply.reasoning or "", "content": reply.content}
        for name, text in texts.items():
            new = text[self._sent[name] :]
            if new:
                self._sent[name] = len(text)
                await self._delta({name: new})

    async def finish(self, answer: Answer) -> None:
        """Send the rest of the text, the tool calls, the finish reason, and the usage if asked."""
        await self.show(answer.reply)
        fields = _call_fields(self._job, answer.reply)
        if "function_call" in fields:
            await self._delta({"function_call": fields["function_call"]})
        for index, call in enumerate(fields.get("tool_calls", ())):
            await self._delta({"tool_calls": [{"index": index, **call}]})
        await self._delta({}, answer.finish_reason)
        options = self._job.request.stream_options
        if options and options.include_usage:
            await self.send(self._envelope | {"choices": [], "usage": _usage(self._job, answer)})
        await self.response.write(b"data: [DONE]\n\n")

    async def send(self, event: dict[str, Any]) -> None:
        """Write one event, which may also be an error."""
        await self.response.write(f"data: {json.dumps(event)}\n\n".encode())

    async def _delta(self, delta: dict[str, Any], finish_reason: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        await self.send(self._envelope | {"choices": [choice]})


def _envelope(job: Admitted, kind: str) -> dict[str, Any]:
    return {
        "id": job.receipt,
        "object": kind,
        "created": int(time.time()),
        "model": job.request.model,
    }


def _call_fields(job: Admitted, reply: Reply) -> dict[str, Any]:
    """The older form has room for one call. So that none is lost, several also go in the newer."""
    calls = _tool_calls(job, reply)
    if not calls or not job.request.is_older_form:
        return {"tool_calls": calls}
    first = {"function_call": calls[0]["function"]}
    return first if len(calls) == 1 else first | {"tool_calls": calls}


def _tool_calls(job: Admitted, reply: Reply) -> list[dict[str, Any]]:
    return [
        {
            "id": f"call_{job.receipt[-20:]}_{index}",
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            },
        }
        for index, call in enumerate(reply.tool_calls)
    ]


def _usage(job: Admitted, answer: Answer) -> dict[str, int]:
    prompt = len(job.prompt)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": answer.tokens,
        "total_tokens": prompt + answer.tokens,
    }

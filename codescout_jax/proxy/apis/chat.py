"""OpenAI's Chat Completions."""

import time
from typing import Any

from codescout_jax.chat.messages import Reply
from codescout_jax.proxy.apis.api import Exchange, Json, arguments_text, call_id
from codescout_jax.proxy.completions import Admitted, Answer
from codescout_jax.proxy.wire import ChatRequest, RefusalError, checked


class ChatExchange(Exchange):
    """Every chunk's id is the receipt."""

    receipt_prefix = "chatcmpl-"

    def _read(self, body: Json) -> ChatRequest:
        return checked(ChatRequest, body)

    def whole(self, job: Admitted, answer: Answer) -> Json:
        """A `chat.completion`."""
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
        fields = {"choices": [choice], "usage": _usage(job, answer)}
        return _envelope(job, "chat.completion") | fields

    async def begin(self, job: Admitted) -> None:
        """The first, empty chunk."""
        self._envelope = _envelope(job, "chat.completion.chunk")
        await self._delta({"role": "assistant", "content": ""})

    async def finish(self, job: Admitted, answer: Answer) -> None:
        """The tool calls, the finish reason, and the usage if it was asked for."""
        fields = _call_fields(job, answer.reply)
        if "function_call" in fields:
            await self._delta({"function_call": fields["function_call"]})
        for index, call in enumerate(fields.get("tool_calls", ())):
            await self._delta({"tool_calls": [{"index": index, **call}]})
        await self._delta({}, answer.finish_reason)
        options = self.request.stream_options
        if options and options.include_usage:
            await self._send(self._envelope | {"choices": [], "usage": _usage(job, answer)})
        await self.response.write(b"data: [DONE]\n\n")

    async def fail(self, refusal: RefusalError) -> None:
        """The usual body, as an event."""
        await self._send(refusal.body)

    async def _text(self, kind: str, new: str) -> None:
        await self._delta({"reasoning_content" if kind == "reasoning" else "content": new})

    async def _delta(self, delta: Json, finish_reason: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        await self._send(self._envelope | {"choices": [choice]})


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
            "id": call_id("call", job.receipt, index),
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_text(call)},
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

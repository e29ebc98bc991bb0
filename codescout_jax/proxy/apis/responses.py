"""OpenAI's Responses. No response is kept for a later request to name."""

import time
from itertools import count

from codescout_jax.chat.messages import ToolCall
from codescout_jax.proxy.apis.api import Exchange, Json, arguments_text, call_id
from codescout_jax.proxy.apis.responses_input import read_request
from codescout_jax.proxy.completions import Admitted, Answer
from codescout_jax.proxy.wire import ChatRequest, RefusalError, TooLongError


class ResponsesExchange(Exchange):
    """The response's id is the receipt."""

    receipt_prefix = "resp_"

    def _read(self, body: Json) -> ChatRequest:
        request, self._offered = read_request(body)
        self._body = body
        self._created = int(time.time())
        self._numbers = count()
        self._texts: dict[str, str] = {}  # By kind, in the order of their items.
        return request

    def refuses_in_stream(self, refusal: RefusalError) -> bool:
        """Codex knows a full context only from a failed response."""
        return bool(self.request.stream) and isinstance(refusal, TooLongError)

    def whole(self, job: Admitted, answer: Answer) -> Json:
        """A `response`."""
        reply = answer.reply
        texts = {"reasoning": reply.reasoning, "content": reply.content}
        output = [_text_item(job.receipt, kind, text) for kind, text in texts.items() if text]
        output += [self._call_item(job.receipt, *call) for call in enumerate(reply.tool_calls)]
        is_cut = answer.finish_reason == "length"
        return self._response(job.receipt, "incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": {
                "input_tokens": len(job.prompt),
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": len(job.prompt) + answer.tokens,
            },
        }

    async def begin(self, job: Admitted) -> None:
        """The response, with no output yet."""
        for name in ("created", "in_progress"):
            await self._event(name, response=self._response(job.receipt, "in_progress"))

    async def finish(self, job: Admitted, answer: Answer) -> None:
        """Each tool call as an item, and then the whole response."""
        await self._end_text()
        response = self.whole(job, answer)
        for index, item in enumerate(response["output"][len(self._texts) :], len(self._texts)):
            field = "arguments" if item["type"] == "function_call" else "input"
            empty = item | {field: "", "status": "in_progress"}
            place = {"output_index": index, "item_id": item["id"]}
            await self._event("output_item.added", output_index=index, item=empty)
            await self._event(f"{item['type']}_{field}.delta", **place, delta=item[field])
            done = {field: item[field], "name": item["name"]}
            await self._event(f"{item['type']}_{field}.done", **place, **done)
            await self._event("output_item.done", output_index=index, item=item)
        await self._event(response["status"], response=response)

    async def fail(self, refusal: RefusalError) -> None:
        """An `error` event, and the response as failed."""
        error = refusal.body["error"]
        if isinstance(refusal, TooLongError):  # It was refused before `begin`.
            await self._event("created", response=self._response(self.receipt, "in_progress"))
        number = {"sequence_number": next(self._numbers)}
        await self._send(error | number | {"type": "error", "error": error})
        reason = {"code": error["code"], "message": error["message"]}
        await self._event(
            "failed", response=self._response(self.receipt, "failed") | {"error": reason}
        )

    async def _text(self, kind: str, new: str) -> None:
        if kind not in self._texts:
            await self._end_text()
            self._texts[kind] = ""
            item, place = self._last_text()
            empty = item | {"content": [], "status": "in_progress"}
            await self._event("output_item.added", output_index=place["output_index"], item=empty)
            await self._event("content_part.added", **place, part=item["content"][0])
        self._texts[kind] += new
        item, place = self._last_text()
        await self._event(f"{item['content'][0]['type']}.delta", **place, delta=new, logprobs=[])

    async def _end_text(self) -> None:
        if not self._texts:
            return
        item, place = self._last_text()
        (part,) = item["content"]
        await self._event(f"{part['type']}.done", **place, text=part["text"], logprobs=[])
        await self._event("content_part.done", **place, part=part)
        await self._event("output_item.done", output_index=place["output_index"], item=item)

    def _last_text(self) -> tuple[Json, Json]:
        """The item as it is so far, and the fields by which an event names its one part."""
        item = _text_item(self.receipt, *next(reversed(self._texts.items())))
        return item, {
            "item_id": item["id"],
            "output_index": len(self._texts) - 1,
            "content_index": 0,
        }

    async def _event(self, kind: str, /, **fields: object) -> None:
        await self._send(
            {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        )

    def _response(self, receipt: str, status: str) -> Json:
        return {
            "id": receipt,
            "object": "response",
            "created_at": self._created,
            "model": self.request.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "parallel_tool_calls": True,
            "tool_choice": self._body.get("tool_choice") or "auto",
            "tools": self._body.get("tools") or [],
        }

    def _call_item(self, receipt: str, index: int, call: ToolCall) -> Json:
        item: Json = {
            "id": call_id("fc", receipt, index),
            "call_id": call_id("call", receipt, index),
            "name": call.name,
            "status": "completed",
        }
        tool = self._offered.get(call.name)
        if tool and tool.namespace:
            item |= {"name": tool.name, "namespace": tool.namespace}
        if tool and tool.type == "custom":
            given = call.arguments.get("input")
            text = given if isinstance(given, str) else arguments_text(call)
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": arguments_text(call)}


def _text_item(receipt: str, kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {
            "id": call_id("rs", receipt, 0),
            "type": "reasoning",
            "status": "completed",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": text}],
        }
    return {
        "id": call_id("msg", receipt, 0),
        "type": "message",
        "status": "completed",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }

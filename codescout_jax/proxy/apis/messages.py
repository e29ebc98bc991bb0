"""Anthropic's Messages."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.proxy.apis.api import (
    Exchange,
    Json,
    arguments_text,
    as_parts,
    call_id,
    not_text,
    placeholder,
)
from codescout_jax.proxy.completions import Admitted, Answer
from codescout_jax.proxy.wire import ChatRequest, RefusalError, TooLongError, checked

_SHARED_FIELDS = ("model", "max_tokens", "stream", "temperature", "top_p", "top_k", "tags")
_IGNORED_FIELDS = ("thinking", "output_config", "context_management", "mcp_servers")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}
# Claude Code opens its system prompt with this. It can change at each call, and so fork them all.
_ATTRIBUTION = "x-anthropic-billing-header:"
_SIGNATURE = "unsigned"  # Clients send back only thinking that has one. It is never checked.


class _Block(BaseModel):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "_Blocks" = []


_Blocks = Annotated[list[_Block], BeforeValidator(as_parts)]


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: _Blocks


class _Tool(BaseModel):
    name: str
    description: str = ""
    input_schema: Json | None = None


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class _Request(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[_Message], Field(min_length=1)]
    system: _Blocks = []
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    stop_sequences: list[str] | None = None


class MessagesExchange(Exchange):
    """The message's id is the receipt."""

    receipt_prefix = "msg_"
    asks_for_reply = True

    def _read(self, body: Json) -> ChatRequest:
        asked = checked(_Request, body)
        if asked.messages[-1].role == "assistant" and self.asks_for_reply:
            message = "The last message must be a user's: a reply can't be begun for the model."
            raise RefusalError(400, "invalid_messages", message, "messages")
        unused = [name for name in _IGNORED_FIELDS if body.get(name)]
        system = [block for block in asked.system if not block.text.startswith(_ATTRIBUTION)]
        if len(system) < len(asked.system):
            unused.append("system: attribution")
        messages = [{"role": "system", "content": _text(system, "system")}] if system else []
        for number, own in enumerate(asked.messages):
            messages += _chat_messages(own, f"messages.{number}", unused)
            if any(block.type == "redacted_thinking" for block in own.content):
                unused.append("redacted_thinking")
        # A tool with no schema is one that Anthropic's servers would run, or describe.
        unused += [
            f"tools: {own.name:.40}" for own in asked.tools or () if own.input_schema is None
        ]
        choice = asked.tool_choice or _ToolChoice()
        fields = {name: body[name] for name in _SHARED_FIELDS if name in body} | {
            "messages": messages,
            "tools": [_tool(own) for own in asked.tools or () if own.input_schema is not None],
            "tool_choice": choice.type if choice.type in ("auto", "none") else "required",
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "stop": asked.stop_sequences,
        }
        return checked(ChatRequest, fields).leaving_out(unused)

    @staticmethod
    def error_body(refusal: RefusalError) -> Json:
        """Agents compact their history on the words `prompt is too long`."""
        message = str(refusal)
        if isinstance(refusal, TooLongError):
            message = f"prompt is too long: {refusal.tokens} tokens > {refusal.context - 1} maximum"
        usual = "api_error" if refusal.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(refusal.status, usual)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def whole(self, job: Admitted, answer: Answer) -> Json:
        """A `message`."""
        reply = answer.reply
        blocks: list[Json] = []
        if reply.reasoning:
            blocks.append(
                {"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE}
            )
        if reply.content:
            blocks.append({"type": "text", "text": reply.content})
        return (
            _message(job, answer.tokens)
            | _ending(answer)
            | {"content": blocks + _uses(job, answer)}
        )

    async def begin(self, job: Admitted) -> None:
        """The message, with no content yet."""
        self._blocks: list[str] = []
        await self._send({"type": "message_start", "message": _message(job, output_tokens=0)})

    async def finish(self, job: Admitted, answer: Answer) -> None:
        """Each tool call as a block, and then why the message ended."""
        for use, call in zip(_uses(job, answer), answer.reply.tool_calls, strict=True):
            await self._start_block(use | {"input": {}})
            await self._delta({"type": "input_json_delta", "partial_json": arguments_text(call)})
        await self._stop_block()
        usage = _message(job, answer.tokens)["usage"]
        await self._send({"type": "message_delta", "delta": _ending(answer), "usage": usage})
        await self._send({"type": "message_stop"})

    async def fail(self, refusal: RefusalError) -> None:
        """An `error` event."""
        await self._send(self.error_body(refusal))

    async def _ping(self) -> None:
        await self._send({"type": "ping"})

    async def _text(self, kind: str, new: str) -> None:
        name = "thinking" if kind == "reasoning" else "text"
        if self._blocks[-1:] != [name]:
            unsigned = {"signature": ""} if name == "thinking" else {}
            await self._start_block({"type": name, name: "", **unsigned})
        await self._delta({"type": f"{name}_delta", name: new})

    async def _start_block(self, block: Json) -> None:
        await self._stop_block()
        index = len(self._blocks)
        self._blocks.append(block["type"])
        await self._send({"type": "content_block_start", "index": index, "content_block": block})

    async def _delta(self, delta: Json) -> None:
        index = len(self._blocks) - 1
        await self._send({"type": "content_block_delta", "index": index, "delta": delta})

    async def _stop_block(self) -> None:
        if self._blocks[-1:] == ["thinking"]:
            await self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._blocks:
            await self._send({"type": "content_block_stop", "index": len(self._blocks) - 1})


class TokenCount(MessagesExchange):
    """A request to `count_tokens`."""

    asks_for_reply = False


def _chat_messages(message: _Message, place: str, unused: list[str]) -> list[Message]:
    """A user's tool results become messages of their own, before any text."""

    def of_type(kind: str) -> list[_Block]:
        return [block for block in message.content if block.type == kind]

    def output(result: _Block) -> str:
        parts = result.content
        return "\n".join(
            own.text if own.type == "text" else placeholder(own.type, unused) for own in parts
        )

    if message.role != "assistant":
        results = [
            {"role": "tool", "tool_call_id": own.tool_use_id, "content": output(own)}
            for own in of_type("tool_result")
        ]
        rest = [block for block in message.content if block.type != "tool_result"]
        said = [{"role": message.role, "content": _text(rest, place)}]
        return results + said if rest or not results else results
    not_said = ("thinking", "redacted_thinking", "tool_use")
    turn = {
        "role": "assistant",
        "content": _text([own for own in message.content if own.type not in not_said], place),
        "reasoning_content": "\n".join(own.thinking for own in of_type("thinking")),
        "tool_calls": [
            {"id": own.id, "function": {"name": own.name, "arguments": own.input}}
            for own in of_type("tool_use")
        ],
    }
    return [turn]


def _text(blocks: list[_Block], place: str) -> str:
    for block in blocks:
        if block.type != "text":
            raise not_text(place, block.type)
    return "\n".join(block.text for block in blocks)


def _tool(tool: _Tool) -> Tool:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _message(job: Admitted, output_tokens: int) -> Json:
    return {
        "id": job.receipt,
        "type": "message",
        "role": "assistant",
        "model": job.request.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": len(job.prompt), "output_tokens": output_tokens},
    }


def _uses(job: Admitted, answer: Answer) -> list[Json]:
    return [
        {
            "type": "tool_use",
            "id": call_id("toolu", job.receipt, index),
            "name": call.name,
            "input": call.arguments,
        }
        for index, call in enumerate(answer.reply.tool_calls)
    ]


def _ending(answer: Answer) -> Json:
    if answer.finish_reason == "stop" and answer.stop:
        return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop}
    reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
    return {"stop_reason": reasons[answer.finish_reason], "stop_sequence": None}

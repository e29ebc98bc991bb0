"""A request to OpenAI's Responses, as a chat request."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.proxy.apis.api import Json, as_parts, not_text, placeholder
from codescout_jax.proxy.wire import ChatRequest, Count, RefusalError, checked

_SHARED_FIELDS = ("model", "stream", "temperature", "top_p", "parallel_tool_calls", "tags")
_IGNORED_FIELDS = ("reasoning", "text", "store", "truncation", "max_tool_calls", "top_logprobs")
_NEED_STATE = ("previous_response_id", "conversation", "background", "prompt")
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Part(BaseModel):
    type: str
    text: str = ""
    refusal: str = ""


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_Parts = Annotated[list[_Part], BeforeValidator(as_parts)]


class _Item(BaseModel):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: _Parts = []
    summary: _Parts = []
    output: _Parts = []
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str = ""


class OfferedTool(BaseModel):
    """A function, a `custom` tool that takes free text, a namespace of those, or a hosted tool."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    tools: list["OfferedTool"] = []
    namespace: str | None = None

    @model_validator(mode="after")
    def _has_name(self) -> Self:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError("a tool needs a `name` beside its `type`")
        return self


class _Request(BaseModel):
    model_config = ConfigDict(extra="allow")

    input: Annotated[list[_Item], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    tools: list[OfferedTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    max_output_tokens: Count | None = None


def read_request(body: Json) -> tuple[ChatRequest, dict[str, OfferedTool]]:
    """The request, and the tools by the names that the model is shown."""
    for name in _NEED_STATE:
        if body.get(name):
            message = f"`{name}` is not supported. Send the whole conversation in `input`."
            raise RefusalError(400, "unsupported_parameter", message, name)
    asked = checked(_Request, body)
    every_tool = [tool for given in asked.tools or () for tool in _flat(given)]
    offered = {
        _shown_name(tool.namespace, tool.name): tool
        for tool in every_tool
        if tool.type in ("function", "custom")
    }
    unused = [name for name in _IGNORED_FIELDS if body.get(name)]
    unused += [f"tools: {own.type:.40}" for own in every_tool if own not in offered.values()]
    system = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    fields = {name: body[name] for name in _SHARED_FIELDS if name in body} | {
        "messages": system + _messages(asked.input, unused),
        "tools": [_tool(name, tool) for name, tool in offered.items()],
        "tool_choice": asked.tool_choice,
        "max_tokens": asked.max_output_tokens,
    }
    return checked(ChatRequest, fields).leaving_out(unused), offered


def _flat(tool: OfferedTool) -> list[OfferedTool]:
    if tool.type != "namespace":
        return [tool]
    return [own.model_copy(update={"namespace": tool.name}) for own in tool.tools]


def _shown_name(namespace: str | None, name: str | None) -> str:
    return ".".join(filter(None, (namespace, name)))


def _tool(name: str, tool: OfferedTool) -> Tool:
    parameters = _FREE_TEXT if tool.type == "custom" else tool.parameters
    function = {"name": name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _messages(items: list[_Item], unused: list[str]) -> list[Message]:
    """A reply comes back as several items: its reasoning, its text and its calls, in that order."""
    messages: list[Message] = []

    def turn(*must_lack: str) -> Message:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, must_lack)):
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for number, item in enumerate(items):
        place = f"input.{number}"
        if item.type == "reasoning":
            reasoning = _text(item.content or item.summary, place)
            turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = reasoning
        elif item.type in ("function_call", "custom_tool_call"):
            is_custom = item.type == "custom_tool_call"
            arguments = json.dumps({"input": item.input}) if is_custom else item.arguments
            function = {"name": _shown_name(item.namespace, item.name), "arguments": arguments}
            turn()["tool_calls"].append({"id": item.call_id, "function": function})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            output = "\n".join(
                own.text if own.type in _TEXT_PARTS else placeholder(own.type, unused)
                for own in item.output
            )
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif item.type != "message":
            raise not_text(place, item.type)
        elif item.role == "assistant":
            turn("content")["content"] = _text(item.content, place)
        else:
            messages.append({"role": item.role, "content": _text(item.content, place)})
    return messages


def _text(parts: list[_Part], place: str) -> str:
    for part in parts:
        if part.type not in _TEXT_PARTS:
            raise not_text(place, part.type)
    return "\n".join(part.text or part.refusal for part in parts)

"""Turn messages and tools, written OpenAI's way or ShareGPT's, into the shape that `Chat` takes."""

import json
from typing import Any

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.errors import CodeScoutError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")


def normalize_messages(raw: Any) -> list[Message]:
    """Messages that each have a `role` and a string `content`.

    An assistant's may have `reasoning_content` and `tool_calls`. Ids and other fields are left out,
    so two spellings of one conversation compare equal.
    """
    items = _parsed(raw, list, "The conversation")
    if not items:
        raise CodeScoutError("The conversation has no messages.")
    return [_message(item, f"Message {number}") for number, item in enumerate(items, 1)]


def normalize_tools(raw: Any) -> list[Tool]:
    """Tools in OpenAI's wrapper. Keys keep their order, because the template prints them."""
    if raw is None or raw == "":
        return []
    items = _parsed(raw, list, "`tools`")
    return [_tool(item, f"Tool {number}") for number, item in enumerate(items, 1)]


def _tool(raw: Any, place: str) -> Tool:
    tool = _parsed(raw, dict, place)
    if tool.get("function") is None:
        bare = {key: value for key, value in tool.items() if key != "type"}
        tool = {"type": "function", "function": bare}
    function = _function(tool["function"], place)
    if function.get("parameters") is not None:
        parameters = _parsed(function["parameters"], dict, f"{place}'s `parameters`")
        if not isinstance(parameters.get("properties", {}), dict):
            raise CodeScoutError(f"{place}'s `parameters.properties` must be an object.")
        function = function | {"parameters": parameters}
    return tool | {"function": function}


def _message(raw: Any, place: str) -> Message:
    given = _parsed(raw, dict, place)
    fields = {key: value for key, value in given.items() if value is not None}
    spelled = str(fields.get("role", fields.get("from", ""))).strip().lower()
    if spelled not in _ROLES:
        problem = f"has the role {spelled!r:.40}" if spelled else "has no `role` (or `from`)"
        raise CodeScoutError(f"{place} {problem}. Use system, user, assistant or tool.")
    role = _ROLES[spelled]
    content = fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or []
    if not calls and fields.get("function_call"):
        calls = [fields["function_call"]]
    if spelled == "function_call":  # In ShareGPT, the text is one call or a list of them.
        value = _parsed(content, (dict, list), place)
        calls = [value] if isinstance(value, dict) else value
        content = None
    elif not calls and not {"content", "value", "reasoning_content", "reasoning"} & given.keys():
        raise CodeScoutError(
            f"{place} has no `content` (or `value`). Its fields are {', '.join(fields)}."
        )

    if role == "assistant" and fields.get("weight", 1) != 1:
        raise CodeScoutError(
            f"{place} has a `weight`, but every assistant turn counts alike. Remove the field."
        )

    text, thought = _text(content, place)
    reasoning = fields.get("reasoning_content") or fields.get("reasoning") or thought
    if not isinstance(reasoning, str):
        raise CodeScoutError(f"{place}'s reasoning must be a string, not {_shown(reasoning)}.")
    message: Message = {"role": role, "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    calls = _parsed(calls, list, f"{place}'s `tool_calls`")
    if calls:
        message["tool_calls"] = [
            _call(call, f"{place}, tool call {number}") for number, call in enumerate(calls, 1)
        ]
    if role != "assistant" and (reasoning or calls):
        raise CodeScoutError(
            f"{place} has reasoning or tool calls, but its role is {role}, not assistant."
        )
    return message


def _text(content: Any, place: str) -> tuple[str, str]:
    """The text and the reasoning. Parts are joined with nothing between them."""
    if content is None or isinstance(content, str):
        return content or "", ""
    if not isinstance(content, list):
        raise CodeScoutError(
            f"{place}'s content must be a string, a list of parts or null, not {_shown(content)}."
        )
    text: list[str] = []
    reasoning: list[str] = []
    for part in content:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type") or "text"
        if kind not in _TEXT_PARTS + _REASONING_PARTS:
            raise CodeScoutError(
                f"{place} has a part of type {kind!r:.40}. Only text is supported."
            )
        value = fields.get("text") if fields.get(kind) is None else fields[kind]
        if not isinstance(value, str):
            raise CodeScoutError(f"{place} has a part with no `text`: {_shown(part)}.")
        if kind in _TEXT_PARTS:
            text.append(value)
        else:
            reasoning.append(value)
    return "".join(text), "".join(reasoning)


def _call(raw: Any, place: str) -> dict[str, Any]:
    call = _parsed(raw, dict, place)
    function = _function(call.get("function") or call, place)
    given = function.get("arguments")
    if given is None:
        given = function.get("parameters")
    is_empty = given is None or given == ""
    arguments = {} if is_empty else _parsed(given, dict, f"{place}: `arguments`")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(raw: Any, place: str) -> dict[str, Any]:
    function = _parsed(raw, dict, place)
    if not isinstance(function.get("name"), str):
        raise CodeScoutError(f"{place} has no function `name`.")
    return function


def _parsed(value: Any, kind: type | tuple[type, ...], place: str) -> Any:
    """The value, or the one that its JSON text spells: nested data is often stored as a string."""
    wanted = "a list" if kind is list else "an object"
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise CodeScoutError(
                f"{place} must be {wanted} or its JSON, not {_shown(value)} ({error})."
            ) from error
    if not isinstance(value, kind):
        raise CodeScoutError(f"{place} must be {wanted}, not {_shown(value)}.")
    return value


def _shown(value: Any) -> str:
    return "null" if value is None else f"{value!r:.60}"

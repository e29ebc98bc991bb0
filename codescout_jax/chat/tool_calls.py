"""Read an assistant's text as reasoning, content and tool calls. No text can make this raise."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from codescout_jax.chat.messages import Reply, Tool, ToolCall
from codescout_jax.chat.reasoning import began_inside_thinking, split_reasoning

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

CallReader = Callable[[str, Sequence[Tool]], tuple[ToolCall, str]]
"""From the text after an opening tag: the call, and the text after its closing tag."""


def parse_reply(text: str, read_call: CallReader, tools: Sequence[Tool]) -> Reply:
    """Split a turn into its parts. A call that can't be read comes back with its `error`."""
    # A closing think tag after a call has begun may be part of its arguments.
    if began_inside_thinking(text.partition(OPEN)[0]):
        reasoning, answer = split_reasoning(text.lstrip(), began_inside=True)
    else:
        reasoning, answer = split_reasoning(text)
    content, opened, rest = answer.partition(OPEN)
    calls = []
    stray = []
    while opened:
        call, rest = read_call(rest, tools)
        between, opened, rest = rest.partition(OPEN)
        calls.append(call)
        stray.append(between.strip())
    if calls:
        content = content.rstrip()
    trailing = "\n".join(filter(None, stray))
    return Reply(content, tuple(calls), reasoning, trailing)


def _unreadable(text: str, why: str) -> tuple[ToolCall, str]:
    return ToolCall("", {}, why), text.partition(CLOSE)[2]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


def read_hermes_call(text: str, tools: Sequence[Tool]) -> tuple[ToolCall, str]:
    """Read `{"name": …, "arguments": {…}}`.

    The JSON is read before the closing tag is looked for, because its strings may hold that tag.
    """
    text = text.lstrip()
    try:
        value, end = _JSON.raw_decode(text)
    except (ValueError, RecursionError) as error:
        return _unreadable(text, f"The tool call is not valid JSON: {error}.")
    rest = text[end:].lstrip()
    if not rest.startswith(CLOSE):
        return _unreadable(rest, f"A tool call is one JSON object, then {CLOSE}.")
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        return _unreadable(rest, 'A tool call is a JSON object with a "name" and "arguments".')
    arguments = value.get("arguments", {})
    rest = rest.removeprefix(CLOSE)
    if not isinstance(arguments, dict):
        return ToolCall(value["name"], {}, 'The "arguments" must be a JSON object.'), rest
    return ToolCall(value["name"], arguments), rest


def write_hermes_call(function: dict[str, Any]) -> str:
    """A function's name and arguments, as the text that `read_hermes_call` reads."""
    call = {"name": function["name"], "arguments": function["arguments"]}
    body = json.dumps(call, ensure_ascii=False)
    return f"{OPEN}\n{body}\n{CLOSE}"


_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(rf"\s*</function>\s*{CLOSE}")


def read_qwen3_coder_call(text: str, tools: Sequence[Tool]) -> tuple[ToolCall, str]:
    """Read `<function=NAME><parameter=KEY>VALUE</parameter>…</function>`.

    The tool's schema gives each value its type.
    """
    function = _FUNCTION.match(text)
    if not function:
        return _unreadable(text, "A tool call starts with <function=NAME>.")
    name = function[1]
    schema = _schema_of(name, tools)
    arguments = {}
    place = function.end()
    while True:
        parameter = _PARAMETER.match(text, place)
        if not parameter:
            break
        key, value = parameter.groups()
        arguments[key] = _typed(value, schema.get("properties", {}).get(key, {}))
        place = parameter.end()
    end = _FUNCTION_END.match(text, place)
    if end:
        return ToolCall(name, arguments), text[end.end() :]
    return _unreadable(
        text[place:],
        f"Close each <parameter=KEY> with </parameter>, then write </function>{CLOSE}.",
    )


def _schema_of(name: str, tools: Sequence[Tool]) -> dict[str, Any]:
    for tool in tools:
        if tool["function"]["name"] == name:
            return tool["function"].get("parameters") or {}
    return {}


def _read_python_literal(text: str) -> Any:
    """Going through JSON refuses what JSON can't hold, such as a set."""
    return _JSON.decode(json.dumps(ast.literal_eval(text)))


def _typed(value: str, schema: Any) -> Any:
    # A client's schema may hold anything, so each level is checked.
    others = schema.get("anyOf") if isinstance(schema, dict) else None
    options = [schema, *others] if isinstance(others, list) else [schema]
    kinds = [
        str(option["type"]) for option in options if isinstance(option, dict) and option.get("type")
    ]
    if not kinds or any("string" in kind for kind in kinds):
        return value
    # The stock template writes values with Python's str(), so models produce both spellings.
    for read in (_JSON.decode, _read_python_literal):
        try:
            return read(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value  # The tool will tell the agent that the type is wrong.

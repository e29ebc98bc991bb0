"""Read an assistant's text as reasoning, content and tool calls. Nothing a model writes can make this raise."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from codescout_jax.chat.messages import Reply, Tool, ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"

CallReader = Callable[[str, Sequence[Tool]], tuple[ToolCall, str]]
"""From the text after an opening tag: the call, and the text after its closing tag."""


def parse_reply(text: str, read_call: CallReader, tools: Sequence[Tool]) -> Reply:
    reasoning = None
    if text.lstrip().startswith("<think>") or "</think>" in text.partition(OPEN)[0]:
        thought, _, text = text.partition("</think>")
        reasoning, text = thought.lstrip().removeprefix("<think>").strip("\n"), text.lstrip("\n")
    content, opened, rest = text.partition(OPEN)
    calls, stray = [], []
    while opened:
        call, rest = read_call(rest, tools)
        between, opened, rest = rest.partition(OPEN)
        calls.append(call)
        stray.append(between.strip())
    return Reply(
        content.rstrip() if calls else content,
        tuple(calls),
        reasoning,
        "\n".join(filter(None, stray)),
    )


def _unreadable(text: str, why: str) -> tuple[ToolCall, str]:
    return ToolCall("", {}, why), text.partition(CLOSE)[2]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


def read_hermes_call(text: str, tools: Sequence[Tool]) -> tuple[ToolCall, str]:
    """`{"name": …, "arguments": {…}}`. The JSON is read first, as its strings may hold the closing tag."""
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
    if not isinstance(arguments, dict):
        return ToolCall(
            value["name"], {}, 'The "arguments" must be a JSON object.'
        ), rest.removeprefix(CLOSE)
    return ToolCall(value["name"], arguments), rest.removeprefix(CLOSE)


def write_hermes_call(function: dict[str, Any]) -> str:
    body = json.dumps(
        {"name": function["name"], "arguments": function["arguments"]}, ensure_ascii=False
    )
    return f"{OPEN}\n{body}\n{CLOSE}"


_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(rf"\s*</function>\s*{CLOSE}")


def read_qwen3_coder_call(text: str, tools: Sequence[Tool]) -> tuple[ToolCall, str]:
    """`<function=NAME><parameter=KEY>VALUE</parameter>…</function>`. The tool's schema gives each value its type."""
    function = _FUNCTION.match(text)
    if not function:
        return _unreadable(text, "A tool call starts with <function=NAME>.")
    name, place = function[1], function.end()
    schema = next(
        (tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name),
        None,
    )
    arguments = {}
    while parameter := _PARAMETER.match(text, place):
        arguments[parameter[1]] = _typed(
            parameter[2], (schema or {}).get("properties", {}).get(parameter[1], {})
        )
        place = parameter.end()
    if end := _FUNCTION_END.match(text, place):
        return ToolCall(name, arguments), text[end.end() :]
    return _unreadable(
        text[place:],
        f"Close each <parameter=KEY> with </parameter>, then write </function>{CLOSE}.",
    )


def _typed(value: str, schema: Any) -> Any:
    others = (
        schema.get("anyOf") if isinstance(schema, dict) else None
    )  # a client's schema may hold anything
    options = [schema, *others] if isinstance(others, list) else [schema]
    kinds = [
        str(option["type"]) for option in options if isinstance(option, dict) and option.get("type")
    ]
    if not kinds or any("string" in kind for kind in kinds):
        return value
    # The stock template writes values with Python's str(), so models produce both spellings.
    for read in (_JSON.decode, lambda text: _JSON.decode(json.dumps(ast.literal_eval(text)))):
        try:
            return read(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value  # the tool tells the agent that the type is wrong

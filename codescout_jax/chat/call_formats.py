"""The ways in which models write a tool call. No text can make a reader raise.

A format is a function that finds the first call at or after a place in an answer.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from codescout_jax.chat.messages import Tool, ToolCall
from codescout_jax.chat.schemas import STRICT_JSON, declared_keys, typed

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
FUNCTION = "<function="
PYTHON_TAG = "<|python_tag|>"
OPENINGS = (OPEN, FUNCTION, PYTHON_TAG)
"""A call in any format begins with one of these, unless it is Llama's JSON at an answer's start."""


@dataclass(frozen=True)
class Found:
    """A call, or an attempt at one, and the part of the answer that it takes up."""

    call: ToolCall
    start: int
    end: int


CallFormat = Callable[[str, int, Sequence[Tool]], Found | None]


def _unreadable(text: str, start: int, stuck: int, why: str) -> Found:
    """It reaches to the first closing tag after the place where reading got stuck."""
    close = text.find(CLOSE, stuck)
    end = len(text) if close < 0 else close + len(CLOSE)
    return Found(ToolCall("", {}, why), start, end)


def _offered(tools: Sequence[Tool]) -> dict[str, Any]:
    """Each function's `parameters`, by its name."""
    return {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}


def _after_space(text: str, place: int) -> int:
    return len(text) - len(text[place:].lstrip())


# JSON in tags: Qwen3 and Hermes.

_ARGUMENT_KEYS = ("arguments", "parameters")


def hermes(text: str, place: int, tools: Sequence[Tool]) -> Found | None:
    """`<tool_call>{"name": …, "arguments": {…}}</tool_call>`.

    The JSON is read before the closing tag is looked for, because its strings may hold that tag.
    """
    start = text.find(OPEN, place)
    if start < 0:
        return None
    body = _after_space(text, start + len(OPEN))
    try:
        value, length = STRICT_JSON.raw_decode(text[body:])
    except (ValueError, RecursionError) as error:
        return _unreadable(text, start, body, f"The tool call is not valid JSON: {error}.")
    close = _after_space(text, body + length)
    if not text.startswith(CLOSE, close):
        return _unreadable(text, start, close, f"A tool call is one JSON object, then {CLOSE}.")
    return Found(_json_call(value), start, close + len(CLOSE))


def write_hermes_call(function: dict[str, Any]) -> str:
    """A function's name and arguments, as the text that `hermes` reads."""
    call = {"name": function["name"], "arguments": function["arguments"]}
    body = json.dumps(call, ensure_ascii=False)
    return f"{OPEN}\n{body}\n{CLOSE}"


def _json_call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        return ToolCall("", {}, 'A tool call is a JSON object with a "name" and "arguments".')
    name = value["name"]
    given = [value[key] for key in _ARGUMENT_KEYS if value.get(key) not in (None, {})]
    others = value.keys() - {"name", "type", "id", *_ARGUMENT_KEYS}
    if len(given) > 1 or (others and not given):
        return ToolCall(name, {}, 'Put all of the arguments in one object, named "arguments".')
    arguments = given[0] if given else {}
    if not isinstance(arguments, dict):
        return ToolCall(name, {}, 'The "arguments" must be a JSON object.')
    return ToolCall(name, arguments)


# JSON without tags: Llama 3.

_SEPARATOR = re.compile(r"[\s;,]*")
_JSON_NAME = re.compile(
    r"""\{\s*(?:["']type["']:\s*["']function["'],\s*)?["']name["']\s*:\s*["']([^"'\n]*)"""
)


def llama(text: str, place: int, tools: Sequence[Tool]) -> Found | None:
    """`{"name": …, "parameters": {…}}`, at the start, after a call, or after `<|python_tag|>`.

    Tagged calls are read too, because that is how its prompt asks for them.
    """
    body = _after_space(text, place)
    if _is_bare_call(text[body:], tools):
        return _untagged_json(text, place, body)
    start = text.find(PYTHON_TAG, place)
    if start < 0 or OPEN in text[place:start]:
        return hermes(text, place, tools)
    body = _after_space(text, start + len(PYTHON_TAG))
    tagged = hermes(text, body, tools) if text.startswith(OPEN, body) else None
    return replace(tagged, start=start) if tagged else _untagged_json(text, start, body)


def _is_bare_call(text: str, tools: Sequence[Tool]) -> bool:
    """An answer may be JSON too. A call names an offered tool, or has a name and arguments."""
    if not tools or not text.startswith("{"):
        return False
    try:
        value, _ = STRICT_JSON.raw_decode(text)
    except (ValueError, RecursionError):
        name = _JSON_NAME.match(text)
        return bool(name and name[1] in _offered(tools))
    if not isinstance(value.get("name"), str):
        return False
    return value["name"] in _offered(tools) or any(key in value for key in _ARGUMENT_KEYS)


def _untagged_json(text: str, start: int, body: int) -> Found:
    try:
        value, length = STRICT_JSON.raw_decode(text[body:])
    except (ValueError, RecursionError) as error:
        return _unreadable(text, start, len(text), f"The tool call is not valid JSON: {error}.")
    separator = _SEPARATOR.match(text, body + length)
    assert separator
    return Found(_json_call(value), start, separator.end())


# XML: Qwen3-Coder, and Qwen3.5 and later. Nothing in a value is escaped.

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_OPENING = re.compile(rf"{OPEN}|<function=([^>\n]+)>(?=\s*(?:<|\Z))")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(\n?)")
_END = rf"\s*</function>(?:\s*{CLOSE}|(?=\s*(?:{OPEN}|{FUNCTION}|\Z)))"
_TAGGED_END = re.compile(_END)
_UNTAGGED_END = re.compile(rf"{_END}|\s*</function>")

_CLOSE_PARAMETER = "</parameter>"
_INNER_TAG = re.compile(
    r"<parameter=[^>\n]+>(?:(?!<parameter=).)*?</parameter>"
    r"|(?P<opens>^[ \t]*<parameter=[^>\n]+>(?![^\n]*</parameter>))"
    r"|(?P<closes></parameter>)",
    re.MULTILINE,
)
_TAGS_TO_LINE_END = re.compile(r"(?:<[^<>\n]+>[ \t]*){1,3}$", re.MULTILINE)
_OWN_LINE_TAG = re.compile(rf"^[ \t]*(?:<parameter=([^>\n]+)>|{CLOSE}$)", re.MULTILINE)
_CLOSE_TAGS = f"Close each <parameter=KEY> with </parameter>, then write </function>{CLOSE}."


def qwen3_coder(text: str, place: int, tools: Sequence[Tool]) -> Found | None:
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter>…</function></tool_call>`.

    The model often leaves out the first tag. That is a call too, if it names an offered tool and
    is not quoted as code.
    """
    offered = _offered(tools)
    for opening in _OPENING.finditer(text, place):
        start = opening.start()
        if opening[0] == OPEN:
            return _xml_call(text, start, opening.end(), offered)
        if opening[1] in offered and not _is_quoted(text[place:start]):
            return _xml_call(text, start, start, offered)
    return None


def _is_quoted(before: str) -> bool:
    return before.endswith("`") or before.count("```") % 2 == 1


def _xml_call(text: str, start: int, body: int, offered: dict[str, Any]) -> Found:
    function = _FUNCTION.match(text, body)
    if not function:
        return _unreadable(text, start, body, "A tool call starts with <function=NAME>.")
    name = function[1].strip()
    parameters = offered.get(name)
    function_end = _UNTAGGED_END if body == start else _TAGGED_END
    arguments: dict[str, Any] = {}
    place = function.end()
    while True:
        parameter = _PARAMETER.match(text, place)
        if not parameter:
            break
        key = parameter[1].strip()
        if key in arguments:
            return _unreadable(text, start, place, f"The parameter {key} is given twice.")
        awaited = declared_keys(parameters) - {key, *arguments}
        close = _value_end(text, parameter, function_end, awaited)
        if close is None:
            return _unreadable(text, start, place, _CLOSE_TAGS)
        value = text[parameter.end() : close].removesuffix("\n")
        arguments[key] = typed(value, key, parameters)
        place = close + len(_CLOSE_PARAMETER)
    end = function_end.match(text, place)
    if not end or not name:
        return _unreadable(text, start, place, _CLOSE_TAGS)
    return Found(ToolCall(name, arguments), start, end.end())


def _value_end(
    text: str, parameter: re.Match[str], function_end: re.Pattern[str], awaited: set[str]
) -> int | None:
    """Where a value's own closing tag is: the first that closes no tag of the value itself, and
    after which the call goes on. `awaited` are the parameters that may still come.
    """

    def call_goes_on(close: int) -> bool:
        after = close + len(_CLOSE_PARAMETER)
        return bool(_PARAMETER.match(text, after) or function_end.match(text, after))

    is_on_own_lines = bool(parameter[2])
    depth = 0
    for tag in _INNER_TAG.finditer(text, parameter.end()):
        close = tag.start()
        is_in_mid_line = text[close - 1] != "\n" and not _TAGS_TO_LINE_END.match(text, close)
        if tag["opens"]:
            depth += 1
        elif not tag["closes"] or (is_on_own_lines and is_in_mid_line):
            continue
        elif depth:
            depth -= 1
        elif call_goes_on(close):
            return close

    # A tag was left open: by the value, or by the model, whose next parameter is then in the value.
    close = text.find(_CLOSE_PARAMETER, parameter.end())
    while close >= 0 and not call_goes_on(close):
        close = text.find(_CLOSE_PARAMETER, close + 1)
    if close < 0:
        return None
    swallowed = _OWN_LINE_TAG.finditer(text, parameter.end(), close)
    return None if any(tag[1] is None or tag[1] in awaited for tag in swallowed) else close


def any_format(text: str, place: int, tools: Sequence[Tool]) -> Found | None:
    """For a model whose template is not at hand: the first call, in a format that can read it."""
    attempts = [read(text, place, tools) for read in (llama, qwen3_coder)]
    found = [attempt for attempt in attempts if attempt]
    return min(found, key=lambda one: (one.start, bool(one.call.error)), default=None)

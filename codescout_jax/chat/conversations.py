"""Turn conversations, written OpenAI's, Anthropic's or ShareGPT's way, into what `Chat` takes.

A field is taken out of its object when it is used. Whatever is left over is noted as ignored, so a
spelling that we have never seen can't be lost in silence.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.chat.reasoning import opens_thinking
from codescout_jax.chat.results import Linked, in_call_order
from codescout_jax.errors import CodeScoutError

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
_CONTENT = ("content", "value")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_IDS = ("tool_call_id", "call_id", "tool_use_id", "id")
_TRAIN_FLAGS = ("loss", "train", "step_loss_mask", "loss_mask", "training", "trainable", "weight")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_EMPTY: tuple[Any, ...] = ("", [], {})
_BOOKKEEPING = re.compile(r"(.*_)?id|type|index|reward|reward_parts")
"""Fields that can't change the text."""

UNREAD_BY_FIRST_RELEASE = frozenset(
    ("thinking", "refusal", "args", "input", "input_schema", "functions", "system_prompt")
).union(_CALL_IDS, _TRAIN_FLAGS)
"""Without these, a conversation gets the ids that version 0.1 gave it."""


def normalize_messages(raw: Any) -> list[Message]:
    """As `Reader.messages`, for callers that have nobody to tell what was ignored."""
    return Reader().messages(raw)


def normalize_tools(raw: Any) -> list[Tool]:
    """As `Reader.tools`."""
    return Reader().tools(raw)


class Reader:
    """Reads one conversation, without the fields named in `unread`."""

    def __init__(self, unread: Collection[str] = ()) -> None:
        self._unread = unread
        self.ignored: set[str] = set()
        """What it did not use, in words for the user."""

    def row(self, values: dict[str, Any]) -> tuple[list[Message], list[Tool]]:
        """The messages and the tools of a file's row."""
        columns = _given(values)
        if not columns.keys() & set(MESSAGE_COLUMNS):
            raise CodeScoutError(
                f"it has no `messages` or `conversations`. Its fields are: {_names(values)}."
            )
        messages = self.messages(self._take(columns, *MESSAGE_COLUMNS) or [])
        tools = self.tools(self._take(columns, "tools")) or self._functions(columns)

        system = self._take(columns, "system", "system_prompt")
        if system and messages[0]["role"] != "system":
            messages = self.messages([{"role": "system", "content": system}]) + messages
        elif system and system != messages[0]["content"]:
            self.ignored.add("the system column, beside another system message")
        self._note(columns, "the column {}")
        return messages, tools

    def messages(self, raw: Any) -> list[Message]:
        """Messages that each have a `role` and a string `content`.

        An assistant's may have `reasoning_content`, `tool_calls` and `train`. Results stand in the
        order of their calls. Ids are left out, so two spellings of one conversation compare equal.
        """
        items = _parsed(raw, list, "The conversation")
        if not items:
            raise CodeScoutError("The conversation has no messages.")
        linked: list[Linked] = []
        for number, item in enumerate(items, 1):
            linked += self._message(item, f"Message {number}")
        return in_call_order(linked, self.ignored)

    def tools(self, raw: Any) -> list[Tool]:
        """Tools in OpenAI's wrapper. Keys keep their order, because the template prints them."""
        if raw is None or raw == "":
            return []
        items = _parsed(raw, (list, dict), "`tools`")
        return [self._tool(item, f"Tool {number}") for number, item in _numbered(items)]

    def _functions(self, columns: dict[str, Any]) -> list[Tool]:
        """OpenAI's older column. Data sets of code use that name for other things too."""
        try:
            return self.tools(self._take(columns, "functions"))
        except CodeScoutError:
            self.ignored.add("the column 'functions', which is no list of tools that have a `name`")
            return []

    def _tool(self, raw: Any, place: str) -> Tool:
        tool = _parsed(raw, dict, place)
        if tool.get("function") is None:
            bare = {key: value for key, value in tool.items() if key != "type"}
            tool = {"type": "function", "function": bare}
        function = dict(_function(tool["function"], place))
        if function.get("parameters") is None and function.get("input_schema"):
            schema = self._take(function, "input_schema")
            function |= {"parameters": schema} if schema else {}
        if function.get("parameters") is not None:
            parameters = _parsed(function["parameters"], dict, f"{place}'s `parameters`")
            if parameters.get("properties", {}) is None:
                parameters = parameters | {"properties": {}}
            if not isinstance(parameters.get("properties", {}), dict):
                raise CodeScoutError(f"{place}'s `parameters.properties` must be an object.")
            function["parameters"] = parameters
        return tool | {"function": function}

    def _message(self, raw: Any, place: str) -> Iterator[Linked]:
        """One message, after the results that Anthropic's form keeps among a user's parts."""
        given = _parsed(raw, dict, place)
        fields = _given(given)
        spelled = str(self._take(fields, "role", "from") or "").strip().lower()
        if spelled not in _ROLES:
            problem = f"has the role {spelled!r:.40}" if spelled else "has no `role` (or `from`)"
            raise CodeScoutError(f"{place} {problem}. Use system, user, assistant or tool.")
        role = _ROLES[spelled]
        content = self._take(fields, *_CONTENT)
        if spelled == "function_call":  # In ShareGPT, the text is one call or a list of them.
            calls = _parsed(content, (dict, list), place)
            content = None
        else:
            calls = self._take(fields, "tool_calls") or self._take(fields, "function_call") or []
            calls = _parsed(calls, (list, dict), f"{place}'s `tool_calls`")
        if not (calls or content or given.keys() & {*_CONTENT, *_REASONING, "refusal"}):
            raise CodeScoutError(
                f"{place} has no `content` (or `value`). Its fields are {_names(given)}."
            )

        if not content and isinstance(fields.get("refusal"), str):
            content = self._take(fields, "refusal")
        parts = self._parts(content, place)
        calls = [call for _, call in _numbered(calls)] + parts["tool_use"]
        text = "".join(parts["text"])
        reasoning = self._reasoning(fields, role, "".join(parts["reasoning"]), place)
        if role != "assistant" and (reasoning or calls):
            raise CodeScoutError(
                f"{place} has reasoning or tool calls, but its role is {role}, not assistant."
            )
        if reasoning and opens_thinking(text) and reasoning.strip() not in text:
            self.ignored.add("a reasoning field, beside another <think> block in the text")

        linked = Linked({"role": role, "content": text})
        if reasoning:
            linked.message["reasoning_content"] = reasoning
        for number, call in enumerate(calls, 1):
            self._add_call(linked, call, f"{place}, tool call {number}")
        if not self._is_trained(fields, role, place):
            linked.message["train"] = False
        if role == "tool":
            linked.result_id = self._id(fields)
            linked.result_name = self._take(fields, "name")
        self._note(fields, f"{{}} in {role} messages")

        for part in parts["tool_result"]:
            yield self._result(part, place)
        if text or calls or reasoning or not parts["tool_result"]:
            yield linked

    def _parts(self, content: Any, place: str) -> dict[str, list[Any]]:
        """The content by kind. Text and reasoning are strings, to be joined as they are."""
        parts: dict[str, list[Any]] = defaultdict(list)
        if content is None or isinstance(content, str):
            parts["text"].append(content or "")
            return parts
        if not isinstance(content, list):
            raise CodeScoutError(
                f"{place}'s content must be a string, a list of parts or null, "
                f"not {_shown(content)}."
            )
        for part in content:
            fields = _given(part) if isinstance(part, dict) else {"text": part}
            kind = fields.get("type") or "text"
            if kind in ("tool_use", "tool_result"):
                parts[kind].append(fields)
                continue
            if kind not in _TEXT_PARTS + _REASONING_PARTS:
                raise CodeScoutError(
                    f"{place} has a part of type {kind!r:.40}. Only text is supported."
                )
            value = fields.pop(kind if kind in fields else "text", None)
            if not isinstance(value, str):
                raise CodeScoutError(f"{place} has a part with no `text`: {_shown(part)}.")
            parts["text" if kind in _TEXT_PARTS else "reasoning"].append(value)
            self._note(fields, "{} in parts of a message")
        return parts

    def _reasoning(self, fields: dict[str, Any], role: str, in_parts: str, place: str) -> str:
        # `thinking` is also the name of a switch.
        can_think = role == "assistant" and isinstance(fields.get("thinking"), str)
        names = _REASONING if can_think else ("reasoning_content", "reasoning")
        reasoning = self._take(fields, *names) or in_parts
        if not isinstance(reasoning, str):
            raise CodeScoutError(f"{place}'s reasoning must be a string, not {_shown(reasoning)}.")
        if in_parts not in reasoning:
            self.ignored.add("thinking parts, beside another reasoning field")
        return reasoning

    def _add_call(self, linked: Linked, raw: Any, place: str) -> None:
        call = _given(_parsed(raw, dict, place))
        linked.call_ids.append(self._id(call))
        inner = self._take(call, "function")
        function = _given(_function(inner, place)) if inner else _function(call, place)
        name = function.pop("name")
        given = self._take(function, *_ARGUMENTS)
        if given is None:
            given = self._take(call, *_ARGUMENTS)
        is_empty = given is None or given == ""
        arguments = {} if is_empty else _parsed(given, dict, f"{place}: `arguments`")
        self._note(call | function, "{} in tool calls")
        linked.message.setdefault("tool_calls", []).append(
            {"type": "function", "function": {"name": name, "arguments": arguments}}
        )

    def _result(self, fields: dict[str, Any], place: str) -> Linked:
        result_id = self._id(fields)
        parts = self._parts(self._take(fields, "content"), place)
        text = "".join(parts.pop("text", ()))
        self._note(fields | parts, "{} in tool results")
        return Linked({"role": "tool", "content": text}, result_id=result_id)

    def _is_trained(self, fields: dict[str, Any], role: str, place: str) -> bool:
        """False for an assistant turn that a flag excludes. Other roles have no use for it."""
        if not fields:
            return True
        flags = {}
        for name in _TRAIN_FLAGS:
            if name not in fields or name in self._unread:
                continue
            flag = _TRUTHS.get(str(fields[name]).strip().lower())
            if flag is None and name == "weight" and role == "assistant":
                raise CodeScoutError(
                    f"{place} has a `weight` of {_shown(fields[name])}, "
                    "but all trained turns count alike. Use 0 or 1."
                )
            if flag is False or (flag and role == "assistant"):
                flags[name] = flag
                del fields[name]
        if len(set(flags.values())) > 1:
            raise CodeScoutError(f"{place} has flags that disagree: {flags}. Keep one.")
        return role != "assistant" or all(flags.values())

    def _id(self, fields: dict[str, Any]) -> str:
        found = self._take(fields, *_CALL_IDS)
        if isinstance(found, float) and found.is_integer():  # pandas, in a column with gaps
            found = int(found)
        return "" if found is None else str(found)

    def _take(self, fields: dict[str, Any], *names: str) -> Any:
        """The first of these fields that isn't empty. It is removed, and so are its copies."""
        value = None
        for name in names:
            if name not in fields or name in self._unread:
                continue
            if value is None and fields[name] not in _EMPTY:
                value = fields[name]
            if fields[name] == value:
                del fields[name]
        return value

    def _note(self, left: dict[str, Any], wording: str) -> None:
        for name, value in left.items():
            if value not in _EMPTY and not _BOOKKEEPING.fullmatch(str(name)):
                self.ignored.add(wording.format(f"{name!r:.40}"))


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """A copy without the missing values, which pandas writes as NaN."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def _numbered(items: list[Any] | dict[str, Any]) -> Iterator[tuple[int, Any]]:
    """A lone object stands for a list of one."""
    return enumerate([items] if items and isinstance(items, dict) else items, 1)


def _function(raw: Any, place: str) -> dict[str, Any]:
    function = _parsed(raw, dict, place)
    if not isinstance(function.get("name"), str):
        raise CodeScoutError(f"{place} has no function `name`.")
    return function


def _parsed(value: Any, kind: type | tuple[type, ...], place: str) -> Any:
    """The value, or the one that its JSON text spells: nested data is often stored as a string."""
    usual = kind[0] if isinstance(kind, tuple) else kind
    wanted = "a list" if usual is list else "an object"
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


def _names(fields: dict[str, Any]) -> str:
    return ", ".join(name if name.isprintable() else repr(name) for name in map(str, fields))


def _shown(value: Any) -> str:
    return "null" if value is None else f"{value!r:.60}"

"""A request's messages and tools, as OpenAI's API takes them, in the shape that `Chat` takes.

Training data is held to stricter rules. An agent's history can't be mended by its user, and once
one message is refused, so is every later call of the session.
"""

import json
from itertools import takewhile
from typing import Any

from codescout_jax.chat.conversations import normalize_messages
from codescout_jax.chat.messages import Message
from codescout_jax.chat.template import Chat
from codescout_jax.errors import CodeScoutError

TEMPLATE_ERRORS = (TypeError, ValueError, LookupError, AttributeError, RecursionError)
"""What a template raises when it meets a value that it did not expect."""

_UNPARSED = "unparsed_arguments"
"""The one parameter of a call whose arguments are not a JSON object."""
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_FIRST = "PROBE1c40e7"
_SECOND = "PROBE2c40e7"


class HistoryReader:
    """Reads requests for one chat template, which it probes for what it can show."""

    def __init__(self, chat: Chat) -> None:
        self._separator = _part_separator(chat)
        self._shows_raw_arguments = _shows_raw_arguments(chat)
        late_system = [{"role": "user", "content": "?"}, {"role": "system", "content": _FIRST}]
        self._takes_late_system = _FIRST in _probe(chat, late_system)

    def messages(self, given: list[dict[str, Any]]) -> list[Message]:
        """Raises CodeScoutError for a message that OpenAI's API would refuse too, or an image."""
        messages = normalize_messages([self._message(message) for message in given])
        if self._shows_raw_arguments:
            for message in messages:
                for call in message.get("tool_calls", ()):
                    function = call["function"]
                    arguments = function["arguments"]
                    function["arguments"] = arguments.get(_UNPARSED, arguments)
        return messages if self._takes_late_system else _with_one_system(messages)

    def _message(self, given: dict[str, Any]) -> dict[str, Any]:
        message = dict(given)
        role = message.get("role")
        if isinstance(message.get("content"), list):
            # SGLang joins a tool's parts itself, even for a template that could.
            separator = " " if role == "tool" else self._separator
            message["content"] = _joined(message["content"], separator)
        if role != "assistant":
            return message
        message.setdefault("content", None)
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = [_call(call) for call in message["tool_calls"]]
        if message.get("function_call"):
            message["function_call"] = _function(message["function_call"])
        return message


def _with_one_system(messages: list[Message]) -> list[Message]:
    """For a template that takes only one. Those at the start are joined; the rest are a user's."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = [
        message | {"role": "user"} if message["role"] == "system" else message
        for message in messages[len(opening) :]
    ]
    joined = {"role": "system", "content": "\n\n".join(own["content"] for own in opening)}
    return [joined, *rest] if opening else rest


def _joined(parts: list[Any], separator: str) -> str | list[Any]:
    """The text parts as one. Others, such as thinking or an image, are passed on."""
    texts = []
    others = []
    for part in parts:
        text = part
        if isinstance(part, dict):
            field = _TEXT_FIELDS.get(str(part.get("type") or "text"))
            text = part.get(field) if field else None
        if isinstance(text, str):
            texts.append(text)
        else:
            others.append(part)
    whole = separator.join(texts)
    return [*others, {"type": "text", "text": whole}] if others else whole


def _call(call: Any) -> Any:
    if isinstance(call, dict) and "function" in call:
        return call | {"function": _function(call["function"])}
    return call


def _function(function: Any) -> Any:
    """A model may have written anything as arguments, or have been cut off in them."""
    text = function.get("arguments") if isinstance(function, dict) else None
    if not text or not isinstance(text, str):
        return function
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    return function | {"arguments": arguments if isinstance(arguments, dict) else {_UNPARSED: text}}


def _part_separator(chat: Chat) -> str:
    """As in SGLang: a space, unless the template goes through the parts itself."""
    parts = [{"type": "text", "text": text} for text in (_FIRST, _SECOND)]
    shown = _probe(chat, [{"role": "user", "content": parts}])
    between, found, _ = shown.partition(_FIRST)[2].partition(_SECOND)
    prints_the_list = "text" in between
    return between if found and not prints_the_list else " "


def _shows_raw_arguments(chat: Chat) -> bool:
    """A template that writes a tag for each parameter needs an object."""
    call = {"type": "function", "function": {"name": "probe", "arguments": _FIRST}}
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    return _FIRST in _probe(chat, [{"role": "user", "content": "?"}, called])


def _probe(chat: Chat, messages: list[Message]) -> str:
    """The rendered text, or nothing if the template can't show such messages."""
    try:
        return chat.render(messages)
    except (CodeScoutError, *TEMPLATE_ERRORS):
        return ""

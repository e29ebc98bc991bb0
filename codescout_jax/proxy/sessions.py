"""Render a long session by what a call adds to the last, so that turn 500 costs what turn 50 does.

The template is given a window: the opening, the last exchanges, and the new messages. What the new
messages append to the window is appended to the last call's turns. That is right only while the
template leaves older turns alone, so the whole history is rendered whenever there is a sign that it
may not, and always for a template that fails a rehearsal.
"""

import hashlib
import logging
import marshal
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.chat.reasoning import END_THINK
from codescout_jax.episodes.records import Ids
from codescout_jax.proxy.calls import chain_keys
from codescout_jax.proxy.wire import RefusalError

logger = logging.getLogger(__name__)

LONG_SESSION = 64
"""Fewer messages than this are rendered whole."""
_KEPT_CALLS = 1024
_WINDOW_EXCHANGES = 2
_MARSHAL_VERSION = 2  # Later ones also record which objects are shared.


@dataclass(frozen=True, eq=False)
class Turns:
    """A conversation as the template shows it."""

    closed: list[Ids]
    """Each through its end token."""
    keys: list[bytes]
    """Each names the conversation through one turn."""
    header: Ids
    """What opens the turn to be sampled."""
    shows_thinking: bool


class Sessions:
    """Remembers the latest calls of long sessions. Safe across threads."""

    def __init__(
        self,
        show: Callable[[list[Message], list[Tool]], str],
        encode: Callable[[str], list[Ids]],
    ) -> None:
        """`show` applies the template. `encode` cuts its text into turns and a header."""
        self._show = show
        self._encode = encode
        self._calls: OrderedDict[bytes, Turns] = OrderedDict()
        self._lock = threading.Lock()

    def turns(self, messages: list[Message], tools: list[Tool]) -> Turns:
        """The messages are as the client sent them."""
        if len(messages) < LONG_SESSION or not self._passes_rehearsal:
            return self._whole(messages, tools)
        digests = _prefix_digests(messages, tools)
        with self._lock:
            known = (size for size in range(len(messages), 0, -1) if digests[size] in self._calls)
            size = next(known, 0)
            last = self._calls.get(digests[size])
        turns = self._extended(last, messages, size, tools) if last else None
        turns = turns or self._whole(messages, tools)
        with self._lock:
            self._calls[digests[-1]] = turns
            if len(self._calls) > _KEPT_CALLS:
                self._calls.popitem(last=False)
        return turns

    def _whole(self, messages: list[Message], tools: list[Tool]) -> Turns:
        text = self._show(messages, tools)
        *closed, header = self._encode(text)
        return Turns(closed, chain_keys(closed), header, _shows_thinking(text))

    def _extended(
        self, last: Turns, messages: list[Message], size: int, tools: list[Tool]
    ) -> Turns | None:
        """`last` is of the first `size` messages. None if the window may not tell the truth."""
        added = messages[size:]
        asks_anew = any(message.get("role") not in ("assistant", "tool") for message in added)
        if asks_anew and last.shows_thinking:  # Templates drop thinking, however far back.
            return None
        window = _window(messages[:size])
        try:
            before = self._whole(window, tools)
            after = self._whole(window + added, tools)
        except RefusalError:
            return None  # If the whole is refused too, its message has the right numbers.
        count = len(before.closed)
        only_appends = count > 0 and after.keys[:count] == before.keys
        if not only_appends or not _same(_ends(before), _ends(last)):
            return None
        new = after.closed[count:]
        return Turns(
            last.closed + new,
            last.keys + chain_keys(new, after=last.keys[-1]),
            after.header,
            last.shows_thinking or after.shows_thinking,
        )

    @cached_property
    def _passes_rehearsal(self) -> bool:
        """Whether windows give what the whole gives, at each call of a made-up session."""
        messages: list[Message] = [{"role": "user", "content": "Begin."}]
        try:
            last = self._whole(messages, [])
            for exchange in _made_up_exchanges():
                size = len(messages)
                messages = messages + exchange
                extended = self._extended(last, messages, size, [])
                last = self._whole(messages, [])
                if extended and extended.keys != last.keys:
                    logger.info("The chat template rewrites old turns: long sessions are slower.")
                    return False
        except RefusalError as error:
            logger.info("Long sessions are rendered whole, as a trial failed. %s", error)
            return False
        return True


def _prefix_digests(messages: list[Message], tools: list[Tool]) -> list[bytes]:
    """A hash of the tools and the first n messages, for each n from 0."""
    running = hashlib.sha256()
    digests = []
    values: list[Any] = [tools, *messages]
    for value in values:
        running.update(marshal.dumps(value, _MARSHAL_VERSION))
        digests.append(running.digest())
    return digests


def _window(messages: list[Message]) -> list[Message]:
    """All before the answer to the first question, and then the last exchanges."""
    roles = [message.get("role") for message in messages]
    question = roles.index("user") if "user" in roles else len(roles)
    answers = [place for place in range(question, len(roles)) if roles[place] == "assistant"]
    if len(answers) <= _WINDOW_EXCHANGES:
        return messages
    return messages[: answers[0]] + messages[answers[-_WINDOW_EXCHANGES] :]


def _ends(turns: Turns) -> list[Ids]:
    return [*turns.closed[:1], *turns.closed[-2:], turns.header]


def _same(first: Sequence[Ids], second: Sequence[Ids]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def _shows_thinking(text: str) -> bool:
    # With thinking turned off, the text ends with an empty block, which belongs to no turn.
    return END_THINK in text.rstrip().removesuffix(END_THINK)


def _made_up_exchanges() -> list[list[Message]]:
    """Runs of tool calls, each with thinking at its start and a question at its end."""
    exchanges = []
    for length in (1, 5, 0, 20, 2):
        for number in range(length + 1):
            answer: dict[str, Any] = {"role": "assistant", "content": f"Step {number}."}
            if number == 0:
                answer["reasoning_content"] = "Let me see."
            if number < length:
                answer["tool_calls"] = [{"function": {"name": "look", "arguments": "{}"}}]
            role = "tool" if number < length else "user"
            exchanges.append([answer, {"role": role, "content": f"Line {number}."}])
    return exchanges

"""Keep an issue from filling the context before the agent has searched."""

import json
import math
from functools import lru_cache
from typing import TYPE_CHECKING

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.tasks.shorten import fits, shorten

if TYPE_CHECKING:
    from codescout_jax.chat.template import Chat

CHARS_PER_TOKEN = 3
"""For an endpoint, whose tokenizer we don't have. Issues hold code, which is denser than prose."""
_SMALLEST_BUDGET = 16


class IssueLimit:
    """Shortens an issue to `max_issue_tokens`, or, if that is unset, to leave room for a reply."""

    def __init__(self, settings: RolloutSettings, chat: "Chat | None") -> None:
        self._settings = settings
        self._chat = chat
        self._shorten = lru_cache(maxsize=256)(shorten)  # A group's episodes share their issue.

    def apply(self, messages: list[Message], tools: list[Tool], issue: str) -> list[Message]:
        """The opening `messages`, with `issue` shortened where they quote it, if it is too long."""
        issue = issue.strip()
        if not issue:
            return messages
        without_issue = _replaced(messages, issue, "")
        room = self._settings.context - self._prompt_tokens(without_issue, tools)
        budget = min(self._settings.max_issue_tokens or room // 2, room)
        if budget < _SMALLEST_BUDGET:  # The prompts themselves fill the context.
            return messages
        reply = min(self._settings.max_new_tokens, room // 4)
        if not self._settings.max_issue_tokens and fits(issue, room - reply, self._count):
            return messages
        return _replaced(messages, issue, self._shorten(issue, budget, self._count))

    def _count(self, text: str) -> int:
        if self._chat is None:
            return math.ceil(len(text) / CHARS_PER_TOKEN)
        return len(self._chat.encoder.encode(self._chat.encoder.shield(text)))

    def _prompt_tokens(self, messages: list[Message], tools: list[Tool]) -> int:
        if self._chat is None:
            return self._count(json.dumps([messages, tools], ensure_ascii=False))
        return len(self._chat.prompt(messages, tools))


def _replaced(messages: list[Message], old: str, new: str) -> list[Message]:
    return [
        message | {"content": message["content"].replace(old, new)}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]

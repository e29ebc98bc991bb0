"""A request's messages as prompt ids.

The prompt always spells exactly what the template renders. A model may split a text into tokens in
its own way, though. Where a recorded call's conversation and reply come back word for word, that
turn keeps the ids that were sampled, so the next call extends the last instead of forking from it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from codescout_jax.chat.conversations import normalize_tools
from codescout_jax.chat.messages import Message, Tool
from codescout_jax.chat.reasoning import ends_inside_thinking
from codescout_jax.chat.template import Chat
from codescout_jax.episodes.records import Ids
from codescout_jax.errors import CodeScoutError
from codescout_jax.proxy.calls import chain_keys
from codescout_jax.proxy.history import TEMPLATE_ERRORS, HistoryReader
from codescout_jax.proxy.sessions import Sessions
from codescout_jax.proxy.turns import TurnEncoder
from codescout_jax.proxy.wire import ChatRequest, RefusalError, TooLongError

_SLICE_CHARS = 1 << 16


@dataclass(frozen=True, eq=False)
class Rendering:
    """A request's messages as the template shows them, encoded and split into turns."""

    turns: list[Ids]
    """As the tokenizer encodes them, each through its end token."""
    keys: list[bytes]
    """Each names the conversation through one turn."""
    header: Ids
    """What opens the turn to be sampled."""
    tools: list[Tool]
    thinking: bool
    """The header has opened a think block."""

    def prompt(self, spellings: Sequence[Ids | None], context: int) -> Ids:
        """The ids to sample from. A turn that has a spelling gets those ids in place of its own."""
        own = [
            turn if spelling is None else spelling
            for turn, spelling in zip(self.turns, spellings, strict=True)
        ]
        # Sampled ids can be more than the tokenizer's own, and must not be why a prompt is refused.
        for turns in (own, self.turns):
            prompt = np.concatenate([*turns, self.header])
            if len(prompt) < context:
                return prompt
        raise TooLongError(context, len(prompt))

    def answered(self, chat: Chat, sampled: Ids) -> tuple[bytes, Ids | None]:
        """The key that this turn will have in a later prompt, and its ids if encoding differs."""
        encoder = chat.encoder
        spoken = chat.without_stop(sampled)
        reply = encoder.shield(encoder.decode(spoken))
        encoded = encoder.encode(encoder.decode(self.header) + reply + chat.end_token)
        drawn = np.concatenate([self.header, spoken, [chat.end_id]], dtype=np.int32)
        [key] = chain_keys([encoded], after=self.keys[-1] if self.keys else b"")
        spelling = None if np.array_equal(encoded, drawn) else drawn
        return key, spelling


class Renderer:
    """Applies the template to requests, and encodes them. Safe across threads."""

    def __init__(self, chat: Chat, context: int) -> None:
        self._chat = chat
        self._context = context
        self._history = HistoryReader(chat)
        self._sessions = Sessions(self._show, TurnEncoder(chat).encode)

    def render(self, request: ChatRequest) -> Rendering:
        """Messages that the template can't show are refused with a 400."""
        with _refusing():
            tools = normalize_tools(request.tools or request.functions)
            turns = self._sessions.turns(request.messages, tools)
        thinking = ends_inside_thinking(self._chat.encoder.decode(turns.header))
        return Rendering(turns.closed, turns.keys, turns.header, tools, thinking)

    def _show(self, messages: list[Message], tools: list[Tool]) -> str:
        with _refusing():
            text = self._chat.render(self._history.messages(messages), tools)
        if len(text) > max(8 * self._context, _SLICE_CHARS):
            _refuse_early(self._chat, text, self._context)
        return text


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except CodeScoutError as error:
        raise RefusalError(400, "invalid_messages", str(error), "messages") from error
    except TEMPLATE_ERRORS as error:
        message = f"The model's chat template can't show these messages and tools: {error!s:.200}"
        raise RefusalError(400, "invalid_messages", message, "messages") from error


def _refuse_early(chat: Chat, text: str, context: int) -> None:
    """Encoding megabytes only to refuse them would take seconds."""
    count = 0
    for start in range(0, len(text), _SLICE_CHARS):
        count += len(chat.encoder.encode(text[start : start + _SLICE_CHARS]))
        if count > 2 * context:
            raise TooLongError(context, count, at_least=True)

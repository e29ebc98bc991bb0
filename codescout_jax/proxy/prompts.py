"""A request's messages as prompt ids.

The prompt always spells exactly what the template renders. A model may split a text into tokens in its own way, though.
Where a recorded call's conversation and reply come back word for word, that turn keeps the ids that were sampled, so
the next call extends the last instead of forking from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from codescout_jax.chat.conversations import normalize_messages, normalize_tools
from codescout_jax.chat.messages import Tool
from codescout_jax.chat.template import Chat
from codescout_jax.episodes.records import Ids
from codescout_jax.errors import CodeScoutError
from codescout_jax.proxy.calls import chain_keys
from codescout_jax.proxy.replies import THINK
from codescout_jax.proxy.wire import ChatRequest, RefusalError

_SLICE_CHARS = 1 << 16


@dataclass(frozen=True, eq=False)
class Rendering:
    turns: list[Ids]
    """As the tokenizer encodes them, each through its end token."""
    header: Ids
    """What opens the turn to be sampled."""
    tools: list[Tool]
    thinking: bool
    """The header has opened a think block."""

    def prompt(self, spellings: Sequence[Ids | None], context: int) -> Ids:
        own = [
            turn if spelling is None else spelling
            for turn, spelling in zip(self.turns, spellings, strict=True)
        ]
        # Sampled ids can be more than the tokenizer's own, and must not be why a prompt is refused.
        for turns in (own, self.turns):
            if len(prompt := np.concatenate([*turns, self.header])) < context:
                return prompt
        raise _too_long(context, str(len(prompt)))

    def answered(self, chat: Chat, sampled: Ids) -> tuple[bytes, Ids | None]:
        """The key that this turn will have in a later prompt, and its ids if encoding will give others."""
        encoder, spoken = chat.encoder, sampled[:-1] if sampled[-1] in chat.stop_ids else sampled
        encoded = encoder.encode(
            encoder.decode(self.header) + encoder.shield(encoder.decode(spoken)) + chat.end_token
        )
        drawn = np.concatenate([self.header, spoken, [chat.end_id]], dtype=np.int32)
        return chain_keys([*self.turns, encoded])[-1], None if np.array_equal(
            encoded, drawn
        ) else drawn


def render(chat: Chat, request: ChatRequest, context: int) -> Rendering:
    try:
        tools = normalize_tools(request.tools)
        text = chat.render(normalize_messages(request.messages), tools)
    except CodeScoutError as error:
        raise RefusalError(400, "invalid_messages", str(error), "messages") from error
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        # A template is a program, and these are its ways to meet a value that it did not expect.
        message = f"The model's chat template can't show these messages and tools: {error!s:.200}"
        raise RefusalError(400, "invalid_messages", message, "messages") from error
    if len(text) > max(8 * context, _SLICE_CHARS):
        _refuse_early(chat, text, context)
    ids = chat.encoder.encode(text)
    *turns, header = np.split(ids, np.flatnonzero(ids == chat.end_id) + 1)
    return Rendering(turns, header, tools, chat.encoder.decode(header).rstrip().endswith(THINK))


def _refuse_early(chat: Chat, text: str, context: int) -> None:
    """Encoding megabytes only to refuse them would take seconds."""
    count = 0
    for start in range(0, len(text), _SLICE_CHARS):
        count += len(chat.encoder.encode(text[start : start + _SLICE_CHARS]))
        if count > 2 * context:
            raise _too_long(context, f"over {count}")


def _too_long(context: int, count: str) -> RefusalError:
    # Agents and gateways look for this wording, as well as the code, before they compact their history.
    message = f"This model's maximum context length is {context} tokens. However, your messages resulted in {count}"
    return RefusalError(
        400, "context_length_exceeded", f"{message} tokens. Shorten them.", "messages"
    )

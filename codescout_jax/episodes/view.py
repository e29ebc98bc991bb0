"""An episode's mask as text, for people to check."""

from collections.abc import Callable
from typing import Any

import numpy as np

from codescout_jax.episodes.forest import common_prefix
from codescout_jax.episodes.records import Episode, Ids


def view(
    episode: Episode, decode: Callable[[Ids], str], max_tokens: int | None = None
) -> dict[str, Any]:
    """Each turn's text in three parts: new context, trained text, and untrained text.

    The new context is the part of the prompt that the turn before did not hold. `tokens` counts a
    prefix that turns share once.
    """
    turns: list[dict[str, Any]] = []
    earlier: list[Ids] = []
    tokens = 0
    for call in episode.calls:
        whole = np.concatenate([call.prompt, call.sampled])
        tokens += len(whole) - max((common_prefix(whole, other) for other in earlier), default=0)
        previous = earlier[-1] if earlier else whole[:0]
        shared = common_prefix(previous, call.prompt)
        within_limit = max(len(whole[:max_tokens]) - len(call.prompt), 0)
        trained = 0 if episode.untrained else within_limit
        turns.append(
            {
                "rewound_tokens": len(previous) - shared,
                "context_text": decode(call.prompt[shared:]),
                "trained_text": decode(call.sampled[:trained]),
                "untrained_text": decode(call.sampled[trained:]),
                "trained_tokens": trained,
            }
        )
        earlier.append(whole)
    trained = sum(turn["trained_tokens"] for turn in turns)
    return {
        "tokens": tokens,
        "trained_tokens": trained,
        "untrained": episode.untrained,
        "turns": turns,
    }

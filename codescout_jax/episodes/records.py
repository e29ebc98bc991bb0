"""What happened in an attempt at a task. Training reads these records and nothing else."""

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
SOURCE = "codescout_source"
"""In an episode's `info`: the name of its source in a mix."""


class Ending(StrEnum):
    """Why an episode stopped."""

    FINISHED = "finished"
    """The agent handed in its answer."""
    NO_TOOL_CALL = "no_tool_call"
    TURN_LIMIT = "turn_limit"
    CONTEXT_LIMIT = "context_limit"
    FAILED = "failed"
    """Lost to the infrastructure: it has no reward, and counts in no baseline."""


@dataclass(frozen=True, eq=False)
class Call:
    """One model request. Its sampled ids, and only those, become targets."""

    prompt: Ids
    sampled: Ids
    logprobs: NDArray[np.float32]
    """The sampler's, one a sampled token; NaN where nothing sampled it, as in SFT."""
    versions: Ids
    """The policy version that drew each sampled token."""
    text: str = ""
    """The sampled ids decoded, for people to read. Never encoded again."""
    routes: NDArray[np.int16] | None = None
    """With `engine.replay_routing`, [tokens, layers, experts a token]: the sampler's experts for
    the tokens that it read after the episode's last call. It is not stored."""

    def __post_init__(self) -> None:
        if not len(self.prompt):
            raise ValueError("A call needs a prompt: nothing could predict its first token.")
        if not len(self.sampled) == len(self.logprobs) == len(self.versions):
            raise ValueError(
                "A call needs one log-probability and one version for each sampled token."
            )

    @classmethod
    def demonstration(cls, prompt: Ids, written: Ids, text: str = "") -> "Call":
        """A turn to imitate, which no sampler drew."""
        logprobs = np.full(len(written), np.nan, np.float32)
        versions = np.zeros(len(written), np.int32)
        return cls(prompt, written, logprobs, versions, text)


@dataclass
class Episode:
    """One attempt at a task: its calls, its messages, its reward, and how it ended."""

    task_id: str
    calls: list[Call] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    ending: Ending = Ending.FINISHED
    reward: float | None = None
    """None for a failed episode and for an SFT conversation."""
    reward_parts: dict[str, float] = field(default_factory=dict)
    stats: dict[str, float] = field(default_factory=dict)
    """Counts and scores, such as `tools/timeout`; a step logs the mean of each under its name."""
    info: dict[str, Any] = field(default_factory=dict)
    """What the environment wants kept, such as the answer; for a failed episode, `error`."""
    untrained: str | None = None
    """Why none of its tokens are in the loss. They are counted as `tokens/dropped/REASON`."""
    answer: Any = field(default=None, compare=False, repr=False)
    """The environment's own, for rewards that see a whole group. It is not stored."""

    @property
    def sampled_tokens(self) -> int:
        """In all its calls."""
        return sum(len(call.sampled) for call in self.calls)

    def cut(self, max_tokens: int) -> "Episode":
        """A copy without the tokens that stand after the first `max_tokens` of their context."""
        calls = []
        for call in self.calls:
            room = max_tokens - len(call.prompt)
            if room > 0:
                kept = (call.sampled[:room], call.logprobs[:room], call.versions[:room])
                calls.append(Call(call.prompt, *kept, call.text))
        return replace(self, calls=calls)


@dataclass
class Group:
    """Episodes whose rewards are compared with each other."""

    key: str
    episodes: list[Episode]
    discarded: Counter[str] = field(default_factory=Counter)
    """Tokens sampled in attempts that were thrown away and played again, by reason."""
    replaced: bool = False
    """Whether `rollout.refill` played another in its place."""

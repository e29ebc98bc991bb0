"""How episodes are played."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from codescout_jax.config.base import (
    DECIDES_SCORE,
    FOLLOWS_MODEL,
    MAY_CHANGE,
    SHAPES_CALLS,
    Settings,
)


class Sampling(Settings):
    """How each token is drawn."""

    temperature: NonNegativeFloat = 1.0
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens."""


class RolloutSettings(Settings):
    """How many episodes are played, and within which limits."""

    group_size: Annotated[PositiveInt, SHAPES_CALLS] = 8
    """Episodes of one task whose rewards are compared."""
    groups_per_step: Annotated[PositiveInt, SHAPES_CALLS] = 8
    """Tasks in one update."""
    refill: NonNegativeInt = 0
    """How many more groups a batch may play, in place of those whose rewards are all equal."""
    max_staleness: Annotated[NonNegativeInt, MAY_CHANGE] = 0
    """How many weight versions generation may run ahead of training. 0 is synchronous."""
    temperature: Annotated[PositiveFloat, SHAPES_CALLS] = 1.0
    """Applied by sampler and trainer alike. There is no top-p or top-k in training: they would bias
    the gradient."""
    max_turns: Annotated[PositiveInt, DECIDES_SCORE, FOLLOWS_MODEL] = 6
    """Model calls in an episode."""
    context: Annotated[PositiveInt, DECIDES_SCORE, FOLLOWS_MODEL, SHAPES_CALLS] = 4096
    """Tokens in an episode, prompt included."""
    max_issue_tokens: Annotated[int | None, DECIDES_SCORE, FOLLOWS_MODEL] = Field(None, ge=16)
    """A longer issue is shortened, and counted. By default, only one that leaves no room for a
    reply."""
    max_new_tokens: Annotated[PositiveInt, DECIDES_SCORE, FOLLOWS_MODEL] = 1024
    """Tokens sampled in one call."""
    last_turn_reminder: Annotated[bool, DECIDES_SCORE, FOLLOWS_MODEL] = False
    """Tell the agent when its next turn is the last."""
    episode_timeout_seconds: Annotated[PositiveFloat, MAY_CHANGE] = 1800.0
    """An episode that takes longer counts as a failure of the infrastructure."""
    attempts: Annotated[PositiveInt, MAY_CHANGE] = 3
    """Tries at an episode whose infrastructure fails."""
    max_failure_rate: Annotated[float, MAY_CHANGE] = Field(0.25, ge=0, le=1)
    """The run stops when a larger share of recent episodes is lost to the infrastructure."""
    concurrency: Annotated[PositiveInt, MAY_CHANGE] = 256
    """Episodes played at once."""
    workers: Annotated[Literal["local", "ray"], MAY_CHANGE] = "local"
    """Where sandboxes and grading run: beside the trainer, or on every node of the Ray cluster that
    is running here or that RAY_ADDRESS names."""


@dataclass(frozen=True)
class Batching:
    """How RL's steps divide into batches. A batch's groups are sampled for the same weights."""

    batches: int
    steps: int
    """In one batch."""
    groups: int
    """In one batch."""

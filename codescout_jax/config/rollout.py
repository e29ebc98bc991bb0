"""How episodes are played."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from codescout_jax.config.base import Settings


class Sampling(Settings):
    temperature: NonNegativeFloat = 1.0
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens."""


class RolloutSettings(Settings):
    group_size: PositiveInt = 8
    """Episodes of one task whose rewards are compared."""
    groups_per_step: PositiveInt = 8
    """Tasks in one update."""
    max_staleness: NonNegativeInt = 0
    """How many weight versions generation may run ahead of training. 0 is synchronous."""
    temperature: PositiveFloat = 1.0
    """Applied by sampler and trainer alike. There is no top-p or top-k in training: they would bias the gradient."""
    max_turns: PositiveInt = 6
    """Model calls in an episode."""
    context: PositiveInt = 4096
    """Tokens in an episode, prompt included."""
    max_issue_tokens: int | None = Field(None, ge=16)
    """A longer issue is shortened, and counted. By default, only one that leaves no room for a reply."""
    max_new_tokens: PositiveInt = 1024
    """Tokens sampled in one call."""
    last_turn_reminder: bool = False
    """Tell the agent when its next turn is the last."""
    episode_timeout_seconds: PositiveFloat = 1800.0
    """An episode that takes longer counts as a failure of the infrastructure."""
    attempts: PositiveInt = 3
    """Tries at an episode whose infrastructure fails."""
    max_failure_rate: float = Field(0.25, ge=0, le=1)
    """The run stops when a larger share of recent episodes is lost to the infrastructure."""
    concurrency: PositiveInt = 256
    """Episodes played at once."""

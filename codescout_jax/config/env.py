"""The environment and its rewards."""

from typing import Any, Literal

from pydantic import PositiveInt

from codescout_jax.config.base import Settings


class LocalizationSettings(Settings):
    kind: Literal["localization"] = "localization"
    prompt_turns: PositiveInt = 4
    """The turn budget that the prompt states. The harness's own limit is `rollout.max_turns`."""


class RewardSettings(Settings):
    fn: str
    """A built-in reward, or `your.module:function`."""
    weight: float = 1.0
    """The episode's reward is the weighted sum of all entries."""
    args: dict[str, Any] = {}
    """Keyword arguments of the function."""


EnvSettings = LocalizationSettings

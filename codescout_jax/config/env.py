"""The environment and its rewards."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PositiveInt, Tag

from codescout_jax.config.base import Settings


class LocalizationSettings(Settings):
    kind: Literal["localization"] = "localization"
    """Search a repository and name the code that must change."""
    prompts: str = "full"
    """`full`, `brief` (the fewest tokens), or a folder whose files replace those of `full`."""
    prompt_turns: PositiveInt = 4
    """The turn budget that the prompt states. The harness's own limit is `rollout.max_turns`."""
    max_calls_per_turn: PositiveInt = 5
    """Further tool calls in a turn get an error and are not run."""


class CustomEnvSettings(Settings):
    kind: str
    """`your.module:Thing`: a class or function that makes an environment."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments. It also gets `rewards`, `repos` and `sandbox` if it has parameters of those names."""


class RewardSettings(Settings):
    fn: str
    """A built-in reward, or `your.module:function`."""
    weight: float = 1.0
    """The episode's reward is the weighted sum of all entries."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of the function."""


def _kind(value: Any) -> str:
    kind = str(value.get("kind", "localization") if isinstance(value, dict) else getattr(value, "kind", None))
    return "custom" if ":" in kind else kind


EnvSettings = Annotated[
    Annotated[LocalizationSettings, Tag("localization")] | Annotated[CustomEnvSettings, Tag("custom")],
    Discriminator(
        _kind, custom_error_type="env_kind", custom_error_message="`kind` must be localization or your.module:Thing"
    ),
]

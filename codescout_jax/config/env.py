"""The environment and its rewards."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_serializer,
    model_validator,
)

from codescout_jax.config.base import FOLLOWS_MODEL, MAY_CHANGE, Settings


class LocalizationSettings(Settings):
    """The environment in which the agent names the code that an issue is about."""

    kind: Annotated[Literal["localization"], FOLLOWS_MODEL] = "localization"
    """Search a repository and name the code that must change."""
    prompts: Annotated[str, FOLLOWS_MODEL] = "full"
    """`full`, `brief` (the fewest tokens), `codescout` (for its released models), or a folder of
    replacements."""
    prompt_turns: Annotated[PositiveInt, FOLLOWS_MODEL] = 4
    """The turn budget that the prompt states. The harness's own limit is `rollout.max_turns`."""
    max_calls_per_turn: Annotated[PositiveInt, FOLLOWS_MODEL] = 5
    """Further tool calls in a turn get an error and are not run. With `prompts: codescout` it is
    only stated."""
    search: Annotated[bool, FOLLOWS_MODEL] = False
    """Give the agent the `search` tool, which ranks the repository's functions by some words."""
    search_hits: Annotated[int, FOLLOWS_MODEL] = Field(5, ge=1, le=50)
    """The functions that one search returns."""

    @property
    def as_codescout(self) -> bool:
        """Whether the tools behave as in CodeScout's own harness."""
        return self.prompts == "codescout"


class ExternalSettings(Settings):
    """In place of an environment: an agent of your own, behind the proxy."""

    kind: Literal["external"] = "external"
    """Train an outside agent, which calls the model through the proxy."""
    agent: tuple[str, ...] = ()
    """A program and its arguments, launched for each task and rollout. With none, agents report by
    themselves."""
    grader: tuple[str, ...] = ()
    """A program and its arguments, run after `agent` in the same folder. Its last line of output is
    the score."""
    grader_timeout_seconds: Annotated[PositiveFloat, MAY_CHANGE] = 600.0
    """A grader that takes longer counts as a failure of the infrastructure."""
    group_by: Annotated[Literal["task", "parent", "release", "agent"], MAY_CHANGE] = "task"
    """What a report without a `group` is compared by. `release` is the policy version; `agent` is
    agent and release."""
    helper_tags: tuple[str, ...] = ("helper",)
    """Calls with any of these tags are answered and counted, but not trained."""
    frozen: bool = False
    """The control arm: serve, score and log as usual, but never change the weights."""

    @model_validator(mode="after")
    def _agent_has_grader(self) -> Self:
        if bool(self.agent) != bool(self.grader):
            raise ValueError(
                "`agent` and `grader` go together; "
                "set both, or neither for agents that report by themselves"
            )
        return self


class RepairSettings(Settings):
    """The environment in which the agent fixes a bug, and tests grade it."""

    kind: Annotated[Literal["repair"], FOLLOWS_MODEL] = "repair"
    """Edit a repository until its tests pass."""
    prompts: Annotated[str, FOLLOWS_MODEL] = "full"
    """`full`, `brief` (the fewest tokens), or a folder whose files replace those of `full`."""
    prompt_turns: Annotated[PositiveInt, FOLLOWS_MODEL] = 40
    """The turn budget that the prompt states. The harness's own limit is `rollout.max_turns`."""
    max_calls_per_turn: Annotated[PositiveInt, FOLLOWS_MODEL] = 5
    """Further tool calls in a turn get an error and are not run."""
    scout: str | None = None
    """A file of predicted locations, as `eval` writes them. Each task's are put into its prompt."""
    test_seconds: PositiveFloat = 120.0
    """The time that grading gives a task's tests, beside `seconds_per_test`."""
    seconds_per_test: NonNegativeFloat = 0.05
    """More time for each test that the task names."""
    test_network: bool = False
    """Give the tests, and so the patched code, this machine's network while grading, as SWE-bench's
    harness does. The agent's own shell never has one."""


class HarborSettings(Settings):
    """The environment for terminal tasks in Harbor's format."""

    kind: Annotated[Literal["harbor"], FOLLOWS_MODEL] = "harbor"
    """Work in a terminal, and be graded by each task's own tests."""
    prompts: Annotated[str, FOLLOWS_MODEL] = "full"
    """`full`, `brief` (the fewest tokens), or a folder whose files replace those of `full`."""
    prompt_turns: Annotated[PositiveInt, FOLLOWS_MODEL] = 40
    """The turn budget that the prompt states. The harness's own limit is `rollout.max_turns`."""
    max_calls_per_turn: Annotated[PositiveInt, FOLLOWS_MODEL] = 5
    """Further tool calls in a turn get an error and are not run."""
    check_solutions: Annotated[bool, MAY_CHANGE] = True
    """Before step 1, grade each task with its solution and with no action. A pass is cached."""
    keep_processes: bool = False
    """Leave the agent's background jobs running for the tests, as tasks about servers need. A job
    can then read the tests, and write the reward."""


class CustomEnvSettings(Settings):
    """An environment that you wrote."""

    kind: str
    """`your.module:Thing`: a class or function that makes an environment."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments. It also gets `rewards`, `repos` and `sandbox` if it has parameters of
    those names."""


class RewardSettings(Settings):
    """One term of the reward. A name alone is short for `{fn: NAME}`."""

    fn: str
    """A built-in reward, or `your.module:function`. It is called as `fn(attempt, **args)`, with a
    `codescout_jax.envs.rewards.Attempt`. In localization, an episode that runs out of turns is
    rewarded but not trained."""
    weight: float = 1.0
    """The episode's reward is the weighted sum of all entries."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of the function."""
    group: bool = False
    """The function takes the list of a group's attempts, and returns a number for each. It counts
    in training only. `length_penalty` is such a one by itself."""

    @model_validator(mode="before")
    @classmethod
    def _read_bare_name(cls, value: Any) -> Any:
        value = {"fn": value} if isinstance(value, str) else value
        is_of_groups = isinstance(value, dict) and value.get("fn") == "length_penalty"
        return {"group": True} | value if is_of_groups else value

    @model_serializer(mode="wrap")
    def _as_first_released(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """Stored evaluations compare this list whole, and theirs have no `group`."""
        return {key: value for key, value in dump(self).items() if key != "group" or value}


def _kind(value: Any) -> str:
    kind = str(
        value.get("kind", "localization")
        if isinstance(value, dict)
        else getattr(value, "kind", None)
    )
    return "custom" if ":" in kind else kind


EnvSettings = Annotated[
    Annotated[LocalizationSettings, Tag("localization")]
    | Annotated[RepairSettings, Tag("repair")]
    | Annotated[HarborSettings, Tag("harbor")]
    | Annotated[ExternalSettings, Tag("external")]
    | Annotated[CustomEnvSettings, Tag("custom")],
    Discriminator(
        _kind,
        custom_error_type="env_kind",
        custom_error_message=(
            "`kind` must be localization, repair, harbor, external or your.module:Thing"
        ),
    ),
]

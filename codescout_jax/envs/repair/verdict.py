"""Which tests a task names, how a patch fared on them, and the rewards for that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, ValidationError

from codescout_jax.config.env import RewardSettings
from codescout_jax.envs.rewards import Attempt, Rewards
from codescout_jax.episodes.records import Ending
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.read import Nested, RowModel, explain
from codescout_jax.tasks.task import Task

# SWE-bench Verified lists these, from a progress line and a nested run in pytest's own logs.
_NOT_TESTS = {"[100%]", "test_capsysbinary.py::test_hello"}


class TaskTests(RowModel):
    """SWE-smith's and SWE-bench's columns. Tests are named as their runner prints them."""

    fail_to_pass: Annotated[tuple[str, ...], Nested] = Field(alias="FAIL_TO_PASS")
    pass_to_pass: Annotated[tuple[str, ...] | None, Nested] = Field(None, alias="PASS_TO_PASS")
    test_patch: str | None = None

    @property
    def to_fix(self) -> frozenset[str]:
        """The tests that fail with the bug, and must pass after the patch."""
        return frozenset(self.fail_to_pass)

    @property
    def to_keep(self) -> frozenset[str]:
        """The tests that pass with the bug, and must still pass."""
        return frozenset(self.pass_to_pass or ()) - _NOT_TESTS


def named_tests(task: Task) -> TaskTests:
    """The tests that the task's row lists. A row without FAIL_TO_PASS is an error."""
    try:
        return TaskTests.model_validate(task.row)
    except ValidationError as error:
        raise CodeScoutError(
            f"{task.instance_id} is not a repair task: {explain(error)} "
            "FAIL_TO_PASS and PASS_TO_PASS are lists of test ids; "
            "`codescout tasks inject --find-tests` makes such tasks."
        ) from error


@dataclass(frozen=True)
class Verdict:
    """How a patch fared on a task's tests. Reward functions get it as `attempt.answer`."""

    progress: float = 0.0
    """The share of FAIL_TO_PASS that passed; 0 if there are none."""
    maintenance: float = 0.0
    """The share of PASS_TO_PASS that passed; 1 if there are none."""
    not_passed: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    """Files whose changes were not applied, as they belong to the tests."""
    cut_short: str = ""
    """Why the test run did not reach its end. What passed until then counts."""
    void: str = ""
    """Why nothing counts."""

    @property
    def resolved(self) -> bool:
        """Whether every listed test passed."""
        return self.progress == self.maintenance == 1


def maintenance(attempt: Attempt) -> float:
    """The share of PASS_TO_PASS that passed."""
    return float(attempt.answer.maintenance)


def progress(attempt: Attempt, power: float = 1.33) -> float:
    """The share of FAIL_TO_PASS that passed, raised to `power`."""
    if power <= 0:
        raise CodeScoutError(
            f"progress: power must be above 0, or doing nothing would earn it. Got {power}."
        )
    return float(attempt.answer.progress**power)


def resolved(attempt: Attempt) -> float:
    """1 if every listed test passed, else 0."""
    return float(attempt.answer.resolved)


DEFAULT_REWARDS = (
    RewardSettings(fn="maintenance", weight=0.2),
    RewardSettings(fn="progress", weight=0.3),
    RewardSettings(fn="resolved", weight=0.5),
)


def repair_rewards(entries: Sequence[RewardSettings] = ()) -> Rewards:
    """The rewards that `entries` name, or `DEFAULT_REWARDS` if there are none."""
    example = Attempt(Task("example", "An issue."), Ending.FINISHED, 1, Verdict(), {})
    built_in: dict[str, Callable[..., float]] = {
        "maintenance": maintenance,
        "progress": progress,
        "resolved": resolved,
    }
    return Rewards(entries or DEFAULT_REWARDS, built_in, example)

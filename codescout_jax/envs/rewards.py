"""An episode's reward: a weighted sum of functions, each called as `fn(attempt, **args)`."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from codescout_jax.chat.messages import Message
from codescout_jax.config.base import suggest
from codescout_jax.config.env import RewardSettings
from codescout_jax.config.plugins import resolve
from codescout_jax.episodes.records import Ending
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Task

_SUMMARY_NAMES = ("mean", "std", "max")
"""A part is logged as `reward/NAME`, and these names are taken by the whole reward."""


@dataclass(frozen=True)
class Attempt:
    """What a reward function sees of an episode."""

    task: Task
    ending: Ending
    turns: int
    """The number of model calls."""
    answer: Any
    """The environment's own. In localization, the `Locations` that were handed in."""
    stats: dict[str, float]
    """The episode's counts and scores, such as `tools/calls`."""
    messages: Sequence[Message] = ()
    """The transcript. Read it, but don't change it.

    Replies are as parsed: a tool call that can't be read has no name and no arguments, and a reply
    that the context cut off is left out.
    """


def multiturn_reward(attempt: Attempt, minimal_turns: int = 1, maximal_turns: int = 5) -> float:
    """1 when the number of model calls lies in the range, both ends included."""
    if minimal_turns > maximal_turns:
        raise CodeScoutError(
            f"multiturn_reward: minimal_turns ({minimal_turns}) "
            f"is above maximal_turns ({maximal_turns})."
        )
    return float(minimal_turns <= attempt.turns <= maximal_turns)


class Rewards:
    """The reward functions that a config names, with their weights and arguments.

    They are found and checked at once, so that a mistake stops a run before it starts. Built-in
    functions are also tried on `example`. A user's own are not: a call may cost something.
    """

    def __init__(
        self,
        entries: Sequence[RewardSettings],
        built_in: dict[str, Callable[..., float]],
        example: Attempt,
    ) -> None:
        built_in = {"multiturn_reward": multiturn_reward, **built_in}
        self._functions: dict[str, tuple[float, Callable[..., float], dict[str, Any]]] = {}
        for number, entry in enumerate(entries, 1):
            function = resolve(entry.fn, built_in, "reward")
            args = checked_arguments(function, entry.args, f"The reward '{entry.fn}'", positional=1)
            if inspect.iscoroutinefunction(function):
                raise CodeScoutError(f"The reward '{entry.fn}' is async. Make it a plain function.")
            if entry.fn in built_in:
                function(example, **args)
            name = entry.fn.rpartition(":")[2]
            if name in self._functions or name in _SUMMARY_NAMES:
                name = f"{name}_{number}"
            self._functions[name] = (entry.weight, function, args)

    def parts(self, attempt: Attempt) -> dict[str, float]:
        """Each function's weighted value. They add up to the reward."""
        parts = {}
        for name, (weight, function, args) in self._functions.items():
            value = function(attempt, **args)
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise CodeScoutError(
                    f"The reward '{name}' gave {value!r} on {attempt.task.instance_id}. "
                    "It must return a finite number."
                )
            parts[name] = weight * float(value)
        return parts


def checked_arguments(
    function: Any, args: dict[str, Any], what: str, positional: int = 0
) -> dict[str, Any]:
    """A config's keyword arguments for `function`, converted to the types that it declares."""
    if not callable(function):
        raise CodeScoutError(f"{what} is not a function or a class.")
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # Annotations that only a type checker can see.
        signature = inspect.signature(function)
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        known = list(parameters)[positional:]
        for key in args.keys() - known:
            hint = suggest(key, known) if known else "it takes none"
            raise CodeScoutError(f"{what} has no argument '{key}'; {hint}")
    try:
        signature.bind(*[None] * positional, **args)
    except TypeError as error:
        raise CodeScoutError(f"{what} can't be called with these args: {error}.") from error
    return {key: _converted(value, parameters.get(key), what) for key, value in args.items()}


def _converted(value: Any, parameter: inspect.Parameter | None, what: str) -> Any:
    if parameter is None:
        return value
    if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return value
    try:
        return TypeAdapter(parameter.annotation).validate_python(value)
    except PydanticUserError:  # A class of the user's own, which only they can check.
        return value
    except ValidationError as error:
        raise CodeScoutError(
            f"{what}, argument '{parameter.name}': {error.errors()[0]['msg']}, got {value!r}."
        ) from error

"""An episode's reward: a weighted sum of functions, each called as `fn(attempt, **args)`."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from codescout_jax.chat.messages import Message
from codescout_jax.config.base import suggest
from codescout_jax.config.env import RewardSettings
from codescout_jax.config.plugins import resolve
from codescout_jax.envs.judge import judge
from codescout_jax.episodes.records import Call, Ending
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Task
from sandboxes.threads import call_in_thread

_SUMMARY_NAMES = ("mean", "std", "max")
"""A part is logged as `reward/NAME`, and these names are taken by the whole reward."""


class TurnTokens(NamedTuple):
    """The tokens of one model call."""

    read: int
    """Those that are new in its prompt: the opening, or the last tool output."""
    sampled: int


def turn_tokens(calls: Sequence[Call]) -> tuple[TurnTokens, ...]:
    """For calls of which each goes on from the last."""
    ends = [0, *(len(call.prompt) + len(call.sampled) for call in calls)]
    pairs = zip(calls, ends, strict=False)
    return tuple(TurnTokens(len(call.prompt) - end, len(call.sampled)) for call, end in pairs)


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
    tokens: Sequence[TurnTokens] = ()
    """For each turn. Empty for a script, and for a model behind an endpoint."""
    reward: float | None = None
    """For a group's reward: what the episode's own rewards add up to."""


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
        self._quick = {"multiturn_reward": multiturn_reward, **built_in}
        self._functions: dict[str, tuple[float, Callable[..., Any], dict[str, Any]]] = {}
        for name, entry in zip(part_names(entries), entries, strict=True):
            if entry.group:  # The trainer adds those.
                continue
            function = resolve(entry.fn, self._quick | {"judge": judge}, "reward")
            args = checked_arguments(function, entry.args, f"The reward '{entry.fn}'", positional=1)
            if entry.fn in self._quick:
                function(example, **args)
            self._functions[name] = (entry.weight, function, args)

    async def parts(self, attempt: Attempt) -> dict[str, float]:
        """Each function's weighted value. They add up to the reward."""
        parts = {}
        for name, (weight, function, args) in self._functions.items():
            is_quick = function in self._quick.values()
            value = (
                function(attempt, **args)
                if is_quick
                else await call_reward(function, attempt, args)
            )
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise CodeScoutError(
                    f"The reward '{name}' gave {value!r} on {attempt.task.instance_id}. "
                    "It must return a finite number."
                )
            parts[name] = weight * float(value)
        return parts


def part_names(entries: Sequence[RewardSettings]) -> list[str]:
    """Under which each is logged."""
    names: list[str] = []
    for number, entry in enumerate(entries, 1):
        name = entry.fn.rpartition(":")[2]
        names.append(f"{name}_{number}" if name in (*names, *_SUMMARY_NAMES) else name)
    return names


async def call_reward(function: Callable[..., Any], given: Any, args: dict[str, Any]) -> Any:
    """A plain function runs on a thread, so that a slow one stalls no other episode."""
    value = await call_in_thread(partial(function, given, **args), "reward")
    return await value if inspect.isawaitable(value) else value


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

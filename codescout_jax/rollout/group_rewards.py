"""Rewards that see a whole group. They are added once its episodes are graded."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from codescout_jax.config.env import RewardSettings
from codescout_jax.config.plugins import resolve
from codescout_jax.envs.rewards import (
    Attempt,
    call_reward,
    checked_arguments,
    part_names,
    turn_tokens,
)
from codescout_jax.episodes.records import Ending, Episode, Group
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.tasks.task import Task


def length_penalty(
    attempts: Sequence[Attempt], sampled: float = 0.25, read: float = 0.1, turns: float = 0.1
) -> list[float]:
    """prime-rl's: each cost, as a share of the group's largest, times the group's mean reward.

    So a group that earns nothing is not taught to give up sooner. Nor is one that earns less.
    """
    costs = [
        (sampled, [sum(turn.sampled for turn in own.tokens) for own in attempts]),
        (read, [sum(turn.read for turn in own.tokens) for own in attempts]),
        (turns, [own.turns for own in attempts]),
    ]
    scale = max(0.0, fmean(own.reward or 0 for own in attempts))
    return [
        -scale * sum(weight * sizes[index] / max(*sizes, 1) for weight, sizes in costs)
        for index in range(len(attempts))
    ]


class GroupRewards:
    """Those of a config's rewards that have `group: true`."""

    def __init__(self, entries: Sequence[RewardSettings]) -> None:
        self._functions: dict[str, tuple[float, Callable[..., Any], dict[str, Any]]] = {}
        for name, entry in zip(part_names(entries), entries, strict=True):
            if entry.group:
                function = resolve(entry.fn, {"length_penalty": length_penalty}, "group reward")
                what = f"The reward '{entry.fn}'"
                args = checked_arguments(function, entry.args, what, positional=1)
                self._functions[name] = (entry.weight, function, args)

    async def add_to(self, group: Group, task: Task) -> None:
        """If one fails for the infrastructure, the whole group is lost to it."""
        graded = [episode for episode in group.episodes if episode.reward is not None]
        if not graded or not self._functions:
            return
        attempts = [_attempt(task, episode) for episode in graded]
        try:
            for name, (weight, function, args) in self._functions.items():
                values = _checked(name, await call_reward(function, attempts, args), len(graded))
                for episode, value in zip(graded, values, strict=True):
                    episode.reward_parts = episode.reward_parts | {name: weight * value}
                    episode.reward = (episode.reward or 0) + weight * value
        except InfrastructureError as error:
            for episode in graded:
                episode.ending = Ending.FAILED
                episode.reward = None
                episode.info = episode.info | {"error": str(error)}


def _attempt(task: Task, episode: Episode) -> Attempt:
    return Attempt(
        task,
        episode.ending,
        len(episode.calls),
        episode.answer,
        episode.stats,
        episode.messages,
        turn_tokens(episode.calls),
        episode.reward,
    )


def _checked(name: str, given: Any, count: int) -> list[float]:
    try:
        values = [float(value) for value in given]
    except (TypeError, ValueError):
        values = []
    if len(values) != count or not all(map(math.isfinite, values)):
        raise CodeScoutError(
            f"The reward '{name}' gave {given!r:.200}. "
            f"It must return a finite number for each of its {count} attempts."
        )
    return values

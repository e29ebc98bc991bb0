"""From the rewards of one group to its advantages."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from codescout_jax.config.plugins import resolve
from codescout_jax.episodes.records import Episode, Group
from codescout_jax.errors import CodeScoutError

Values = NDArray[np.float64]
AdvantageFunction = Callable[[Values], Values]
"""It sees the rewards of a group's graded episodes. Ours are given only those that differ."""

_ROUNDING = 1e-12
"""Rewards closer than this, or than this share of the largest, differ only by rounding."""


def centered(rewards: Values) -> Values:
    """Each reward minus the group's mean."""
    return rewards - rewards.mean()


def standardized(rewards: Values) -> Values:
    """Centered, and divided by the group's standard deviation."""
    return centered(rewards) / (rewards.std(ddof=1) + 1e-6)


def entropic(rewards: Values) -> Values:
    """Favour the best attempt: weigh by softmax(β·reward), where β puts that ln 2 from uniform.

    The distance is the KL divergence. Where half of the group or more shares the best reward, no β
    reaches it, and the best take all the weight.
    """
    gaps = (rewards - rewards.max()) / np.ptp(rewards)
    low = 0.0
    high = 1e6
    for _ in range(60):
        beta = (low + high) / 2
        weights = np.exp(beta * gaps)
        divergence = beta * np.average(gaps, weights=weights) - np.log(weights.mean())
        if divergence <= np.log(2):
            low = beta
        else:
            high = beta
    others = (weights.sum() - weights) / (len(weights) - 1)
    return weights / (others + 1e-12) - 1


def turn_returns(episodes: Sequence[Episode]) -> list[Values]:
    """For each turn, what was earned from there on, minus the group's mean from the same turn on.

    An episode that has ended counts in that mean with the 0 that it has left to earn.
    """
    to_come = np.zeros((len(episodes), max(len(episode.calls) for episode in episodes)))
    for row, episode in zip(to_come, episodes, strict=True):
        turns = len(episode.calls)
        earned = np.zeros(turns + 1)
        given = episode.info.get("turn_rewards", [])[:turns]
        earned[1 : len(given) + 1] = given
        row[:turns] = episode.reward - earned.cumsum()[:turns]
    gaps = to_come - to_come.mean(axis=0)
    gaps[np.abs(gaps) < _ROUNDING] = 0
    return [row[: len(episode.calls)] for row, episode in zip(gaps, episodes, strict=True)]


_BUILT_IN = {"centered": centered, "standardized": standardized, "entropic": entropic}


def find_advantage(name: str) -> AdvantageFunction:
    """A built-in one, or the user's own."""
    return resolve(name, {**_BUILT_IN, "turn_returns": turn_returns}, "advantage")


def token_advantages(group: Group, name: str) -> list[Values]:
    """For each episode, one value for all its tokens, or one for each.

    A function with a parameter `episodes` gets the graded ones, and returns for each a number, or
    one for each turn, or one for each token.
    """
    function: Any = find_advantage(name)
    parameters = _parameters(function)
    if "episodes" not in parameters:
        return list(group_advantages(group, name).reshape(-1, 1))
    graded = [episode for episode in group.episodes if episode.reward is not None]
    offered = {"episodes": graded, "rewards": np.array([episode.reward for episode in graded])}
    wanted = {key: value for key, value in offered.items() if key in parameters}
    given = list(function(**wanted)) if graded else []
    if len(given) != len(graded):
        raise CodeScoutError(f"loss.advantage gave {len(given)} values for {len(graded)} episodes.")
    spread = map(_for_each_token, graded, given)
    return [np.zeros(1) if own.reward is None else next(spread) for own in group.episodes]


def _parameters(function: Any) -> Sequence[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # One of NumPy's own, such as numpy:sign.
        return []


def _for_each_token(episode: Episode, given: Any) -> Values:
    values = np.atleast_1d(np.asarray(given, np.float64))
    lengths = [len(call.sampled) for call in episode.calls]
    if (
        values.shape not in ((1,), (len(lengths),), (sum(lengths),))
        or not np.isfinite(values).all()
    ):
        raise CodeScoutError(
            f"loss.advantage gave {given!r:.200} for an episode of {len(lengths)} turns and "
            f"{sum(lengths)} tokens. Give a finite number, or one for each turn or token."
        )
    if not sum(lengths):
        return np.zeros(1)
    return np.repeat(values, lengths) if len(values) == len(lengths) else values


def group_advantages(group: Group, name: str) -> Values:
    """One for each episode. An episode with no reward gets 0, and is no part of the baseline."""
    is_graded = np.array([episode.reward is not None for episode in group.episodes], bool)
    rewards = np.array([episode.reward for episode in group.episodes], np.float64)[is_graded]
    advantages = np.zeros(len(group.episodes))
    if not is_graded.any():
        return advantages
    rewards = _without_rounding(rewards)
    function = find_advantage(name)
    if np.ptp(rewards):
        given = np.asarray(function(rewards), np.float64)
    else:
        given = _of_equal_rewards(function, rewards)
    if given.shape != rewards.shape or not np.isfinite(given).all():
        raise CodeScoutError(
            f"loss.advantage gave {given} for the rewards {rewards}; each needs a finite value."
        )
    advantages[is_graded] = given
    return advantages


def _without_rounding(rewards: Values) -> Values:
    """Make 0.1 + 0.2 equal 0.3. An advantage that divides by the spread would magnify the gap."""
    tolerance = _ROUNDING * max(1, np.abs(rewards).max())
    ordered = np.sort(rewards)
    distinct = ordered[np.diff(ordered, prepend=-np.inf) > tolerance]
    return distinct[np.searchsorted(distinct, rewards, side="right") - 1]


def _of_equal_rewards(function: AdvantageFunction, rewards: Values) -> Values:
    """A user's function may pay a tied group, as REINFORCE does. If it divides 0 by 0, it can't."""
    zeros = np.zeros_like(rewards)
    if function in _BUILT_IN.values():
        return zeros
    if rewards.mean() != rewards[0]:
        # The mean of three 0.1s is not 0.1, which would hide that 0 / 0. These have an exact mean.
        rewards = rewards.astype(np.float32).astype(np.float64)
    try:
        with np.errstate(divide="raise", invalid="raise"):
            given = np.asarray(function(rewards), np.float64)
    except (ZeroDivisionError, FloatingPointError):
        return zeros
    return np.where(np.abs(given) < _ROUNDING, 0, given)

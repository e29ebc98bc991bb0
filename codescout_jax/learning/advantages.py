"""From the rewards of one group to its advantages."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from codescout_jax.config.plugins import resolve
from codescout_jax.episodes.records import Group
from codescout_jax.errors import CodeScoutError

Values = NDArray[np.float64]
AdvantageFunction = Callable[[Values], Values]
"""It sees the rewards of the graded episodes, of which at least two differ."""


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


def find_advantage(name: str) -> AdvantageFunction:
    """A built-in one, or the user's own."""
    built_in = {"centered": centered, "standardized": standardized, "entropic": entropic}
    return resolve(name, built_in, "advantage")


def group_advantages(group: Group, name: str) -> Values:
    """One for each episode. An episode with no reward gets 0, and is no part of the baseline."""
    is_graded = np.array([episode.reward is not None for episode in group.episodes], bool)
    rewards = np.array([episode.reward for episode in group.episodes], np.float64)[is_graded]
    advantages = np.zeros(len(group.episodes))
    if len(set(rewards)) < 2:
        return advantages
    given = np.asarray(find_advantage(name)(rewards), np.float64)
    if given.shape != rewards.shape or not np.isfinite(given).all():
        raise CodeScoutError(
            f"loss.advantage gave {given} for the rewards {rewards}; each needs a finite value."
        )
    advantages[is_graded] = given
    return advantages

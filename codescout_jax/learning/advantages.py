"""From the rewards of one group to its advantages. Each function sees at least two different rewards."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
AdvantageFunction = Callable[[Values], Values]


def centered(rewards: Values) -> Values:
    return rewards - rewards.mean()


def standardized(rewards: Values) -> Values:
    return centered(rewards) / (rewards.std(ddof=1) + 1e-6)


def entropic(rewards: Values) -> Values:
    """Favour the best attempt: weigh by softmax(β·reward), with β set so that this lies ln 2 from uniform in KL.

    Where half of the group or more shares the best reward, no β reaches that, and the best take all the weight.
    """
    gaps = (rewards - rewards.max()) / np.ptp(rewards)
    low, high = 0.0, 1e6
    for _ in range(60):
        beta = (low + high) / 2
        weights = np.exp(beta * gaps)
        divergence = beta * np.average(gaps, weights=weights) - np.log(weights.mean())
        low, high = (beta, high) if divergence <= np.log(2) else (low, beta)
    others = (weights.sum() - weights) / (len(weights) - 1)
    return weights / (others + 1e-12) - 1


ADVANTAGES: dict[str, AdvantageFunction] = {
    "centered": centered,
    "standardized": standardized,
    "entropic": entropic,
}

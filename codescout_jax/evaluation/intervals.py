"""How far a mean over tasks could move if other tasks of the same kind were drawn."""

from collections.abc import Sequence

import numpy as np

RESAMPLES = 10_000
_RESAMPLES_AT_ONCE = 250


def bootstrap(values: Sequence[float]) -> dict[str, float | None]:
    """The mean, and its 95% percentile interval. A single value has no interval.

    The same values always give the same interval.
    """
    data = np.sort(np.asarray(values, np.float64))
    if len(data) < 2:
        return {"mean": float(data[0]), "low": None, "high": None}
    random = np.random.RandomState(0)  # The legacy generator, whose stream never changes.
    distinct, counts = np.unique(data, return_counts=True)
    means = []
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        # A resample is a count for each distinct value, and scores have few of those.
        resamples = random.multinomial(len(data), counts / len(data), _RESAMPLES_AT_ONCE)
        means.append(resamples @ distinct / len(data))
    low, high = np.quantile(np.concatenate(means), [0.025, 0.975])
    return {"mean": float(data.mean()), "low": float(low), "high": float(high)}

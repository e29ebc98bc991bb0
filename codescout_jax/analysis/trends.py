"""What a noisy reward curve shows: whether it fell, whether it ever rose, and which checkpoints were good.

Each step draws new tasks, so its noise is taken as independent of the last step's. A live run is tested after every
step, which is why the bounds are far wider than one test would need. A curve is a Series of rewards by step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

WINDOW = 10
_SHORTEST = 5
_FLAT_AFTER, _RISEN_BY = 50, 100
"""A healthy run of the published recipe rises clearly between these steps."""


@dataclass(frozen=True)
class Fall:
    peak: float
    peak_steps: tuple[int, int]
    now: float
    window: int
    last_good_step: int


def find_fall(curve: pd.Series) -> Fall | None:
    """The latest steps lie a third, and 5.5 standard errors, below the best earlier stretch of the same length.

    Short stretches catch a crash quickly, and long ones a fall that the noise hides.
    """
    rewards = curve.to_numpy()
    for window in (40, 20, WINDOW, _SHORTEST):
        if len(rewards) < 2 * window:
            continue
        start = int(np.convolve(rewards[:-window], np.ones(window), "valid").argmax())
        best, latest = rewards[start : start + window], rewards[-window:]
        variance = sum(max(part.var(ddof=1), _noise(rewards) ** 2) for part in (best, latest))
        if best.mean() - latest.mean() > max(
            abs(best.mean()) / 3, 5.5 * math.sqrt(variance / window)
        ):
            steps = int(curve.index[start]), int(curve.index[start + window - 1])
            return Fall(best.mean(), steps, latest.mean(), window, int(_good_steps(curve)[-1]))
    return None


def flat_gain(curve: pd.Series, best: float = math.inf) -> tuple[float, float] | None:
    """If the curve never rose, and is long enough to rule out a useful rise: its fitted gain and margin.

    A quarter of its level is useful. So that a curve near 0 can be judged, that is raised to 1.5 times a step's noise,
    though never past a sixth of `best`, the highest reward that any episode got.
    """
    rewards, count = curve.to_numpy(), len(curve)
    if count < _FLAT_AFTER:
        return None
    noise = max(_noise(rewards), 1e-9)
    for early in (
        2**power for power in range(1, count.bit_length() - 1)
    ):  # a quick rise hardly tilts a long line
        if rewards[early:].mean() - rewards[:early].mean() > 2.5 * noise * math.sqrt(
            1 / early + 1 / (count - early)
        ):
            return None
    gain, margin = (
        np.polyfit(np.linspace(0, 1, count), rewards, 1)[0],
        2.5 * noise * math.sqrt(12 / count),
    )
    useful = max(abs(rewards.mean()) / 4, min(1.5 * noise, best / 6)) * min(1, count / _RISEN_BY)
    return (float(gain), margin) if gain + margin < useful or np.ptp(rewards) == 0 else None


def last_good_checkpoint(curve: pd.Series, checkpoints: Sequence[int], lag: int = 0) -> int | None:
    """The newest with a good step among the ten that follow it.

    A step's reward was earned by the weights before it, or by weights up to `lag` steps older still.
    """
    if curve.empty:
        return None
    good = _good_steps(curve)
    of_rl = [step for step in checkpoints if step >= curve.index[0] - 1]
    return max(
        (step for step in of_rl if ((step + lag < good) & (good <= step + lag + WINDOW)).any()),
        default=None,
    )


def checkpoints_to_keep(curve: pd.Series, checkpoints: Sequence[int], lag: int = 0) -> set[int]:
    """At most two: the last good one, and the oldest that may yet take its place.

    Later steps never take back the verdict on a step, so these are enough however late a collapse is recognised.
    """
    if len(curve) < _SHORTEST:
        return set()
    good = last_good_checkpoint(curve, checkpoints, lag)
    undecided_after = max(curve.index[-1] - lag - WINDOW, curve.index[0] - 2, good or 0)
    candidate = min((step for step in checkpoints if step > undecided_after), default=None)
    return {step for step in (good, candidate) if step is not None}


def surely_above(share: float, trials: float, limit: float) -> bool:
    """A one-sided score test at three standard errors."""
    return bool(trials > 0 and share > limit + 3 * math.sqrt(limit * (1 - limit) / trials))


def _good_steps(curve: pd.Series) -> np.ndarray:
    """Steps whose reward and trailing mean were near the best trailing mean until then. It never looks ahead."""
    level = curve.rolling(WINDOW, min_periods=_SHORTEST).mean()
    best = level.cummax()
    error = np.sqrt((curve.diff() ** 2).expanding().mean() / 2 / WINDOW)
    floor = best - np.clip(4 * error, best.abs() / 20, best.abs() / 4)
    return curve.index[~((curve < floor) | (level < floor))].to_numpy()


def _noise(rewards: np.ndarray) -> float:
    """One step's standard deviation, from successive differences, which a trend hardly touches."""
    return math.sqrt(np.mean(np.diff(rewards) ** 2) / 2)

"""What a noisy reward curve shows: whether it fell or ever rose, and which checkpoints were good.

A curve is a Series of rewards by step. Each step draws new tasks, so its noise is taken as
independent of the last step's. A live run is tested after every step, which is why the bounds are
far wider than one test would need.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

WINDOW = 10
_SHORTEST = 5
_DIP = 3
_WINDOWS = (40, 20, WINDOW, _SHORTEST)
# A healthy run of the published recipe rises clearly between these two steps.
FLAT_AFTER = 50
_RISEN_BY = 100


@dataclass(frozen=True)
class Fall:
    """A drop of the mean reward, from its best `window` steps to its latest."""

    peak: float
    peak_steps: tuple[int, int]
    now: float
    window: int
    last_good_step: int


def find_fall(
    curve: pd.Series, best: float | None = None, windows: Sequence[int] = _WINDOWS
) -> Fall | None:
    """The fall, if the latest steps lie far below an earlier stretch.

    Far means by a third, and by 5.5 standard errors. Short stretches catch a crash quickly, and
    long ones a fall that the noise hides. A run's first few steps are a stretch too, if the drop
    from them is large beside `best`, the highest reward that any episode got.
    """
    rewards = curve.to_numpy()
    if len(rewards) <= _SHORTEST:
        return None
    for start, length, window in _stretches(rewards, windows):
        earlier = rewards[start : start + length]
        latest = rewards[-window:]
        least = abs(earlier.mean()) / 3
        noise = _noise(rewards)
        if length < _SHORTEST:
            least = max(least, _large_drop(rewards, best))
            noise = _noise(rewards[length:])  # In a short run, the fall itself would swell it.
        variance = sum(max(_variance(part), noise**2) / len(part) for part in (earlier, latest))
        if earlier.mean() - latest.mean() > max(least, 5.5 * math.sqrt(variance)):
            steps = (int(curve.index[start]), int(curve.index[start + length - 1]))
            return Fall(earlier.mean(), steps, latest.mean(), window, int(_good_steps(curve)[-1]))
    return None


def find_past_fall(curve: pd.Series, best: float | None = None) -> tuple[Fall, int] | None:
    """A fall by half, mostly made up since, and the step of its lowest point."""
    for window in (*_WINDOWS, _DIP):
        level = curve.rolling(window).mean()
        depth = (curve.rolling(window, min_periods=1).mean().cummax() - level).iloc[:-_SHORTEST]
        if depth.isna().all():
            continue
        lowest = int(depth.idxmax())
        fall = find_fall(curve.loc[:lowest], best, (*_WINDOWS, _DIP))
        # A shallower one may be only the noise about a slide.
        if not fall or fall.peak - fall.now < abs(fall.peak) / 2:
            continue
        if curve.loc[lowest:].iloc[1:].tail(WINDOW).mean() > (fall.peak + fall.now) / 2:
            return fall, lowest
    return None


def find_slide(curve: pd.Series) -> Fall | None:
    """A loss of over a tenth, too small for `find_fall`: steady, or early and then level."""
    rewards = curve.to_numpy()
    count = len(rewards)
    if count < 2 * WINDOW:
        return None
    noise = max(_noise(rewards), 1e-9)

    def fall(start: int, length: int, window: int) -> Fall | None:
        peak = rewards[start : start + length].mean()
        now = rewards[-window:].mean()
        steps = (int(curve.index[start]), int(curve.index[start + length - 1]))
        last_good = int(_good_steps(curve)[-1])
        return Fall(peak, steps, now, window, last_good) if peak - now > abs(peak) / 10 else None

    for length in _opening_lengths(count):
        window = count - max(2 * length, count // 4)  # Leaves out the way down.
        drop = rewards[:length].mean() - rewards[-window:].mean()
        spread = max(noise, rewards[:length].std())
        found = drop > 3.3 * spread * math.sqrt(1 / length + 1 / window) and fall(0, length, window)
        if found:
            return found
    for start in (0, count // 4, count // 2, 3 * count // 4):
        part = rewards[start:]
        if len(part) < 2 * WINDOW:
            break
        gain, first = np.polyfit(np.linspace(0, 1, len(part)), part, 1)
        # The spread about the line counts too, since a dip is not a slide.
        spread = max(_noise(part), np.std(part - np.linspace(first, first + gain, len(part))))
        if -gain > (4.2 if start else 3.1) * spread * math.sqrt(12 / len(part)):
            return fall(start, len(part) // 4, len(part) // 4)
    return None


def fresh_drop(curve: pd.Series, best: float | None = None) -> tuple[float, float, int] | None:
    """If the last few steps are under half of the ten before: both means, and how many they are.

    They are too few to be called a collapse yet.
    """
    rewards = curve.to_numpy()
    for count in range(_SHORTEST - 1, 0, -1):
        before = rewards[:-count][-WINDOW:]
        if len(before) < 2:
            continue
        least = max(abs(before.mean()) / 2, _large_drop(rewards, best), 3 * _noise(before))
        if before.mean() - rewards[-count:].max() > least:
            return before.mean(), rewards[-count:].mean(), count
    return None


def _large_drop(rewards: np.ndarray, best: float | None) -> float:
    """One that a few lucky steps near zero can't explain."""
    return (best or max(rewards.max(), 2)) / 5


def _opening_lengths(count: int) -> list[int]:
    return [length for length in (3, 6, 12, 24, 48, 96) if 3 * length <= count]


def _stretches(rewards: np.ndarray, windows: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Where an earlier stretch starts, its length, and how many of the latest steps it faces."""
    for window in windows:
        if len(rewards) >= 2 * window:
            yield (
                int(np.convolve(rewards[:-window], np.ones(window), "valid").argmax()),
                window,
                window,
            )
    for length in range(_SHORTEST - 1, 0, -1):
        if len(rewards) >= length + _SHORTEST and rewards[length - 1] > rewards[length:].mean():
            yield 0, length, min(len(rewards) - length, _WINDOWS[0])


def flat_gain(curve: pd.Series, best: float = math.inf) -> tuple[float, float] | None:
    """A flat curve's fitted gain and margin. None if it rose, or a useful rise is still possible.

    A rise is useful if it is a quarter of the curve's level. So that a curve near 0 can be judged,
    that is raised to 1.5 times a step's noise, though never past a sixth of `best`, the highest
    reward that any episode got.
    """
    rewards = curve.to_numpy()
    count = len(rewards)
    if count < FLAT_AFTER:
        return None
    noise = max(_noise(rewards), 1e-9)
    if _early_rise(rewards, noise) > 2.5 or _early_rise(-rewards, noise) > 3:
        return None
    gain = np.polyfit(np.linspace(0, 1, count), rewards, 1)[0]
    margin = 2.5 * noise * math.sqrt(12 / count)
    useful = max(abs(rewards.mean()) / 4, min(1.5 * noise, best / 6))
    useful_by_now = useful * min(1, count / _RISEN_BY)
    if -gain > max(margin, abs(rewards.mean()) / 10):
        return None  # It may be falling, and a higher rate would then be the wrong cure.
    if gain + margin < useful_by_now or np.ptp(rewards) == 0:
        return float(gain), margin
    return None


def last_good_checkpoint(curve: pd.Series, checkpoints: Sequence[int], lag: int = 0) -> int | None:
    """The newest checkpoint with a good step among the ten that follow it.

    A step's reward was earned by the weights before it, or by weights up to `lag` steps older.
    """
    if curve.empty:
        return None
    good = _good_steps(curve)

    def sampled_a_good_step(checkpoint: int) -> bool:
        after = checkpoint + lag if checkpoint >= curve.index[0] else checkpoint
        return bool(((after < good) & (good <= after + WINDOW)).any())

    from_rl_on = [step for step in checkpoints if step >= curve.index[0] - 1]
    return max(filter(sampled_a_good_step, from_rl_on), default=None)


def checkpoints_to_keep(curve: pd.Series, checkpoints: Sequence[int], lag: int = 0) -> set[int]:
    """At most two: the last good one, and the oldest that may yet take its place.

    Later steps never take back the verdict on a step, so these are enough however late a collapse
    is recognised.
    """
    if len(curve) < _SHORTEST and len(_good_steps(curve)) == len(curve):
        return set()
    good = last_good_checkpoint(curve, checkpoints, lag)
    undecided_after = max(curve.index[-1] - lag - WINDOW, curve.index[0] - 2, good or 0)
    candidate = min((step for step in checkpoints if step > undecided_after), default=None)
    return {step for step in (good, candidate) if step is not None}


def surely_above(share: float, trials: float, limit: float) -> bool:
    """Whether a share exceeds `limit`, by a one-sided score test at three standard errors."""
    return bool(trials > 0 and share > limit + 3 * math.sqrt(limit * (1 - limit) / trials))


def _early_rise(rewards: np.ndarray, noise: float) -> float:
    """From the first 2, 4, 8, … steps to the rest, at most, in standard errors.

    A quick change hardly tilts a long line.
    """
    count = len(rewards)
    return max(
        (rewards[early:].mean() - rewards[:early].mean())
        / (noise * math.sqrt(1 / early + 1 / (count - early)))
        for early in (2**power for power in range(1, count.bit_length() - 1))
    )


def _good_steps(curve: pd.Series) -> np.ndarray:
    """Steps whose reward and trailing mean were near the best trailing mean until then.

    It never looks ahead.
    """
    level = curve.rolling(WINDOW, min_periods=1).mean()
    # A mean of the first few steps is too noisy to hold the later ones to, unless they fell far.
    opening = level.iloc[: _SHORTEST - 1].cummax()
    later = level.iloc[_SHORTEST - 1 :].cummax().clip(lower=opening.max() - abs(opening.max()) / 3)
    best = pd.Series([*opening, *later], curve.index, float)
    error = np.sqrt((curve.diff() ** 2).expanding().mean() / 2 / WINDOW)
    floor = best - np.clip(4 * error, best.abs() / 20, best.abs() / 4)
    return curve.index[~((curve < floor) | (level < floor))].to_numpy()


def _variance(rewards: np.ndarray) -> float:
    return rewards.var(ddof=1) if len(rewards) > 1 else 0.0


def _noise(rewards: np.ndarray) -> float:
    """One step's standard deviation, from successive differences, which a trend hardly touches."""
    return math.sqrt(np.mean(np.diff(rewards) ** 2) / 2)

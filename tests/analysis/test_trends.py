"""False alarms and misses, on seeded curves that are as noisy as real ones."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from codescout_jax.analysis import Run, diagnose
from codescout_jax.analysis.runs import metrics_frame
from codescout_jax.analysis.trends import (
    checkpoints_to_keep,
    find_fall,
    flat_gain,
    last_good_checkpoint,
)
from tests.analysis.helpers import noisy, rising

SEEDS = range(20)
is_flat = partial(flat_gain, best=3.0)


def first_alarm(check, curve, every=1):
    """As in a live run, which is checked again and again."""
    return next(
        (step for step in curve.index[every - 1 :: every] if check(curve.iloc[:step])), None
    )


@pytest.mark.parametrize("groups", [2, 8, 32])
@pytest.mark.parametrize(
    "skill", [rising(300), rising(300, 0.05, 1.5), rising(300, 0.5, 2.8, pace=4)]
)
def test_healthy_curves_rarely_raise_an_alarm(skill, groups):
    curves = [noisy(skill, seed, groups) for seed in SEEDS]
    assert not any(first_alarm(find_fall, curve, every=5) for curve in curves)
    assert sum(bool(first_alarm(is_flat, curve, every=5)) for curve in curves) <= (
        2 if groups == 2 else 0
    )


@pytest.mark.parametrize("level", [0.05, 0.9])
def test_flat_curves_are_found_by_step_100_and_are_no_collapse(level):
    curves = [noisy(np.full(100, level), seed) for seed in SEEDS]
    assert sum(bool(is_flat(curve)) for curve in curves) >= 17
    assert not any(first_alarm(find_fall, curve) for curve in curves)
    assert not any(is_flat(curve.iloc[:49]) for curve in curves)


def test_a_crash_is_found_within_ten_steps_and_dated():
    for seed in SEEDS:
        curve = noisy([*rising(150), *[0.2] * 50], seed)
        assert 150 < first_alarm(find_fall, curve) <= 160
        assert 135 <= find_fall(curve).last_good_step <= 150


def test_a_run_that_recovered_is_not_collapsed():
    curve = noisy([*rising(100), *[0.2] * 20, *[1.7] * 60], 0)
    assert find_fall(curve.iloc[:120])
    assert not find_fall(curve)


def test_a_checkpoint_is_judged_by_the_rewards_that_it_earned():
    curve = pd.Series([2.0] * 41 + [0.0] * 19, index=range(1, 61))
    assert last_good_checkpoint(curve, [30, 40, 41, 50]) == 40
    # Step 41 may have been sampled by step 36.
    assert last_good_checkpoint(curve, [30, 40, 41, 50], lag=4) == 30
    assert last_good_checkpoint(curve, [50, 60]) is None


@pytest.mark.parametrize(("every", "lag"), [(2, 0), (3, 4), (10, 0), (10, 4)])
@pytest.mark.parametrize("seed", range(2))
def test_keeping_one_checkpoint_still_keeps_a_good_one_through_a_slow_decline(every, lag, seed):
    skill = np.concatenate([rising(60, end=2.2, pace=15), np.linspace(2.2, 0.2, 120)])
    curve, saved = noisy(skill, seed, groups=32), []
    for step in range(every, len(curve) + 1, every):
        saved = [*sorted(checkpoints_to_keep(curve.iloc[:step], saved, lag)), step]
        assert len(saved) <= 3
    good = last_good_checkpoint(curve, saved, lag)
    assert skill[good] > 0.8 * skill.max()
    assert first_alarm(find_fall, curve) > good + 2 * every


def shape_of(kind, random):
    """A skill for each step, and the finding that it should get."""
    steps = int(random.integers(80, 240))
    top = random.uniform(1.8, 2.5)
    onset = int(random.choice([3, 8, steps // 3, steps // 2]))
    low = random.uniform(0.05, 0.5)
    return {
        "rising": (rising(steps, random.uniform(0.3, 1.1), top, random.uniform(10, 60)), None),
        "noisy": (rising(steps, random.uniform(0.3, 1.1), top, random.uniform(10, 60)), None),
        "flat": (np.full(steps + 40, random.uniform(0.2, 1.8)), "flat_reward"),
        "sliding": (np.linspace(top, top * random.uniform(0.65, 0.75), steps), "decline"),
        "settling": ([*np.linspace(top, 0.7 * top, 40), *[0.7 * top] * steps], "decline"),
        "dipping": ([top] * 40 + [low] * 4 + [top] * (steps // 2), "recovered_collapse"),
        "collapsing": ([top] * onset + [low] * (steps - onset), "collapse"),
        "recovering": ([top] * onset + [low] * 15 + [top] * (steps // 2), "recovered_collapse"),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    ["rising", "noisy", "flat", "sliding", "settling", "dipping", "collapsing", "recovering"],
)
def test_nineteen_curves_in_twenty_get_the_right_finding(kind):
    wrong = Counter()
    for seed in range(100):
        skill, code = shape_of(kind, np.random.default_rng([seed, 1]))
        rewards = noisy(skill, seed, groups=2 if kind == "noisy" else 8)
        lines = [
            {"stage": "rl", "step": step, "reward/mean": reward, "reward/max": 3.0}
            for step, reward in rewards.items()
        ]
        found = [finding.code for finding in diagnose(Run("r", Path("r"), metrics_frame(lines)))]
        # A slide that passes a third is a collapse too.
        if found != [code] * bool(code) and (code, found) != ("decline", ["collapse"]):
            wrong[str(found)] += 1
    print(kind, dict(wrong))
    assert wrong.total() <= 5

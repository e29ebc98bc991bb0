"""Ties between rewards: those that rounding hides, and those that a user's function pays."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.config.training import LossSettings
from codescout_jax.episodes.records import Episode, Group
from codescout_jax.learning.advantages import group_advantages
from codescout_jax.learning.updates import policy_update
from tests.episodes.helpers import make_call


def group_of(rewards):
    return Group("g", [Episode("t", [make_call([0], [1])], reward=reward) for reward in rewards])


def above_a_half(rewards):
    return rewards - 0.5


def z_score(rewards):
    return (rewards - rewards.mean()) / rewards.std()


def guarded_z_score(rewards):
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)


def leave_one_out(rewards):
    return [reward - (float(rewards.sum()) - reward) / (len(rewards) - 1) for reward in rewards]


tenths = st.lists(st.integers(-3, 3), min_size=1, max_size=4)


@pytest.mark.parametrize("name", ["centered", "standardized", "entropic"])
@given(st.lists(tenths, min_size=2, max_size=8))
def test_rewards_summed_in_floats_get_the_advantages_of_their_exact_sums(name, parts):
    rounded = [sum(part / 10 for part in own) for own in parts]
    exact = [float(Fraction(sum(own), 10)) for own in parts]
    expected = group_advantages(group_of(exact), name)
    assert group_advantages(group_of(rounded), name) == pytest.approx(expected, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("rewards", [[0.1 + 0.2, 0.3, 0.3], [0.1 + 0.2 - 0.3, 0.0]])
def test_a_tie_that_rounding_hides_is_counted_as_one(rewards):
    update = policy_update([group_of(rewards)], LossSettings(advantage="entropic"), 4)
    assert update.episodes == []
    assert update.metrics["groups/no_advantage"] == 1


@pytest.mark.parametrize("rewards", [[0.3, 0.3 + 1e-9], [1e9, 1e9 + 1], [0, 1e-10]])
def test_a_small_real_difference_still_counts(rewards):
    worse, better = group_advantages(group_of(rewards), "entropic")
    assert worse < 0 < better


@pytest.mark.parametrize("rewards", [[1.0], [1.0, 1.0], [0.1] * 3])
def test_a_users_function_may_pay_a_tied_group(rewards):
    settings = LossSettings(advantage=f"{__name__}:above_a_half")
    update = policy_update([group_of(rewards), group_of([None])], settings, 4)
    assert update.advantages == pytest.approx(np.array(rewards) - 0.5)
    assert update.metrics["groups/no_advantage"] == 1


@pytest.mark.parametrize("name", ["z_score", "guarded_z_score", "leave_one_out"])
@pytest.mark.parametrize("rewards", [[1.0], [0.0] * 4, [0.1] * 3, [0.7] * 7])
def test_a_users_function_that_compares_still_gives_a_tied_group_nothing(name, rewards):
    assert not group_advantages(group_of(rewards), f"{__name__}:{name}").any()

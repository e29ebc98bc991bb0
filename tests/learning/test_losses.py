"""Each loss against its paper's formula in NumPy, and its gradient against finite differences."""

import jax
import numpy as np
import pytest

from codescout_jax.config.training import LossSettings, OptimizerSettings
from codescout_jax.episodes.forest import Targets
from codescout_jax.episodes.records import Ending, Episode, Group
from codescout_jax.learning.advantages import entropic
from codescout_jax.learning.losses import Terms, policy_objective
from codescout_jax.learning.schedule import learning_rate
from codescout_jax.learning.updates import policy_update
from tests.episodes.helpers import make_call

LENGTHS, REWARDS, MAX_NEW_TOKENS = [1, 9, 4, 6, 5, 7], np.array([3.0, 0, 1, 2.5, 0, 2]), 16
LOW, HIGH = 0.1, 0.15


def episode(reward, length=1, **fields):
    return Episode("t", [make_call([0], [1] * length)], reward=reward, **fields)


def paper_loss(kind, now, frozen, old, sampler, reference, kl, cap):
    """`frozen` stands for `now` wherever the paper stops the gradient."""
    sums, cut = [], np.cumsum(LENGTHS)[:-1]
    arrays = (np.split(array, cut) for array in (now, frozen, old, sampler, reference))
    for advantage, now, frozen, old, sampler, reference in zip(
        REWARDS - REWARDS.mean(), *arrays, strict=True
    ):
        ratio = np.exp(now - old)
        if kind == "gspo":
            ratio = np.exp(np.mean(now - old)) * np.ones(len(now))
        gain = np.minimum(ratio * advantage, np.clip(ratio, 1 - LOW, 1 + HIGH) * advantage)
        if kind == "cispo":
            gain = np.clip(np.exp(frozen - old), 1 - LOW, 1 + HIGH) * advantage * now
        if cap:
            gain *= np.minimum(np.exp(old - sampler), cap)
        sums.append(np.sum(-gain + kl * (np.exp(reference - now) - (reference - now) - 1)))
    if kind == "cispo":
        return np.sum(sums) / sum(LENGTHS)
    return np.mean(np.divide(sums, MAX_NEW_TOKENS if kind == "dr_grpo" else LENGTHS))


@pytest.mark.parametrize("drift", [0.0, 0.4], ids=["on policy", "clip active"])
@pytest.mark.parametrize(
    ("kind", "kl", "cap"),
    [
        ("gspo", 0, None),
        ("gspo", 0.1, None),
        ("grpo", 0, None),
        ("grpo", 0.1, 1.2),
        ("dr_grpo", 0, None),
        ("cispo", 0, 1.2),
    ],
)
def test_value_and_gradient(kind, kl, cap, drift):
    random, owner = np.random.default_rng(1), np.repeat(range(len(LENGTHS)), LENGTHS)
    now = -random.uniform(1, 3, len(owner))
    old, sampler, reference = (
        now + random.normal(0, spread, len(now)) for spread in (drift, 0.3, 0.3)
    )

    settings = LossSettings(kind=kind, clip_low=LOW, clip_high=HIGH, kl=kl, importance_cap=cap)
    update = policy_update(
        [Group("g", list(map(episode, REWARDS, LENGTHS)))], settings, MAX_NEW_TOKENS
    )
    episode_ratio = np.exp(np.bincount(owner, now - old) / LENGTHS)[owner]
    off_policy = (old, episode_ratio) if drift else (None, None)
    terms = Terms(
        np.array(update.weights)[owner], np.array(update.advantages)[owner], *off_policy, reference
    )

    def ours(logprob):
        losses, diagnostics = policy_objective(settings)(
            logprob, Targets(None, None, owner, None, sampler), terms
        )
        return (losses * terms.weight).sum(), diagnostics

    def theirs(logprob):
        return paper_loss(kind, logprob, now, old, sampler, reference, kl, cap)

    (value, diagnostics), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(now)
    slopes = [(theirs(now + step) - theirs(now - step)) / 2e-6 for step in 1e-6 * np.eye(len(now))]
    assert value == pytest.approx(theirs(now), abs=1e-5)
    np.testing.assert_allclose(gradient, slopes, atol=1e-5)
    assert diagnostics["policy/outside_clip"].any() == bool(drift)
    if drift and not kl and kind != "cispo":
        assert 0 < (gradient == 0).sum() < len(now)


def update_of(*episodes, **settings):
    return policy_update([Group("g", list(episodes))], LossSettings(**settings), MAX_NEW_TOKENS)


def test_a_crashed_episode_counts_nowhere():
    update = update_of(
        episode(1.0), episode(None, 5, ending=Ending.FAILED), episode(0.0), episode(0.0)
    )
    assert update.advantages == pytest.approx([2 / 3, -1 / 3, -1 / 3])
    assert update.weights == pytest.approx([1 / 3] * 3)
    assert (update.sampled, update.dropped, update.metrics["reward/mean"]) == (
        8,
        {"infrastructure": 5},
        1 / 3,
    )


def test_an_episode_without_loss_counts_in_the_mean_and_the_divisor():
    update = update_of(episode(3.0), episode(0.0, 5, untrained="turn_limit"), episode(0.0))
    assert (update.advantages, update.weights, update.dropped) == (
        [2, -1],
        [1 / 3] * 2,
        {"turn_limit": 5},
    )
    with_kl = update_of(episode(3.0), episode(0.0, 5, untrained="turn_limit"), episode(0.0), kl=0.1)
    assert (with_kl.advantages, with_kl.dropped) == ([2, 0, -1], {})


@pytest.mark.parametrize("advantage", ["centered", "standardized", "entropic"])
@pytest.mark.parametrize("rewards", [[1.0], [0.1] * 3, [1.0, None], [None]])
def test_a_group_with_nothing_to_compare_trains_nothing(rewards, advantage):
    update = update_of(*map(episode, rewards), advantage=advantage)
    assert (update.episodes, update.dropped.total()) == ([], len(rewards))
    assert np.isfinite(list(update.metrics.values())).all()


def test_spread_normalisation():
    assert update_of(
        *map(episode, [0.0, 0, 0, 4]), advantage="standardized"
    ).advantages == pytest.approx([-0.5, -0.5, -0.5, 1.5], 1e-5)


def test_the_entropic_advantage_has_its_published_values_and_a_bound():
    assert entropic(np.array([0.0, 0, 0, 1])) == pytest.approx([-0.798] * 3 + [11.85], 1e-3)
    update = update_of(episode(0.0), episode(1.0), advantage="entropic", max_advantage=15)
    assert (update.advantages, update.metrics["advantage/clipped"]) == (pytest.approx([-1, 15]), 1)


def test_a_constant_rate_after_its_warm_up():
    assert [learning_rate(OptimizerSettings(lr=1.0, warmup=0.3), k, 5) for k in range(5)] == [
        0,
        0.5,
        1,
        1,
        1,
    ]


def test_an_update_leaves_its_episodes_alone_and_notes_its_verdicts_on_copies():
    episodes = [episode(2.0), episode(1.0), episode(0.0), episode(None, ending=Ending.FAILED)]
    (stored,) = update_of(*episodes).groups
    assert [(own.info, own.untrained) for own in episodes] == [({}, None)] * 4
    assert [own.info.get("advantage") for own in stored.episodes] == [1, 0, -1, None]
    reasons = [own.untrained for own in stored.episodes]
    assert reasons == [None, "no_advantage", None, "infrastructure"]

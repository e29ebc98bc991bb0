"""The whole update against transformers and torch, one row a call."""

import copy

import jax
import numpy as np
import pytest
import torch

from codescout_jax.episodes.records import Episode, Group
from codescout_jax.learning.losses import imitation
from codescout_jax.learning.updates import imitation_update, policy_update
from codescout_jax.models.save import hf_tensors
from tests.episodes.helpers import make_call, random_episodes
from tests.models.helpers import save_reference
from tests.training.helpers import TEMPERATURE, make_learner, packed_for, train_on


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_reference(folder, tie_word_embeddings=True)


def logprobs_of(reference, episode):
    parts = []
    for call in episode.calls:
        logits = reference(torch.tensor([[*call.prompt, *call.sampled]]).long()).logits[
            0, len(call.prompt) - 1 : -1
        ]
        parts.append(
            torch.log_softmax(logits / TEMPERATURE, -1)[range(len(logits)), call.sampled.tolist()]
        )
    return torch.cat(parts)


def gspo_loss(reference, groups, old=None, clip=0.0):
    terms = []
    for group in groups:
        for episode in group.episodes:
            advantage = episode.reward - np.mean([other.reward for other in group.episodes])
            now = logprobs_of(reference, episode)
            ratio = torch.exp((now - (logprobs_of(old, episode) if old else now).detach()).mean())
            terms.append(
                -torch.min(
                    ratio * advantage,
                    (ratio.clamp(1 - clip, 1 + clip) if old else ratio) * advantage,
                )
            )
    return torch.stack(terms).mean()


def assert_same(learner, packed, reference, loss):
    reference.zero_grad()
    loss.backward()
    gradient, totals = learner.gradient(packed)
    assert totals["loss"] == pytest.approx(loss.item(), abs=1e-5, rel=1e-5)
    ours = dict(hf_tensors(learner.model.with_weights(gradient), np.float32))
    for name, weight in reference.named_parameters():
        np.testing.assert_allclose(
            ours[name], weight.grad, atol=1e-4 * weight.grad.abs().max().item(), err_msg=name
        )
    return totals


def random_groups(seed):
    episodes = random_episodes(np.random.default_rng(seed), 15)
    return [Group("g", episodes[start:stop]) for start, stop in [(0, 7), (7, 8), (8, 15)]]


@pytest.mark.parametrize(
    ("mesh", "trainer", "seeds"),
    [
        ({}, {}, 8),
        (
            {},
            {
                "row_tokens": 384,
                "rows_per_device": 2,
                "targets_per_token": 2,
                "remat": "keep_matmuls",
            },
            3,
        ),
        ({"data": 8}, {}, 2),
        ({"fsdp": 8}, {}, 2),
        ({"data": 2, "fsdp": 2, "tensor": 2}, {}, 2),
        ({"fsdp": 2, "sequence": 2, "tensor": 2}, {}, 2),
    ],
    ids=str,
)
def test_a_forest_gives_the_gradient_of_one_row_a_call(model, mesh, trainer, seeds):
    folder, reference = model
    learner, config = make_learner(folder, mesh, trainer=trainer)
    for seed in range(seeds):
        groups = random_groups(seed)
        packed = packed_for(learner, policy_update(groups, config.loss, 16))
        assert_same(learner, packed, reference, gspo_loss(reference, groups))


def test_a_later_update_of_a_batch_clips_whole_episodes_across_rows(model):
    folder, old = model
    loss, optimizer = (
        {"clip_low": 0.15, "clip_high": 0.15},
        {"weight_decay": 0.1, "eps": 1e-4, "clip_norm": 0.5},
    )
    learner, config = make_learner(folder, loss=loss, optimizer=optimizer)
    first, second = random_groups(0), random_groups(1)
    later = learner.with_old_logprobs(packed_for(learner, policy_update(second, config.loss, 16)))
    rows = [
        set(episodes[places >= 0])
        for places, _, episodes, *_ in zip(*later.forest.targets, strict=True)
    ]
    assert sum(map(len, rows)) > len(set.union(*rows))

    metrics = train_on(
        learner, packed_for(learner, policy_update(first, config.loss, 16)), rate=1e-3
    )
    new = copy.deepcopy(old)
    new.zero_grad()
    gspo_loss(new, first).backward()
    assert metrics["train/grad_norm"] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(new.parameters(), 0.5).item(), 1e-4
    )
    decayed = [
        {"params": [p], "weight_decay": 0.1 * ("norm" not in name)}
        for name, p in new.named_parameters()
    ]
    torch.optim.AdamW(decayed, lr=1e-3, eps=1e-4).step()

    totals = assert_same(learner, later, new, gspo_loss(new, second, old, clip=0.15))
    assert 0 < totals["policy/outside_clip"] < totals["targets"]


def test_sft_divides_by_the_tokens_of_the_whole_update(model):
    folder, reference = model
    learner, _ = make_learner(folder, objective=imitation)
    one, hundred = (
        Episode("a", [make_call(range(90), [7])]),
        Episode("b", [make_call([3], range(100))]),
    )
    for episodes in ([one], [one, hundred]):
        loss = -torch.cat([logprobs_of(reference, episode) for episode in episodes]).mean()
        assert_same(learner, packed_for(learner, imitation_update(episodes)), reference, loss)


def test_no_advantage_costs_no_compute_and_a_bad_gradient_changes_nothing(model, caplog):
    learner, config = make_learner(model[0], optimizer={"weight_decay": 0.1})
    before = {name: np.array(weight) for name, weight in learner.trained.items()}

    groups = random_groups(0)
    for episode in groups[0].episodes + groups[2].episodes:
        episode.reward = 0.1
    flat = train_on(learner, packed_for(learner, policy_update(groups, config.loss, 16)), rate=1.0)
    assert (flat["tokens/computed"], flat["train/loss"], flat["train/skipped"]) == (0, 0, 1)
    assert flat["tokens/dropped/no_advantage"] == flat["tokens/sampled"] > 0
    sampler = np.concatenate([call.logprobs for call in groups[0].episodes[0].calls])
    gap = np.abs(logprobs_of(model[1], groups[0].episodes[0]).detach().numpy() - sampler).mean()
    assert flat["policy/logprob_gap"] == pytest.approx(gap, 1e-4)

    update = policy_update(random_groups(0), config.loss, 16)
    update.advantages[0] = float("inf")
    broken = train_on(learner, packed_for(learner, update), rate=1.0)
    assert (broken["tokens/trained"], broken["train/skipped"]) == (0, 1)
    assert broken["tokens/dropped/nonfinite_gradient"] > 0
    assert "not finite" in caplog.text

    assert all(np.array_equal(learner.trained[name], weight) for name, weight in before.items())
    assert learner.moments["count"] == 0


def test_every_row_width_is_right_and_none_compiles_after_the_first_update(model):
    folder, reference = model
    learner, _ = make_learner(
        folder, objective=imitation, trainer={"row_tokens": 256, "row_widths": 2}
    )
    episodes = [Episode("a", [make_call([first], range(100))]) for first in range(3)]
    learner.gradient(learner.with_old_logprobs(packed_for(learner, imitation_update(episodes[:2]))))
    compilations = []

    def note(event, seconds, **details):
        compilations.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    mixed = learner.with_old_logprobs(packed_for(learner, imitation_update(episodes)))
    learner.gradient(mixed)
    assert not any(compilations)
    jax.jit(lambda x: x + 1)(0)
    jax.monitoring.unregister_event_duration_listener(note)
    assert any(compilations)
    expected = [logprobs_of(reference, episode) for episode in episodes]
    for index, logprobs in enumerate(expected):
        own = (mixed.forest.targets.episode == index) & (mixed.forest.targets.place >= 0)
        np.testing.assert_allclose(mixed.terms.old_logprob[own], logprobs.detach(), atol=1e-4)
    assert_same(learner, mixed, reference, -sum(logprobs.mean() for logprobs in expected) / 3)
    assert train_on(learner, mixed, rate=0.0)["tokens/padding"] == 256 + 128 - 300

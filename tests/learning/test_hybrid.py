"""Forests through Qwen3.5's recurrent layers, against transformers on each path alone."""

import numpy as np
import pytest
import torch

from codescout_jax.episodes.forest import RowBudget, batch_widths, pack
from codescout_jax.episodes.records import Episode, Group
from codescout_jax.learning.updates import policy_update
from codescout_jax.models.published import as_published
from codescout_jax.models.recurrence import cut_into_chunks
from codescout_jax.models.save import hf_tensors
from tests.episodes.helpers import make_call, random_episodes, targets_in_context
from tests.learning.test_gradients import gspo_loss
from tests.models.helpers import save_reference
from tests.training.helpers import make_learner, packed_for, train_on


def forking_episodes(random, count=6):
    """Each forks off an earlier one: anywhere, at a chunk's edge, or within 3 of the last fork."""
    paths = [random.integers(264, size=random.integers(70, 120))]
    fork = 1
    for _ in range(count - 1):
        base = paths[-1] if random.random() < 0.7 else paths[random.integers(len(paths))]
        fork = random.choice([random.integers(len(base)), 32, *(fork + np.arange(4))])
        paths.append(
            np.append(base[:fork], random.integers(264, size=random.integers(2, 45)))[:128]
        )
    cuts = [random.integers(1, len(path)) for path in paths]
    return [
        Episode("t", [make_call(path[:cut], path[cut:])], reward=float(index))
        for index, (path, cut) in enumerate(zip(paths, cuts, strict=True))
    ]


def assert_same_gradient(learner, config, reference, episodes):
    groups = [Group("g", episodes)]
    reference.zero_grad()
    loss = gspo_loss(reference, groups)
    loss.backward()
    packed = packed_for(learner, policy_update(groups, config.loss, 128))
    gradient, totals = learner.gradient(packed)
    assert totals["loss"] == pytest.approx(loss.item(), abs=1e-5)
    tensors = hf_tensors(learner.model.with_weights(gradient), np.float32)
    ours = dict(as_published(tensors, learner.model.config, has_tower=False))
    for name, weight in reference.named_parameters():
        limit = 5e-4 * weight.grad.abs().max().item()
        np.testing.assert_allclose(ours[name], weight.grad, atol=limit, err_msg=name)
    return packed


@pytest.mark.parametrize(
    ("family", "mesh", "trainer", "seeds"),
    [
        ("qwen3_5_text", {}, {"row_tokens": 256}, 8),
        ("qwen3_5_text", {"fsdp": 2, "sequence": 2, "tensor": 2}, {"rows_per_device": 2}, 2),
        ("qwen3_5_moe_text", {"data": 2, "fsdp": 2, "tensor": 2}, {"remat": "keep_matmuls"}, 2),
        ("qwen2", {"fsdp": 2, "tensor": 2}, {}, 1),
    ],
    ids=str,
)
def test_a_forest_gives_the_gradient_of_each_path_alone(tmp_path, family, mesh, trainer, seeds):
    reference = save_reference(tmp_path, family, initializer_range=0.1)
    learner, config = make_learner(tmp_path, mesh, trainer=trainer)
    for seed in range(seeds):
        random = np.random.default_rng(seed)
        episodes = random_episodes(random, 7) if seed % 4 == 1 else forking_episodes(random)
        packed = assert_same_gradient(learner, config, reference, episodes)
        calls = [call for episode in episodes for call in episode.calls]
        assert packed.tokens < sum(len(call.prompt) + len(call.sampled) - 1 for call in calls)


@pytest.mark.parametrize("seed", range(40))
def test_rows_keep_to_their_leaves_and_each_chunk_continues_its_own_path(seed):
    """Here a state is the tuple of the tokens that it has read."""
    random = np.random.default_rng(seed)
    episodes = random_episodes(random, 30) if seed % 2 else forking_episodes(random, 20)
    budgets = [RowBudget(128, 512, leaves=2), RowBudget(384, 1536, leaves=5)]
    forest, _ = pack(episodes, budgets)
    assert len(list(targets_in_context(forest))) == sum(own.sampled_tokens for own in episodes)
    for row, width in enumerate(batch_widths(forest, budgets, 1)):
        ends = forest.ends[row, : width.tokens]
        chunks = cut_into_chunks(ends[None], forest.used[[row]], width.leaves, taps=4)
        places, load, save, seats = (array[0] for array in chunks)
        assert save.max() <= width.leaves
        slots, paths = {0: ()}, []
        for window, source, target in zip(places.tolist(), load, save, strict=True):
            path = slots[source]
            assert window[:3] == [*[width.tokens] * 3, *path][-3:]
            for place in window[3:]:
                path += (place,) if place < width.tokens else ()
                paths.append(path)
            slots[target] = path
        for place in range(forest.used[row]):
            assert paths[seats[place]] == tuple(np.flatnonzero(ends[: place + 1] > place))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_update_moves_every_weight_and_decays_no_rate(optimizer):
    settings = {"kind": optimizer, "weight_decay": 100.0}
    learner, config = make_learner("tiny-random-hybrid", optimizer=settings)
    before = {name: np.array(weight) for name, weight in learner.trained.items()}
    groups = [Group("g", forking_episodes(np.random.default_rng(0)))]
    train_on(learner, packed_for(learner, policy_update(groups, config.loss, 128)), rate=1e-3)
    moved = {name: np.abs(learner.trained[name] - old).max() for name, old in before.items()}
    assert min(moved.values()) > 0
    assert moved["recurrent_layers.linear_attn.A_log"] < 2e-3  # Decay would move it by 0.2.
    assert moved["recurrent_layers.linear_attn.out_proj.weight"] > 1e-2


def test_replayed_routes_give_the_gradient_of_a_router_forced_to_them(tmp_path):
    """Two turns of two episodes, whose first prompt is shared and whose paths span rows."""
    reference = save_reference(tmp_path, "qwen3_5_moe_text", initializer_range=0.1)
    learner, config = make_learner(tmp_path)

    def routes_of(tokens):
        """Far from the router's own choice, and a function of the token and its depth."""
        first = (np.add(tokens, np.arange(len(tokens)))[:, None] + np.arange(6)) % 8
        return np.stack([first, (first + 3) % 8], axis=-1).astype(np.int16)

    read = {}
    reference.register_forward_pre_hook(lambda _, inputs: read.update(ids=inputs[0][0].numpy()))
    for index, layer in enumerate(reference.model.layers):

        def force(_, __, output, index=index):
            chosen = torch.tensor(routes_of(read["ids"])[:, index]).long()
            shares = output[0].softmax(-1).gather(1, chosen)
            return output[0], shares / shares.sum(-1, keepdim=True), chosen

        layer.mlp.gate.register_forward_hook(force)

    random = np.random.default_rng(0)
    prompt = random.integers(264, size=30)
    episodes = []
    for reward in (0.0, 1.0):
        path = np.append(prompt, random.integers(264, size=80))
        calls = [make_call(path[:30], path[30:50]), make_call(path[:90], path[90:])]
        for call, span in zip(calls, (slice(0, 49), slice(49, 109)), strict=True):
            object.__setattr__(call, "routes", routes_of(path)[span])
        episodes.append(Episode("t", calls, reward=reward))
    packed = assert_same_gradient(learner, config, reference, episodes)
    assert len(packed.forest.tokens) == 2

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from codescout_jax.episodes.forest import RowBudget, pack
from codescout_jax.episodes.records import Call, Episode
from codescout_jax.models.attention import forest_attention
from codescout_jax.models.kernels import tpu
from codescout_jax.models.kernels.check import attention_errors, expert_errors
from codescout_jax.models.kernels.choose import tpu_kernels
from tests.models.helpers import mesh_of
from tests.models.kernels.helpers import SMALL, DenseTiles, kernels_of
from tests.models.test_attention import dense_attention, random_forest, with_gradients


def test_merged_tiles_match_dense_attention_on_a_mesh():
    ours = with_gradients(partial(forest_attention, kernels=kernels_of(DenseTiles(), 8)))
    dense = with_gradients(dense_attention)
    for seed in range(30):
        random = np.random.default_rng(seed)
        forests = [random_forest(random, 96, fork=0.1 / (1 + seed % 5)) for _ in range(2)]
        ends, mask = map(np.stack, zip(*forests, strict=True))
        q, k, v, cotangent = (
            random.normal(size=(2, 96, heads, 8)).astype(np.float32) for heads in (12, 4, 4, 12)
        )
        with jax.set_mesh(mesh_of(fsdp=2, tensor=2, sequence=2)):
            results = ours(q, k, v, ends, cotangent)
        for result, expected in zip(results, dense(q, k, v, mask, cotangent), strict=True):
            np.testing.assert_allclose(result, expected, atol=2e-5)


def test_the_tpu_kernel_matches_dense_attention_when_interpreted():
    with pltpu.force_tpu_interpret_mode():  # memory that was never written reads as NaN
        errors = attention_errors(kernels_of(tpu, 16), SMALL, np.float32)
    assert all(error < 1e-5 for error in errors.values()), errors


def test_the_tpu_grouped_product_matches_a_dense_one_when_interpreted():
    with pltpu.force_tpu_interpret_mode():
        errors = expert_errors(tpu_kernels(), replace(SMALL, width=640, mlp_width=128), np.float32)
    assert all(error < 1e-5 for error in errors.values()), errors


def group(random):
    prompt = random.integers(9, size=50)
    return [
        np.concatenate([prompt, [10 + n], random.integers(9, size=random.integers(60))])
        for n in range(8)
    ]


def unrelated(random):
    return [np.full(random.integers(2, 70), n) for n in range(8)]


def rewritten_history(random):
    """Each long reply is dropped from the next prompt, so the last path is in every tile."""
    return [np.array([1] * turn + [0] * 12) for turn in range(1, 40)]


@pytest.mark.parametrize("make", [group, unrelated, rewritten_history])
def test_sharing_never_costs_more_tiles_than_separate_causal_sequences(make):
    tile, tokens, kernel = 8, 576, DenseTiles(count=True)
    sequences = [sequence.astype(np.int32) for sequence in make(np.random.default_rng(0))]
    episodes = [
        Episode("task", [Call.demonstration(sequence, np.zeros(1, np.int32))])
        for sequence in sequences
    ]
    forest, _ = pack(episodes, [RowBudget(tokens, tokens)])
    x = np.ones((1, tokens, 1, 2), np.float32)
    with jax.set_mesh(mesh_of()):
        with_gradients(partial(forest_attention, kernels=kernels_of(kernel, tile)))(
            x, x, x, forest.ends, x
        )
    jax.effects_barrier()

    # A tile costs itself and its first token's depth, rounded up. Alone, a sequence would start
    # on a tile's edge.
    cost = sum(1 + -(-depth // tile) for depth in forest.depths[0, ::tile])
    assert sum(kernel.visited["forward"]) == sum(kernel.visited["backward"]) == cost
    separate = sum(n * (n + 1) // 2 for n in (-(-len(sequence) // tile) for sequence in sequences))
    assert cost <= separate + tokens // tile

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codescout_jax.models.attention import forest_attention
from codescout_jax.models.kernels.choose import XLA
from codescout_jax.models.kernels.xla import visible_tiles
from tests.models.helpers import mesh_of


def random_forest(random, tokens, fork=0.1):
    """Subtree ends, and the mask found apart from them, by walking up from each token."""
    mask, path = np.eye(tokens, dtype=bool), []
    for token in range(tokens):
        if random.random() < fork:
            path = path[: random.integers(len(path) + 1)]
        mask[token, path] = True
        path.append(token)
    return tokens - np.argmax(mask[::-1], axis=0), mask


def dense_attention(q, k, v, mask):
    return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None])


def with_gradients(attend):
    def run(q, k, v, structure, cotangent):
        out, pullback = jax.vjp(lambda *qkv: attend(*qkv, structure), q, k, v)
        return out, *pullback(cotangent)

    return jax.jit(run)


@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "tensor": 2, "sequence": 2}])
def test_outputs_and_gradients_match_dense_attention(sizes):
    ours, dense = (
        with_gradients(partial(forest_attention, kernels=replace(XLA, tile=16))),
        with_gradients(dense_attention),
    )
    for seed in range(10):
        random = np.random.default_rng(seed)
        ends, mask = map(np.stack, zip(*(random_forest(random, 96) for _ in range(2)), strict=True))
        q, k, v, cotangent = (
            random.normal(size=(2, 96, heads, 8)).astype(np.float32) for heads in (12, 4, 4, 12)
        )
        with jax.set_mesh(mesh_of(**sizes)):
            results = ours(q, k, v, ends, cotangent)
        for result, expected in zip(results, dense(q, k, v, mask, cotangent), strict=True):
            np.testing.assert_allclose(result, expected, atol=2e-5)


def test_changing_one_packed_sequence_leaves_the_others_alone():
    ends = np.repeat([20, 50, 64], [20, 30, 14])[None]
    q, k, v = (
        np.random.default_rng(heads).normal(size=(1, 64, heads, 8)).astype(np.float32)
        for heads in (4, 2, 2)
    )
    attend = jax.jit(partial(forest_attention, kernels=replace(XLA, tile=16)))
    with jax.set_mesh(mesh_of()):
        before = np.array(attend(q, k, v, ends))
        k[:, 20:50] *= 100
        changed = np.any(np.array(attend(q, k, v, ends)) != before, axis=(0, 2, 3))
    assert changed.nonzero()[0].tolist() == list(range(21, 50))


def test_only_tiles_with_a_visible_pair_are_computed():
    for seed in range(20):
        ends, mask = random_forest(np.random.default_rng(seed), 128)
        needed = mask.reshape(16, 8, 16, 8).any(axis=(1, 3))
        lines, counts = map(np.asarray, visible_tiles(jnp.asarray(ends).reshape(16, 8)))
        assert [line[:count].tolist() for line, count in zip(lines, counts, strict=True)] == [
            row.nonzero()[0].tolist() for row in needed
        ]


def test_memory_grows_with_the_tokens_not_their_square():
    def temporary_bytes(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 2, 16), jnp.float32)
        with jax.set_mesh(mesh_of()):
            lowered = with_gradients(forest_attention).lower(
                x, x, x, jnp.zeros((1, tokens), jnp.int32), x
            )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 5 * temporary_bytes(4096) < 16384**2

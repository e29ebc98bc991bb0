"""The cuDNN route, down to the operands and options that it gives to JAX's cuDNN primitives."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as library
from jax.interpreters import mlir

from codescout_jax.models.attention import forest_attention
from codescout_jax.models.kernels import xla
from codescout_jax.models.kernels.check import attention_errors
from codescout_jax.models.kernels.choose import cudnn_kernels
from tests.models.helpers import mesh_of
from tests.models.kernels.helpers import SMALL
from tests.models.test_attention import dense_attention, random_forest, with_gradients

CUDNN = cudnn_kernels(xla.blocked_product)


def scores_of(q, k, bias, q_length, key_length, *, scale, mask_type, variadic_args, layout, **_):
    """[batch, heads, queries, keys], as cuDNN's documentation defines them."""
    assert layout == library.AttentionLayout.BTNH.value
    keys = k.repeat(q.shape[2] // k.shape[2], axis=2)
    scores = scale * jnp.einsum("btnh,bsnh->bnts", q, keys, preferred_element_type=jnp.float32)
    if variadic_args[0]:
        assert bias.shape == (1, 1, *scores.shape[2:]) and bias.dtype == q.dtype
        # Only a query that sees something has a defined result.
        scores = jnp.where(bias < -1e4, -jnp.inf, scores + bias)
    query, key = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    if "CAUSAL" in mask_type.name:
        scores = jnp.where(key <= query, scores, -jnp.inf)
    if "PADDING" in mask_type.name:
        assert q_length.dtype == key_length.dtype == jnp.int32
        scores = jnp.where((query < q_length[0]) & (key < key_length[0]), scores, -jnp.inf)
    return scores


def dense_forward(q, k, v, bias, q_length, key_length, *_, **options):
    scores = scores_of(q, k, bias, q_length, key_length, **options)
    values = v.repeat(q.shape[2] // k.shape[2], axis=2)
    out = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), values)
    return out.astype(q.dtype), jax.nn.logsumexp(scores, -1)


def dense_backward(q, k, v, bias, q_length, key_length, *rest, **options):
    """FlashAttention's backward pass, which trusts the output and log-sum-exp that it is given."""
    log_sum, out, d_out = rest[4:]
    assert out.dtype == d_out.dtype == q.dtype and log_sum.dtype == jnp.float32
    group = q.shape[2] // k.shape[2]
    dot = partial(jnp.einsum, preferred_element_type=jnp.float32)
    weights = jnp.exp(scores_of(q, k, bias, q_length, key_length, **options) - log_sum[..., None])
    d_weights = dot("btnh,bsnh->bnts", d_out, v.repeat(group, axis=2))
    baseline = dot("btnh,btnh->bnt", d_out, out)[..., None]
    d_scores = weights * (d_weights - baseline) * options["scale"]
    by_group = (*k.shape[:3], group, -1)
    dq = dot("bnts,bsnh->btnh", d_scores, k.repeat(group, axis=2))
    dk = dot("bnts,btnh->bsnh", d_scores, q).reshape(by_group).sum(3)
    dv = dot("bnts,btnh->bsnh", weights, d_out).reshape(by_group).sum(3)
    return tuple(gradient.astype(q.dtype) for gradient in (dq, dk, dv))


@pytest.fixture(scope="module", autouse=True)
def cudnn_on_the_cpu():
    for primitive, dense in (
        (library._dot_product_attention_fwd_p, dense_forward),
        (library._dot_product_attention_bwd_p, dense_backward),
    ):
        mlir.register_lowering(primitive, mlir.lower_fun(dense, multiple_results=True), "cpu")


def test_random_forests_match_dense_attention_on_a_mesh(monkeypatch):
    # cuDNN has no float32, in which the comparison is sharp.
    monkeypatch.setattr(
        library, "get_large_negative_number", lambda dtype: jnp.asarray(-1e9, dtype)
    )
    ours = with_gradients(partial(forest_attention, kernels=replace(CUDNN, tile=8)))
    dense = with_gradients(dense_attention)
    for seed in range(30):
        random = np.random.default_rng(seed)
        forests = [random_forest(random, 96, fork=0.3 / (1 + seed % 10)) for _ in range(2)]
        ends, mask = map(np.stack, zip(*forests, strict=True))
        q, k, v, cotangent = (
            random.normal(size=(2, 96, heads, 8)).astype(np.float32) for heads in (12, 4, 4, 12)
        )
        with jax.set_mesh(mesh_of(fsdp=2, tensor=2, sequence=2)):
            results = ours(q, k, v, ends, cotangent)
        for result, expected in zip(results, dense(q, k, v, mask, cotangent), strict=True):
            np.testing.assert_allclose(result, expected, atol=2e-5)


def test_it_passes_the_start_up_check_in_bfloat16():
    errors = attention_errors(replace(CUDNN, tile=32), SMALL, jnp.bfloat16)
    assert 0 < max(errors.values()) < 0.02

"""For TPUs: a `TileKernel` and JAX's grouped product.

Each step of the attention kernels' grids takes one head and one tile of keys.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox

from codescout_jax.models.kernels.paths import Arrays

Ref = Any

_HIDDEN = -1e30  # finite, so that a query which sees nothing gives no NaN
_PARAMS = pltpu.CompilerParams(
    dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=56 * 2**20
)


def _dot(a: jax.Array, b: jax.Array, axes: tuple[int, int]) -> jax.Array:
    contracted = (axes[:1], axes[1:])
    return jax.lax.dot_general(a, b, (contracted, ((), ())), preferred_element_type=jnp.float32)


def _quarters(q: Ref, k: Ref, ends: Ref, causal: bool) -> Iterator[tuple[slice, slice, jax.Array]]:
    """The queries, keys and masked scores of each quarter of a pair of tiles.

    The scores of a whole pair would not fit in VMEM.
    """
    half = q.shape[0] // 2
    corners = [(0, 0), (half, 0), (half, half)]
    if not causal:
        corners.append((0, half))
    for top, left in corners:
        queries = slice(top, top + half)
        keys = slice(left, left + half)
        query = jax.lax.broadcasted_iota(jnp.int32, (half, half), 0)
        key = jax.lax.broadcasted_iota(jnp.int32, (half, half), 1)
        visible = top + query < ends[:, keys]
        if causal and top == left:
            visible &= key <= query
        scores = _dot(q[queries], k[keys], (1, 1)) * q.shape[1] ** -0.5
        yield queries, keys, jnp.where(visible, scores, _HIDDEN)


def _forward_step(
    q: Ref,
    k: Ref,
    v: Ref,
    ends: Ref,
    out: Ref,
    log_sum: Ref,
    peak: Ref,
    total: Ref,
    *,
    causal: bool,
) -> None:
    @pl.when(pl.program_id(1) == 0)
    def _start() -> None:
        out[...] = jnp.zeros_like(out)
        total[...] = jnp.zeros_like(total)
        peak[...] = jnp.full_like(peak, _HIDDEN)

    for queries, keys, scores in _quarters(q, k, ends, causal):
        new_peak = jnp.maximum(peak[queries], scores.max(1, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        fade = jnp.exp(peak[queries] - new_peak)
        out[queries] = out[queries] * fade + _dot(weights.astype(v.dtype), v[keys], (1, 0))
        new_total = total[queries] * fade + weights.sum(1, keepdims=True)
        peak[queries] = new_peak
        total[queries] = new_total

    @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
    def _finish() -> None:
        out[...] = out[...] / total[...]
        log_sum[...] = peak[...] + jnp.log(total[...])


def _backward_step(
    q: Ref,
    k: Ref,
    v: Ref,
    ends: Ref,
    out: Ref,
    log_sum: Ref,
    d_out: Ref,
    dq: Ref,
    dk: Ref,
    dv: Ref,
    *,
    causal: bool,
) -> None:
    @pl.when(pl.program_id(1) == 0)
    def _start() -> None:
        dk[...] = jnp.zeros_like(dk)
        dv[...] = jnp.zeros_like(dv)

    dq[...] = jnp.zeros_like(dq)
    for queries, keys, scores in _quarters(q, k, ends, causal):
        products = out[queries].astype(jnp.float32) * d_out[queries].astype(jnp.float32)
        baseline = products.sum(1, keepdims=True)
        weights = jnp.exp(scores - log_sum[queries])
        d_weights = _dot(d_out[queries], v[keys], (1, 1))
        d_scores = (weights * (d_weights - baseline) * q.shape[1] ** -0.5).astype(q.dtype)
        dq[queries] += _dot(d_scores, k[keys], (1, 0))
        dk[keys] += _dot(d_scores, q[queries], (0, 0))
        dv[keys] += _dot(weights.astype(q.dtype), d_out[queries], (0, 0))


def _flat(x: jax.Array) -> jax.Array:
    """[tokens, heads × head_dim], in which a head is a block of columns."""
    return x.reshape(len(x), -1)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def forward(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, *, causal: bool) -> Arrays:
    """`TileKernel.forward`: q [tile, heads, head_dim], k and v [keys, kv_heads, head_dim]."""
    tile, heads, head_dim = q.shape
    group = heads // k.shape[1]
    queries = pl.BlockSpec((tile, head_dim), lambda head, n: (0, head))
    keys = pl.BlockSpec((tile, head_dim), lambda head, n: (n, head // group))
    out, log_sum = pl.pallas_call(
        partial(_forward_step, causal=causal),
        grid=(heads, 1 if causal else jnp.maximum((ends[::tile] > 0).sum(), 1)),
        in_specs=[queries, keys, keys, pl.BlockSpec((1, tile), lambda head, n: (0, n))],
        out_specs=[queries, pl.BlockSpec((None, tile, 1), lambda head, n: (head, 0, 0))],
        out_shape=[_floats(tile, heads * head_dim), _floats(heads, tile, 1)],
        scratch_shapes=[pltpu.VMEM((tile, 1), jnp.float32)] * 2,
        compiler_params=_PARAMS,
        name="forest_attention_forward",
    )(_flat(q), _flat(k), _flat(v), ends[None])
    return out.reshape(q.shape), log_sum[..., 0]


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    ends: jax.Array | None,
    merged: Arrays,
    *,
    causal: bool,
) -> Arrays:
    """`TileKernel.backward`: q [tile, heads, head_dim], k and v [tile, kv_heads, head_dim]."""
    tile, heads, head_dim = q.shape
    kv_heads = k.shape[1]
    group = heads // kv_heads
    out, log_sum, d_out = merged
    ends = jnp.full(tile, tile) if ends is None else ends
    queries = pl.BlockSpec((tile, head_dim), lambda kv_head, n: (0, kv_head * group + n))
    keys = pl.BlockSpec((tile, head_dim), lambda kv_head, n: (0, kv_head))
    column = pl.BlockSpec((None, tile, 1), lambda kv_head, n: (kv_head * group + n, 0, 0))
    key_ends = pl.BlockSpec((1, tile), lambda kv_head, n: (0, 0))
    dq, dk, dv = pl.pallas_call(
        partial(_backward_step, causal=causal),
        grid=(kv_heads, group),
        in_specs=[queries, keys, keys, key_ends, queries, column, queries],
        out_specs=[queries, keys, keys],
        out_shape=[_floats(*_flat(x).shape) for x in (q, k, v)],
        compiler_params=_PARAMS,
        name="forest_attention_backward",
    )(_flat(q), _flat(k), _flat(v), ends[None], _flat(out), log_sum[..., None], _flat(d_out))
    return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)


def grouped_product(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """x [n, in] sorted by group, weights [groups, out, in] and sizes [groups], to [n, out]."""
    tiling = (math.gcd(len(x), 512), 512, 512)
    return megablox.gmm(x, weights, sizes, x.dtype, tiling, transpose_rhs=True)

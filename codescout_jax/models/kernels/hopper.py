"""tokamax's Mosaic GPU kernels for the H100, as a `TileKernel` and a grouped product.

Its public functions take no outside log-sum-exp, and need the GPU to be present while tracing. So
this calls the kernels beneath them, and the `cuda` extra pins the version. Block sizes are among
tokamax's own for this card.
"""

import jax
import jax.numpy as jnp
from tokamax._src.ops.attention import pallas_mosaic_gpu_kernel_sm90 as attention
from tokamax._src.ops.attention import pallas_mosaic_gpu_vjp_kernel_sm90 as attention_vjp
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_common as ragged_common
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu_kernel_sm90 as ragged

from codescout_jax.models.kernels.paths import Arrays

_FORWARD = attention.Config(block_q=64, block_kv=128, num_stages=2, persistent=False)
_BACKWARD = attention_vjp.Config(
    block_q_dkv=64, block_kv_dkv=64, block_q_dq=64, block_kv_dq=64, num_stages=2
)
# Heads of 256 fit a core's shared memory only in smaller blocks.
_WIDE_FORWARD = attention.Config(block_q=64, block_kv=64, num_stages=2, persistent=False)
_WIDE_BACKWARD = attention_vjp.Config(
    block_q_dkv=64, block_kv_dkv=64, block_q_dq=64, block_kv_dq=64, num_stages=1
)
_RAGGED = ragged_common.Config(
    block_m=128,
    block_n=64,
    block_k=128,
    num_stages=2,
    split_k=1,
    persistent=False,
    grid_minor_dim=ragged_common.MatmulDimension.M,
)
# The key heads that it takes to fill the card: it has 132 cores, and the kernel for dk and dv
# starts 16 blocks for each key head of a tile.
_BUSY_HEADS = 8


def _mask(
    tile: int, ends: jax.Array | None, causal: bool
) -> tuple[jax.Array | None, jax.Array | None]:
    """A dense mask [1, tile, tile], or how many keys each query sees [1, tile], or neither."""
    if ends is None:
        return None, None
    queries = jnp.arange(tile)
    if causal:
        return (queries[:, None] < ends)[None], None
    return None, jnp.searchsorted(-ends, -queries, method="scan_unrolled")[None]


def forward(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, *, causal: bool) -> Arrays:
    """`TileKernel.forward`: q [tile, heads, head_dim], k and v [keys, kv_heads, head_dim]."""
    mask, seen = _mask(len(q), ends, causal)
    out, (peak, total) = attention.flash_attention_kernel(
        q,
        k,
        v,
        bias=None,
        mask=mask,
        k_start=None,
        k_end=None if seen is None else jnp.maximum(seen, 1),  # no block is left with an empty loop
        is_causal=causal,
        logits_soft_cap=None,
        logits_scale=q.shape[-1] ** -0.5,
        out_dtype=q.dtype,
        normalize_output=True,
        return_residuals=True,
        use_stable_softmax=True,
        rescale_threshold=1.0,
        config=_WIDE_FORWARD if q.shape[-1] > 128 else _FORWARD,
    )
    log_sum = peak + jnp.log(total)  # the peak is of the scaled scores, in natural units
    return out, log_sum if seen is None else jnp.where(seen > 0, log_sum, -jnp.inf)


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
    out, log_sum, d_out = merged
    mask, seen = _mask(len(q), ends, causal)
    keys, kv_heads, head_dim = k.shape
    group = q.shape[1] // kv_heads
    # Key heads are repeated until they fill the card, and the copies' gradients are summed.
    enough = (n for n in range(1, group) if group % n == 0 and n * kv_heads >= _BUSY_HEADS)
    copies = next(enough, group)
    dq, dk, dv, _ = attention_vjp.flash_attention_vjp_kernel(
        q,
        jnp.repeat(k, copies, axis=1),
        jnp.repeat(v, copies, axis=1),
        (log_sum, jnp.ones_like(log_sum)),  # it weighs each key by exp(score − first) / second
        out,
        d_out,
        bias=None,
        mask=mask,
        k_start=None,
        k_end=seen,
        logits_scale=head_dim**-0.5,
        logits_soft_cap=None,
        is_causal=causal,
        ds_dtype=None,
        config=_WIDE_BACKWARD if head_dim > 128 else _BACKWARD,
    )
    by_copy = (keys, kv_heads, copies, head_dim)
    dk = dk.reshape(by_copy).sum(2, dtype=jnp.float32)
    dv = dv.reshape(by_copy).sum(2, dtype=jnp.float32)
    return dq, dk, dv


def _multiply(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """`grouped_product`, for weights [groups, in, out]."""
    # Rows outside every group are never written, and a NaN there would reach the weights' gradient.
    in_a_group = jnp.arange(len(x))[:, None] < sizes.sum()
    return jnp.where(in_a_group, ragged.ragged_dot_kernel(x, weights, sizes, x.dtype, _RAGGED), 0)


@jax.custom_vjp
def grouped_product(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """x [n, in] sorted by group, weights [groups, out, in] and sizes [groups], to [n, out]."""
    return _multiply(x, weights.swapaxes(1, 2), sizes)


def _product_forward(*inputs: jax.Array) -> tuple[jax.Array, Arrays]:
    return grouped_product(*inputs), inputs


def _product_backward(inputs: Arrays, d_out: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, weights, sizes = inputs
    d_weights = ragged.ragged_contracting_dim_dot_kernel(d_out, x, sizes, weights.dtype, _RAGGED)
    return _multiply(d_out, weights, sizes), d_weights, None


grouped_product.defvjp(_product_forward, _product_backward)

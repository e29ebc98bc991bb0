"""cuDNN's fused attention as a `TileKernel`, for NVIDIA GPUs from the A100 on.

cuDNN knows causal masks and a count of keys. The keys that all of a tile's queries see need no
more than that, and they are nearly all of a long path. The others are hidden by a bias of one tile
by one tile.

JAX's public function returns no log-sum-exp and takes none, so this calls the primitives under it.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as library

from codescout_jax.models.kernels.paths import UNSEEN, Arrays, merge

# JAX 0.12 added this argument, and gave it no default.
_NO_SCORE_MOD = (
    {"score_mod": None}
    if "score_mod" in inspect.signature(library._dot_product_attention_bwd_impl).parameters
    else {}
)


def call_cudnn(
    q: jax.Array,  # [queries, heads, head_dim]
    k: jax.Array,  # [keys, kv_heads, head_dim]
    v: jax.Array,  # [keys, kv_heads, head_dim]
    *,
    causal: bool = False,
    visible: jax.Array | None = None,  # [queries, keys]
    key_count: jax.Array | None = None,  # []
    merged: Arrays | None = None,
) -> Arrays:
    """The output and the log-sum-exp; or, given `merged`, dq, dk and dv."""
    unused = jnp.zeros(0, q.dtype)
    bias = unused
    if visible is not None:
        bias = jnp.where(visible, 0, library.get_large_negative_number(q.dtype))[None, None]
    lengths = (unused, unused)
    mask_type = library.MaskType.CAUSAL if causal else library.MaskType.NO_MASK
    if key_count is not None:
        lengths = (jnp.full(1, len(q), jnp.int32), key_count.astype(jnp.int32)[None])
        mask_type = library.MaskType.PADDING_CAUSAL if causal else library.MaskType.PADDING
    offsets_and_page_tables = (unused,) * 4
    operands = (q[None], k[None], v[None], bias, *lengths, *offsets_and_page_tables)
    options: dict[str, Any] = {
        "scale": q.shape[-1] ** -0.5,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (visible is not None, False),  # There is a bias; it has no gradient.
        "mask_type": mask_type,
        "layout": library.AttentionLayout.BTNH.value,
        "sliding_window_length": None,
        **_NO_SCORE_MOD,
    }
    if merged is None:
        forward = library._dot_product_attention_fwd_p_wrapper
        results = forward.bind(*operands, is_training=True, **options)
    else:
        out, log_sum, d_out = merged
        backward = library._dot_product_attention_bwd_p_wrapper
        results = backward.bind(*operands, log_sum[None], out[None], d_out[None], **options)
    return tuple(result[0] for result in results)


def same_shapes(
    q: jax.Array, k: jax.Array, v: jax.Array, *, merged: Arrays | None = None, **masks: Any
) -> Arrays:
    """For counting memory: it reads all that `call_cudnn` does, and gives arrays of its shapes."""
    inputs = (q, k, v, *(merged or ()), *(mask for mask in masks.values() if mask is not None))
    total = sum(jnp.sum(x, dtype=q.dtype) for x in jax.lax.optimization_barrier(inputs))
    results = (q, k, v) if merged else (q, q[..., 0].T.astype(jnp.float32))
    return jax.lax.optimization_barrier(tuple(result + total for result in results))


@dataclass(frozen=True)
class CudnnTiles:
    """The `TileKernel`."""

    call: Callable[..., Arrays] = call_cudnn

    def forward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, *, causal: bool
    ) -> Arrays:
        """See TileKernel."""
        tile = len(q)
        if causal:
            return self.call(q, k, v, causal=True, visible=_visible(tile, ends))

        # A query that sees nothing could give NaN. So it is shown one key, and then ignored.
        seen_by_all = (ends >= tile).sum()
        out, log_sum = self.call(q, k, v, key_count=jnp.maximum(seen_by_all, 1))
        log_sum = jnp.where(seen_by_all > 0, log_sum, UNSEEN)

        def add_masked(n: jax.Array, so_far: Arrays) -> Arrays:
            places = seen_by_all + n * tile + jnp.arange(tile)
            keys = k.at[places].get(mode="clip")
            values = v.at[places].get(mode="clip")
            visible = _visible(tile, ends.at[places].get(mode="fill", fill_value=0))
            out, log_sum = self.call(q, keys, values, visible=visible.at[:, 0].set(True))
            return merge(so_far, (out, jnp.where(visible[:, 0], log_sum, UNSEEN)))

        seen_by_some = (ends > 0).sum() - seen_by_all
        masked_tiles = -(-seen_by_some // tile)
        return jax.lax.fori_loop(0, masked_tiles, add_masked, (out.astype(jnp.float32), log_sum))

    def backward(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        ends: jax.Array | None,
        merged: Arrays,
        *,
        causal: bool,
    ) -> Arrays:
        """See TileKernel."""
        visible = None if ends is None else _visible(len(q), ends)
        return self.call(q, k, v, causal=causal, visible=visible, merged=merged)


def _visible(tile: int, ends: jax.Array) -> jax.Array:
    """[queries, keys]"""
    return jnp.arange(tile)[:, None] < ends

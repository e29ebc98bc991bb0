"""The portable route, in plain XLA operations.

Tiles are merged by an online softmax, and the backward pass recomputes them from each query's
log-sum-exp, as in FlashAttention (Dao et al., 2022).
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

_HIDDEN = -1e30  # finite, so that a tile which hides everything from a query gives no NaN


def grouped_product(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """x [n, in] sorted by group, weights [groups, out, in] and sizes [groups], to [n, out]."""
    return jax.lax.ragged_dot(x, weights.swapaxes(1, 2), sizes)


def blocked_product(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """`grouped_product` for GPUs, where XLA's own copies all the inputs for each group.

    Each group is padded to whole blocks of rows, and a block is multiplied by its group's weights.
    """
    rows = len(x)
    groups = len(weights)
    block = max(rows // (2 * groups), 1)
    blocks_of_group = -(-sizes // block)
    block_count = rows // block + groups  # No group pads more than one block.
    owners = jnp.repeat(jnp.arange(groups), blocks_of_group, total_repeat_length=block_count)

    padding = blocks_of_group * block - sizes
    padding_before = jnp.cumsum(padding) - padding
    places = jnp.arange(rows) + jnp.repeat(padding_before, sizes, total_repeat_length=rows)
    places = jnp.where(jnp.arange(rows) < sizes.sum(), places, block_count * block)
    padded = jnp.zeros((block_count * block, x.shape[1]), x.dtype).at[places].set(x, mode="drop")
    out = jnp.einsum("bri,boi->bro", padded.reshape(block_count, block, -1), weights[owners])
    return out.reshape(len(padded), -1).at[places].get(mode="fill", fill_value=0)


def visible_tiles(ends: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which key tiles each query tile sees, from ends [tiles, tile].

    Returns the key tiles' indices [tiles, tiles], visible ones first, and their number [tiles].
    """
    index = jnp.arange(len(ends))
    is_not_later = index[None, :] <= index[:, None]
    reaches_tile = ends.max(axis=1)[None, :] > index[:, None] * ends.shape[1]
    visible = is_not_later & reaches_tile
    return jnp.argsort(~visible, axis=1, stable=True), visible.sum(axis=1)


def attend_row(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, tile: int) -> jax.Array:
    """One row: q [tokens, heads, head_dim], k and v [tokens, kv_heads, head_dim], ends [tokens]."""
    tokens, kv_heads, head_dim = k.shape

    def tiled(x: jax.Array) -> jax.Array:  # [tiles, kv_heads, tile × queries a key head, head_dim]
        grouped = x.reshape(tokens // tile, tile, kv_heads, -1, head_dim).swapaxes(1, 2)
        return grouped.reshape(tokens // tile, kv_heads, -1, head_dim)

    out = _attend_tiles(tiled(q), tiled(k), tiled(v), ends.reshape(-1, tile))
    return out.reshape(tokens // tile, kv_heads, tile, -1).swapaxes(1, 2).reshape(q.shape)


_dot = partial(jnp.einsum, preferred_element_type=jnp.float32)


def _scores(q: jax.Array, k: jax.Array, ends: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    """Query tile i against key tile j: [kv_heads, queries, keys]."""
    tile = ends.shape[1]
    query = (i * tile + jnp.arange(q.shape[1]) // (q.shape[1] // tile))[:, None]
    visible = (j * tile + jnp.arange(tile) <= query) & (query < ends[j])
    return jnp.where(visible, _dot("hqd,hkd->hqk", q, k[j]) * q.shape[-1] ** -0.5, _HIDDEN)


Arrays = tuple[jax.Array, ...]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array) -> tuple[jax.Array, Arrays]:
    def query_tile(inputs: Arrays) -> Arrays:
        i, queries, keys_seen, count = inputs

        def add_key_tile(n: jax.Array, state: Arrays) -> Arrays:
            out, peak, total = state
            scores = _scores(queries, k, ends, i, keys_seen[n])
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            fade = jnp.exp(peak - new_peak)
            out = out * fade + _dot("hqk,hkd->hqd", weights.astype(v.dtype), v[keys_seen[n]])
            return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros((*queries.shape[:2], 1), jnp.float32)
        start = jnp.zeros(queries.shape, jnp.float32), zeros + _HIDDEN, zeros
        out, peak, total = jax.lax.fori_loop(0, count, add_key_tile, start)
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, log_sum = jax.lax.map(query_tile, (jnp.arange(len(q)), q, *visible_tiles(ends)))
    out, log_sum = checkpoint_name((out, log_sum), "attention")  # for trainer.remat=keep_attention
    return out, (q, k, v, ends, out, log_sum)


def _backward(kept: Arrays, d_out: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, ends, out, log_sum = kept
    baseline = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def query_tile(d_keys_values: Arrays, inputs: Arrays) -> tuple[Arrays, jax.Array]:
        i, queries, d_mixed, own_log_sum, own_baseline, keys_seen, count = inputs

        def add_key_tile(n: jax.Array, state: Arrays) -> Arrays:
            dq, dk, dv = state
            j = keys_seen[n]
            weights = jnp.exp(_scores(queries, k, ends, i, j) - own_log_sum)
            d_weights = _dot("hqd,hkd->hqk", d_mixed, v[j])
            d_scores = (weights * (d_weights - own_baseline) * q.shape[-1] ** -0.5).astype(q.dtype)
            return (
                dq + _dot("hqk,hkd->hqd", d_scores, k[j]),
                dk.at[j].add(_dot("hqk,hqd->hkd", d_scores, queries)),
                dv.at[j].add(_dot("hqk,hqd->hkd", weights.astype(q.dtype), d_mixed)),
            )

        start: Arrays = (jnp.zeros(queries.shape, jnp.float32), *d_keys_values)
        dq, dk, dv = jax.lax.fori_loop(0, count, add_key_tile, start)
        return (dk, dv), dq.astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32)
    tiles = (jnp.arange(len(q)), q, d_out, log_sum, baseline, *visible_tiles(ends))
    totals: Arrays = (zeros, zeros)
    (dk, dv), dq = jax.lax.scan(query_tile, totals, tiles)
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


@jax.custom_vjp
def _attend_tiles(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array) -> jax.Array:
    return _forward(q, k, v, ends)[0]


_attend_tiles.defvjp(_forward, _backward)

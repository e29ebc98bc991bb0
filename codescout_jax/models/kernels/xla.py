"""The portable route, in plain XLA operations.

Tiles are merged by an online softmax, and the backward pass recomputes them from each query's
log-sum-exp, as in FlashAttention (Dao et al., 2022).
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

_HIDDEN = -1e30  # finite, so that a tile which hides everything from a query gives no NaN
_KEYS_A_STEP = 256  # With fewer, a CPU runs each product on one core.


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


def _steps(ends: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`visible_tiles`, with the key tiles in steps: [tiles, steps, tiles a step], and [tiles]."""
    order, counts = visible_tiles(ends)
    tiles, tile = ends.shape
    together = 2 if tile < _KEYS_A_STEP else 1
    # A tile past the last is hidden from every query.
    padded = jnp.pad(order, ((0, 0), (0, -tiles % together)), constant_values=tiles)
    return padded.reshape(tiles, -1, together), -(-counts // together)


def _joined(x: jax.Array, step: jax.Array) -> jax.Array:
    """These tiles of keys or values, end to end. Slices are copied faster than a gather would."""
    return jnp.concatenate([x[j] for j in step], axis=1)


def _added(total: jax.Array, step: jax.Array, joined: jax.Array) -> jax.Array:
    """Add [kv_heads, head_dim, keys] to the tiles that `_joined` took."""
    for j, part in zip(step, jnp.split(joined, len(step), axis=-1), strict=True):
        total = jax.lax.dynamic_update_index_in_dim(total, total[j] + part, j, axis=0)
    return total


def _scores(
    q: jax.Array, keys: jax.Array, ends: jax.Array, i: jax.Array, step: jax.Array
) -> jax.Array:
    """Query tile i against the joined keys of a step: [kv_heads, queries, keys]."""
    tile = ends.shape[1]
    query = (i * tile + jnp.arange(q.shape[1]) // (q.shape[1] // tile))[:, None]
    key = (step[:, None] * tile + jnp.arange(tile)).ravel()
    visible = (key <= query) & (query < ends[step].ravel())
    return jnp.where(visible, _dot("hqd,hkd->hqk", q, keys) * q.shape[-1] ** -0.5, _HIDDEN)


Arrays = tuple[jax.Array, ...]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array) -> tuple[jax.Array, Arrays]:
    def query_tile(inputs: Arrays) -> Arrays:
        i, queries, steps, count = inputs

        def add_keys(n: jax.Array, state: Arrays) -> Arrays:
            out, peak, total = state
            scores = _scores(queries, _joined(k, steps[n]), ends, i, steps[n])
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            fade = jnp.exp(peak - new_peak)
            out = out * fade + _dot("hqk,hkd->hqd", weights.astype(v.dtype), _joined(v, steps[n]))
            return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros((*queries.shape[:2], 1), jnp.float32)
        start = jnp.zeros(queries.shape, jnp.float32), zeros + _HIDDEN, zeros
        out, peak, total = jax.lax.fori_loop(0, count, add_keys, start)
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, log_sum = jax.lax.map(query_tile, (jnp.arange(len(q)), q, *_steps(ends)))
    out, log_sum = checkpoint_name((out, log_sum), "attention")  # for trainer.remat=keep_attention
    return out, (q, k, v, ends, out, log_sum)


def _backward(kept: Arrays, d_out: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, ends, out, log_sum = kept
    baseline = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def query_tile(d_keys_values: Arrays, inputs: Arrays) -> tuple[Arrays, jax.Array]:
        i, queries, d_mixed, own_log_sum, own_baseline, steps, count = inputs
        # A product would transpose one operand at every step. These are the smaller, and stay.
        queries_t, d_mixed_t = jax.lax.optimization_barrier((queries.mT, d_mixed.mT))

        def add_keys(n: jax.Array, state: Arrays) -> Arrays:
            dq, dk, dv = state
            step = steps[n]
            keys = _joined(k, step)
            weights = jnp.exp(_scores(queries, keys, ends, i, step) - own_log_sum)
            d_weights = _dot("hqd,hkd->hqk", d_mixed, _joined(v, step))
            d_scores = (weights * (d_weights - own_baseline) * q.shape[-1] ** -0.5).astype(q.dtype)
            return (
                dq + _dot("hqk,hkd->hqd", d_scores, keys),
                _added(dk, step, _dot("hdq,hqk->hdk", queries_t, d_scores)),
                _added(dv, step, _dot("hdq,hqk->hdk", d_mixed_t, weights.astype(q.dtype))),
            )

        start: Arrays = (jnp.zeros(queries.shape, jnp.float32), *d_keys_values)
        dq, dk, dv = jax.lax.fori_loop(0, count, add_keys, start)
        return (dk, dv), dq.astype(q.dtype)

    zeros = jnp.zeros(k.mT.shape, jnp.float32)
    tiles = (jnp.arange(len(q)), q, d_out, log_sum, baseline, *_steps(ends))
    totals: Arrays = (zeros, zeros)
    (dk, dv), dq = jax.lax.scan(query_tile, totals, tiles)
    return dq, dk.mT.astype(k.dtype), dv.mT.astype(v.dtype), None


@jax.custom_vjp
def _attend_tiles(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array) -> jax.Array:
    return _forward(q, k, v, ends)[0]


_attend_tiles.defvjp(_forward, _backward)

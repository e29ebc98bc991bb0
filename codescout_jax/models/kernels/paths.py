"""Forest attention from fused kernels that know nothing of trees.

A tile of queries sees two sets of keys: some of its own, and some of the *path* from the root to
its first token. Gathered by depth, that path is an ordinary run of keys of which each query sees a
prefix, however its pieces lie in the row. So a tile costs what it would at the same depth of a
plain causal sequence.

No kernel differentiates through its log-sum-exp, so the merge has its own VJP. Given the *merged*
output and log-sum-exp, a FlashAttention backward pass over any subset of the keys gives exactly
that subset's share.
"""

from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

Arrays = tuple[jax.Array, ...]

UNSEEN = -1e30
"""The log-sum-exp of a query that sees no key. It is finite, so that merging two gives no NaN."""


class TileKernel(Protocol):
    """Attention of one tile of queries on a run of keys.

    q is [tile, heads, head_dim], k and v are [keys, kv_heads, head_dim], and ends is [keys].
    Query i sees key j if i < ends[j], and with `causal` if also j <= i. Without `causal`, ends
    never rise.
    """

    def forward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, *, causal: bool
    ) -> Arrays:
        """The output, and the natural log-sum-exp [heads, tile].

        Keys that no query sees must cost nothing. A query that sees nothing gets a finite output
        and a log-sum-exp too low to count.
        """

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
        """dq, dk and dv for one tile of keys. Without `ends`, every key is seen.

        `merged` is the output, the log-sum-exp and the output's gradient, over all the keys.
        """


def attend_row(
    kernel: TileKernel, q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, tile: int
) -> jax.Array:
    """One row: q [tokens, heads, head_dim], k and v [tokens, kv_heads, head_dim], ends [tokens]."""
    tiled = (x.reshape(-1, tile, *x.shape[1:]) for x in (q, k, v, ends))
    return _attend_tiles(kernel, *tiled).reshape(q.shape)


def merge(first: Arrays, second: Arrays) -> Arrays:
    """Attention over two sets of keys, from the output and the log-sum-exp over each."""
    log_sum = jnp.logaddexp(first[1], second[1])
    shares = [out * jnp.exp(own - log_sum).T[..., None] for out, own in (first, second)]
    return shares[0] + shares[1], log_sum


def _path_to(start: jax.Array, ends: jax.Array) -> Arrays:
    """The places of the ancestors of token `start`, root first, and their ends counted from it.

    Both are [tokens]. Places are padded with the number of tokens, and ends with 0.
    """
    ends = ends.reshape(-1)
    places = jnp.arange(len(ends))
    is_ancestor = (places < start) & (start < ends)
    depths = jnp.where(is_ancestor, jnp.cumsum(is_ancestor) - 1, len(ends))
    path = jnp.full_like(places, len(ends)).at[depths].set(places, mode="drop")
    path_ends = ends.at[path].get(mode="fill", fill_value=0)
    return path, path_ends - jnp.where(path < len(ends), start, 0)


def _forward(
    kernel: TileKernel, q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array
) -> tuple[jax.Array, Arrays]:
    """The output, and what `_backward` needs. Each array is [tiles, tile, ...]."""
    tile = ends.shape[1]
    tokens = ends.size

    def query_tile(stacks: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[jax.Array, jax.Array]]:
        """`stacks` holds the keys and the values of the path to this tile, by depth."""
        start, queries, keys, values, own_ends = inputs
        _, path_ends = _path_to(start, ends)
        path_keys = stacks[0].reshape(tokens, *keys.shape[1:])
        path_values = stacks[1].reshape(tokens, *keys.shape[1:])
        far = kernel.forward(queries, path_keys, path_values, path_ends, causal=False)
        near = kernel.forward(queries, keys, values, own_ends - start, causal=True)
        out, log_sum = merge(far, near)

        # A token is open if its subtree goes on past this tile. The next tile's path is the open
        # tokens of this path, then those of this tile.
        is_open = own_ends > start + tile
        depths = jnp.where(is_open, (path_ends > tile).sum() + jnp.cumsum(is_open) - 1, tokens)
        stacks = tuple(
            stack.at[depths].set(new.reshape(tile, -1), mode="drop")
            for stack, new in zip(stacks, (keys, values), strict=True)
        )
        return stacks, (out.astype(q.dtype), log_sum)

    empty: Arrays = (jnp.zeros_like(k).reshape(tokens, -1),) * 2
    tiles: Arrays = (jnp.arange(0, tokens, tile), q, k, v, ends)
    out, log_sum = jax.lax.scan(query_tile, empty, tiles)[1]
    out, log_sum = checkpoint_name((out, log_sum), "attention")  # for trainer.remat=keep_attention
    return out, (q, k, v, ends, out, log_sum)


def _backward(
    kernel: TileKernel, kept: Arrays, d_out: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, ends, out, log_sum = kept
    tile = ends.shape[1]
    tokens = ends.size
    all_keys = k.reshape(tokens, *k.shape[2:])
    all_values = v.reshape(tokens, *v.shape[2:])

    def query_tile(d_keys_values: Arrays, inputs: Arrays) -> tuple[Arrays, jax.Array]:
        start, queries, own_ends = inputs[:3]
        merged = inputs[3:]

        def add_keys(
            totals: Arrays, places: jax.Array, key_ends: jax.Array | None, causal: bool
        ) -> Arrays:
            keys = all_keys.at[places].get(mode="clip")
            values = all_values.at[places].get(mode="clip")
            dq, dk, dv = kernel.backward(queries, keys, values, key_ends, merged, causal=causal)
            return (
                totals[0] + dq,
                totals[1].at[places].add(dk.astype(jnp.float32), mode="drop"),
                totals[2].at[places].add(dv.astype(jnp.float32), mode="drop"),
            )

        def add_unmasked(n: jax.Array, totals: Arrays) -> Arrays:
            return add_keys(totals, path[n], None, causal=False)

        def add_masked(n: jax.Array, totals: Arrays) -> Arrays:
            return add_keys(totals, path[n], path_ends[n], causal=False)

        path, path_ends = _path_to(start, ends)
        path = path.reshape(-1, tile)
        path_ends = path_ends.reshape(-1, tile)
        # Every query sees the path's first tiles, which need no mask. Only some see the next ones.
        seen_by_all = (path_ends[:, -1] >= tile).sum()
        seen_by_any = (path_ends[:, 0] > 0).sum()
        totals: Arrays = (jnp.zeros(queries.shape, jnp.float32), *d_keys_values)
        totals = add_keys(totals, start + jnp.arange(tile), own_ends - start, causal=True)
        totals = jax.lax.fori_loop(0, seen_by_all, add_unmasked, totals)
        totals = jax.lax.fori_loop(seen_by_all, seen_by_any, add_masked, totals)
        return totals[1:], totals[0].astype(q.dtype)

    zeros: Arrays = (jnp.zeros(all_keys.shape, jnp.float32),) * 2
    tiles = (jnp.arange(0, tokens, tile), q, ends, out, log_sum, d_out)
    (dk, dv), dq = jax.lax.scan(query_tile, zeros, tiles)
    return dq, dk.astype(k.dtype).reshape(k.shape), dv.astype(v.dtype).reshape(v.shape), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(
    kernel: TileKernel, q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array
) -> jax.Array:
    return _forward(kernel, q, k, v, ends)[0]


_attend_tiles.defvjp(_forward, _backward)

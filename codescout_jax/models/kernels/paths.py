"""Forest attention from fused kernels that know nothing of trees.

A tile of queries sees two sets of keys: some of its own, and some of the *path* from the root to its first token.
Gathered by depth, that path is an ordinary run of keys of which each query sees a prefix, however its pieces lie in
the row. So a tile costs what it would at the same depth of a plain causal sequence.

No kernel differentiates through its log-sum-exp, so the merge has its own VJP. Given the *merged* output and
log-sum-exp, a FlashAttention backward pass over any subset of the keys gives exactly that subset's share.
"""

from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

Arrays = tuple[jax.Array, ...]


class TileKernel(Protocol):
    """Attention of one tile of queries, q [tile, heads, head_dim], on k and v [keys, kv_heads, head_dim].

    Query i sees key j if i < ends[j], and with `causal` if also j <= i. Without `causal`, ends never rise.
    """

    def forward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, *, causal: bool
    ) -> Arrays:
        """The output, and the natural log-sum-exp [heads, tile]. Keys that no query sees must cost nothing.

        A query that sees nothing gets a finite output and a log-sum-exp too low to count.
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
        """dq, dk and dv for one tile of keys, from (output, log-sum-exp, output's gradient). No ends: all are seen."""


def attend_row(
    kernel: TileKernel, q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, tile: int
) -> jax.Array:
    tiled = (x.reshape(-1, tile, *x.shape[1:]) for x in (q, k, v, ends))
    return _attend_tiles(kernel, *tiled).reshape(q.shape)


def _path_to(start: jax.Array, ends: jax.Array) -> Arrays:
    """The places of a token's ancestors, root first, and their ends counted from it. Filled with (tokens, 0)."""
    ends = ends.reshape(-1)
    places = jnp.arange(len(ends))
    is_ancestor = (places < start) & (start < ends)
    depths = jnp.where(is_ancestor, jnp.cumsum(is_ancestor) - 1, len(ends))
    path = jnp.full_like(places, len(ends)).at[depths].set(places, mode="drop")
    return path, ends.at[path].get(mode="fill", fill_value=0) - jnp.where(
        path < len(ends), start, 0
    )


def _forward(
    kernel: TileKernel, q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array
) -> tuple[jax.Array, Arrays]:  # each [tiles, tile, ...]
    tile, tokens = ends.shape[1], ends.size

    def query_tile(stacks: Arrays, line: Arrays) -> tuple[Arrays, tuple[jax.Array, jax.Array]]:
        start, queries, keys, values, own_ends = line
        _, path_ends = _path_to(start, ends)
        path_keys, path_values = (stack.reshape(tokens, *keys.shape[1:]) for stack in stacks)
        far, far_log_sum = kernel.forward(queries, path_keys, path_values, path_ends, causal=False)
        near, near_log_sum = kernel.forward(queries, keys, values, own_ends - start, causal=True)
        log_sum = jnp.logaddexp(far_log_sum, near_log_sum)
        out = (
            far * jnp.exp(far_log_sum - log_sum).T[..., None]
            + near * jnp.exp(near_log_sum - log_sum).T[..., None]
        )

        # The next tile's path is what stays open of this one, then what stays open of the tile itself.
        is_open = own_ends > start + tile
        depths = jnp.where(is_open, (path_ends > tile).sum() + jnp.cumsum(is_open) - 1, tokens)
        stacks = tuple(
            stack.at[depths].set(new.reshape(tile, -1), mode="drop")
            for stack, new in zip(stacks, (keys, values), strict=True)
        )
        return stacks, (out.astype(q.dtype), log_sum)

    empty: Arrays = (jnp.zeros_like(k).reshape(tokens, -1),) * 2
    lines: Arrays = (jnp.arange(0, tokens, tile), q, k, v, ends)
    out, log_sum = jax.lax.scan(query_tile, empty, lines)[1]
    out, log_sum = checkpoint_name((out, log_sum), "attention")  # for trainer.remat=keep_attention
    return out, (q, k, v, ends, out, log_sum)


def _backward(
    kernel: TileKernel, kept: Arrays, d_out: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, ends, out, log_sum = kept
    tile, tokens = ends.shape[1], ends.size
    all_keys, all_values = (x.reshape(tokens, *x.shape[2:]) for x in (k, v))

    def query_tile(d_keys_values: Arrays, line: Arrays) -> tuple[Arrays, jax.Array]:
        start, queries, own_ends, *merged = line

        def add_keys(
            totals: Arrays, places: jax.Array, key_ends: jax.Array | None, causal: bool
        ) -> Arrays:
            keys, values = (x.at[places].get(mode="clip") for x in (all_keys, all_values))
            dq, dk, dv = kernel.backward(
                queries, keys, values, key_ends, tuple(merged), causal=causal
            )
            return (
                totals[0] + dq,
                totals[1].at[places].add(dk.astype(jnp.float32), mode="drop"),
                totals[2].at[places].add(dv.astype(jnp.float32), mode="drop"),
            )

        path, path_ends = (x.reshape(-1, tile) for x in _path_to(start, ends))
        seen_by_all, seen_by_any = (path_ends[:, -1] >= tile).sum(), (path_ends[:, 0] > 0).sum()
        totals: Arrays = (jnp.zeros(queries.shape, jnp.float32), *d_keys_values)
        totals = add_keys(totals, start + jnp.arange(tile), own_ends - start, True)
        totals = jax.lax.fori_loop(
            0, seen_by_all, lambda n, sums: add_keys(sums, path[n], None, False), totals
        )
        totals = jax.lax.fori_loop(
            seen_by_all,
            seen_by_any,
            lambda n, sums: add_keys(sums, path[n], path_ends[n], False),
            totals,
        )
        return totals[1:], totals[0].astype(q.dtype)

    zeros: Arrays = (jnp.zeros(all_keys.shape, jnp.float32),) * 2
    lines = (jnp.arange(0, tokens, tile), q, ends, out, log_sum, d_out)
    (dk, dv), dq = jax.lax.scan(query_tile, zeros, lines)
    return dq, dk.astype(k.dtype).reshape(k.shape), dv.astype(v.dtype).reshape(v.shape), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(
    kernel: TileKernel, q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array
) -> jax.Array:
    return _forward(kernel, q, k, v, ends)[0]


_attend_tiles.defvjp(_forward, _backward)

"""Attention over a forest of token trees, computed tile by tile.

Tokens lie in depth-first order, so key j is seen by exactly its own subtree: the queries i with
j <= i < ends[j].

    tokens   a b c d e        a-b-c and a-b-d share a trunk; e is a tree of its own
    ends     4 4 3 4 5

Every kernel skips the tiles that hold no visible pair, so a shared prefix is attended once and
packed sequences cost what they would alone. Nothing of size tokens × tokens is ever held.
"""

import jax
import jax.numpy as jnp

from codescout_jax.models.kernels.choose import XLA, Kernels
from codescout_jax.models.sharding import spec


def forest_attention(
    q: jax.Array,  # [rows, tokens, heads, head_dim]
    k: jax.Array,  # [rows, tokens, kv_heads, head_dim]
    v: jax.Array,  # [rows, tokens, kv_heads, head_dim]
    ends: jax.Array,  # [rows, tokens]
    kernels: Kernels = XLA,
) -> jax.Array:
    """Each token attends to itself and its ancestors. The result has the shape of `q`."""

    def attend_own_rows(*arrays: jax.Array) -> jax.Array:
        rows = zip(*arrays, strict=True)
        return jnp.stack([kernels.attend_row(*row, kernels.tile) for row in rows])

    heads = spec("rows", None, "heads_alone")
    return jax.shard_map(
        attend_own_rows,
        in_specs=(heads, heads, heads, spec("rows")),
        out_specs=heads,
        check_vma=False,
    )(q, k, v, ends)

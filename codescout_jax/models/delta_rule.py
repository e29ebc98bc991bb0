"""The gated delta rule, a chunk of tokens at a time (Yang et al., 2024).

Each value head has a state S, [key_dim, value_dim]. For each token in turn:

    S = decay * S
    u = strength * (v - Sᵀk)     what the state lacks of this token's value
    S = S + k uᵀ
    output = Sᵀq

In a chunk, every u follows from one triangular system and the state at the chunk's start. So all
the chunks are prepared at once, and only two small products a chunk are left to do in order.

A token with no strength and a decay of 1 leaves the state alone, which is how chunks are padded.
In the patterns below, h is a key head, g a value head of its group, and i and j are tokens.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.models.mixers import DeltaInputs

EMPTY = 0
"""The slot whose state is that of no tokens. Only padding saves to it."""

_exact = partial(jnp.matmul, precision="highest")


class Writes(NamedTuple):
    """What chunks do to a state. Each array begins [chunks, key_heads]."""

    keys: jax.Array  # [tokens, key_dim]
    values: jax.Array  # [group, tokens, value_dim]: each u, if the state were empty
    overlap: jax.Array  # [group, tokens, key_dim]: times the state, what comes off each u
    fade: jax.Array  # [group, tokens, 1]: the decay from each token to the chunk's end
    decay: jax.Array  # [group, 1, 1]: over the whole chunk


class Reads(NamedTuple):
    """What chunks read. Each array begins [chunks, key_heads]."""

    queries: jax.Array  # [tokens, key_dim]
    scores: jax.Array  # [group, tokens, tokens]: how much of each u a token reads
    decay: jax.Array  # [group, tokens, 1]: from the chunk's start to each token


def prepare(chunks: DeltaInputs, key_dim: int) -> tuple[Writes, Reads]:
    """Each row of `chunks` is one. Its `channels` begin with the `taps - 1` tokens before it."""
    dtype = chunks.channels.dtype
    count, tokens, key_heads, group = chunks.strength.shape
    taps = jnp.unstack(chunks.taps.astype(jnp.float32), axis=-1)
    convolved = sum(chunks.channels[:, at : at + tokens] * tap for at, tap in enumerate(taps))
    q, k, v = jnp.split(jax.nn.silu(convolved), [key_dim, 2 * key_dim], axis=-1)
    q = (_unit(q) * key_dim**-0.5).astype(dtype).swapaxes(1, 2)
    k = _unit(k).astype(dtype).swapaxes(1, 2)
    v = jnp.moveaxis(v.astype(dtype).reshape(count, tokens, key_heads, group, -1), 1, 3)

    strength = jnp.moveaxis(chunks.strength, 1, 3)[..., None]
    log_decay = jnp.cumsum(jnp.moveaxis(chunks.log_decay, 1, 3), axis=-1)[..., None]
    # Masked first, since a later token's decay would overflow.
    between = jnp.exp(jnp.where(jnp.tri(tokens, dtype=bool), log_decay - log_decay.mT, -jnp.inf))

    def decayed_products(x: jax.Array) -> jax.Array:
        return _dot("nhik,nhjk->nhij", x, k)[:, :, None] * between

    solved = _inverse(strength * decayed_products(k)) * strength.mT
    overlap = _dot("nhgij,nhjk->nhgik", (solved * jnp.exp(log_decay.mT)).astype(dtype), k)
    whole = log_decay[..., -1:, :]
    writes = Writes(
        keys=k,
        values=_dot("nhgij,nhgjv->nhgiv", solved.astype(dtype), v),
        overlap=overlap.astype(dtype),
        fade=jnp.exp(whole - log_decay),
        decay=jnp.exp(whole),
    )
    return writes, Reads(q, decayed_products(q).astype(dtype), jnp.exp(log_decay))


def advance(state: jax.Array, writes: Writes) -> jax.Array:
    """From states [..., key_heads, group, key_dim, value_dim] at chunks' starts to their ends."""
    faded = writes.fade * _written(state, writes)
    return writes.decay * state + _dot("...hik,...hgiv->...hgkv", writes.keys, faded)


def read(states: jax.Array, writes: Writes, reads: Reads) -> jax.Array:
    """The outputs [chunks, tokens, key_heads, group, value_dim], given each chunk's first state."""
    earlier = reads.decay * _dot("nhik,nhgkv->nhgiv", reads.queries, states)
    within = _dot("nhgij,nhgjv->nhgiv", reads.scores, _written(states, writes))
    return jnp.moveaxis((earlier + within).astype(reads.queries.dtype), 3, 1)


def walk(
    slots: jax.Array, writes: Writes, load: jax.Array, save: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Take each chunk in turn from the state in its `load` slot, and `save` the result in a slot.

    Returns the slots afterwards, and the state at which each chunk started.
    """

    def step(
        slots: jax.Array, chunk: tuple[Writes, jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        own, source, target = chunk
        # The barrier makes this a copy. A view would have XLA copy all the slots before it writes.
        slots, state = jax.lax.optimization_barrier((slots, slots[source]))
        return slots.at[target].set(advance(state, own)), state

    return jax.lax.scan(step, slots, (writes, load, save))


@jax.custom_vjp
def _inverse(lower: jax.Array) -> jax.Array:
    """The inverse of the identity plus what is below the diagonal of `lower` [..., n, n].

    The inverted blocks on the diagonal double at each step. JAX's own triangular solve hangs when
    several CPU devices call it at once.
    """
    size = lower.shape[-1]
    row, column = np.indices((size, size))
    inverse = jnp.broadcast_to(jnp.eye(size), lower.shape)
    for level in range((size - 1).bit_length()):
        corners = jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0)
        inverse -= _exact(_exact(inverse, corners), inverse) if level else corners
    return inverse


def _inverse_forward(lower: jax.Array) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(lower)
    return inverse, inverse


def _inverse_backward(inverse: jax.Array, d_inverse: jax.Array) -> tuple[jax.Array]:
    return (-jnp.tril(_exact(_exact(inverse.mT, d_inverse), inverse.mT), -1),)


_inverse.defvjp(_inverse_forward, _inverse_backward)


def _written(state: jax.Array, writes: Writes) -> jax.Array:
    """Each token's u."""
    return writes.values - _dot("...hgik,...hgkv->...hgiv", writes.overlap, state)


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


def _dot(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """In the type of `a`, summed in float32."""
    return jnp.einsum(pattern, a, b.astype(a.dtype), preferred_element_type=jnp.float32)

"""The output head, applied to targets only. Logits exist for one chunk of them at a time."""

from functools import partial

import jax
import jax.numpy as jnp

from codescout_jax.models.sharding import constrain, shards, spec

Arrays = tuple[jax.Array, ...]


def target_logprobs(
    hidden: jax.Array,  # [rows, tokens, width]
    head: jax.Array,  # [vocab, width]
    places: jax.Array,  # [rows, targets]
    tokens: jax.Array,  # [rows, targets]
    temperature: float,
) -> tuple[jax.Array, jax.Array]:
    """Each target's log-probability, and the entropy there (without a gradient): [rows, targets].

    `places` says where in its row each target is predicted. -1 pads the end, and gives zeros.
    """
    rows, targets = places.shape
    ways = shards("tokens_alone")
    places, tokens, copy_of = jax.vmap(_distinct)(places, tokens)

    def deal(x: jax.Array) -> jax.Array:
        """Give targets to a row's devices in turn, so that they share its padding evenly."""
        return x.reshape(rows, -1, ways).swapaxes(1, 2)

    def collect(dealt: jax.Array) -> jax.Array:
        """Undo `deal`, and give each repeated target its score."""
        distinct = dealt.swapaxes(1, 2).reshape(rows, targets)
        return jnp.take_along_axis(distinct, copy_of, axis=1)

    def score_own(picked: jax.Array, head: jax.Array, tokens: jax.Array, real: jax.Array) -> Arrays:
        chunk = min(max(real.size // 16, 64), 1024)
        spare = -real.size % chunk
        count = jnp.max(jnp.where(real.ravel(), jnp.arange(real.size) + 1, 0))
        padded = jnp.pad(picked.reshape(real.size, -1), ((0, spare), (0, 0)))
        hidden_chunks = padded.reshape(-1, chunk, picked.shape[-1])
        token_chunks = jnp.pad(tokens.ravel(), (0, spare)).reshape(-1, chunk)
        used = -(-count // chunk)
        scored = _score_chunks(hidden_chunks, head, token_chunks, used, temperature)
        return tuple(jnp.where(real, x.ravel()[: real.size].reshape(real.shape), 0) for x in scored)

    picked = jax.vmap(lambda row, at: row[at])(hidden, deal(jnp.maximum(places, 0)))
    # The cast comes first, so that half as much is gathered.
    head = constrain(head.astype(hidden.dtype), "vocab", "embed")
    dealt = spec("rows", "tokens_alone")
    score = jax.shard_map(
        score_own, in_specs=(dealt, spec(), dealt, dealt), out_specs=dealt, check_vma=False
    )
    logprobs, entropy = score(picked, head, deal(tokens), deal(places >= 0))
    return collect(logprobs), collect(entropy)


def _distinct(places: jax.Array, tokens: jax.Array) -> Arrays:
    """A row's distinct targets, padding last, and which of them each target is. All are [targets].

    The episodes of a group often sample the same token at the same place. It is scored once.
    """
    order = jnp.lexsort((tokens, places, places < 0))
    places = places[order]
    tokens = tokens[order]
    differs = (jnp.diff(places) != 0) | (jnp.diff(tokens) != 0)
    slots = jnp.cumsum(jnp.pad(differs, (1, 0)))
    blank = jnp.zeros_like(places)
    return (
        (blank - 1).at[slots].set(places),
        blank.at[slots].set(tokens),
        blank.at[order].set(slots),
    )


def _logits(hidden: jax.Array, head: jax.Array, temperature: float) -> jax.Array:
    return jnp.einsum("cw,vw->cv", hidden, head, preferred_element_type=jnp.float32) / temperature


def _forward(
    hidden: jax.Array, head: jax.Array, tokens: jax.Array, used: jax.Array, temperature: float
) -> tuple[Arrays, Arrays]:
    def score(i: jax.Array, results: Arrays) -> Arrays:
        logits = _logits(hidden[i], head, temperature)
        log_sum = jax.nn.logsumexp(logits, axis=-1)
        logprob = jnp.take_along_axis(logits, tokens[i][:, None], axis=-1)[:, 0] - log_sum
        entropy = log_sum - (jnp.exp(logits - log_sum[:, None]) * logits).sum(-1)
        updates = zip(results, (logprob, entropy, log_sum), strict=True)
        return tuple(result.at[i].set(new) for result, new in updates)

    zeros: Arrays = (jnp.zeros(tokens.shape, jnp.float32),) * 3
    logprobs, entropy, log_sums = jax.lax.fori_loop(0, used, score, zeros)
    return (logprobs, entropy), (hidden, head, tokens, used, log_sums)


def _backward(
    temperature: float, kept: Arrays, cotangents: Arrays
) -> tuple[jax.Array, jax.Array, None, None]:
    hidden, head, tokens, used, log_sums = kept

    def add(i: jax.Array, gradients: Arrays) -> Arrays:
        d_hidden, d_head = gradients
        probabilities = jnp.exp(_logits(hidden[i], head, temperature) - log_sums[i][:, None])
        scale = cotangents[0][i][:, None] / temperature
        d_logits = (jax.nn.one_hot(tokens[i], len(head)) - probabilities) * scale
        d_logits = d_logits.astype(hidden.dtype)
        d_head += jnp.einsum("cv,cw->vw", d_logits, hidden[i], preferred_element_type=jnp.float32)
        return d_hidden.at[i].set(d_logits @ head), d_head

    zeros: Arrays = (jnp.zeros_like(hidden), jnp.zeros(head.shape, jnp.float32))
    d_hidden, d_head = jax.lax.fori_loop(0, used, add, zeros)
    return d_hidden, d_head.astype(head.dtype), None, None


# Autodiff can't follow a loop that stops after the last chunk in use, so this has its own VJP.
@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _score_chunks(
    hidden: jax.Array,  # [chunks, chunk, width]
    head: jax.Array,  # [vocab, width]
    tokens: jax.Array,  # [chunks, chunk]
    used: jax.Array,  # []: how many chunks hold a target
    temperature: float,
) -> Arrays:
    return _forward(hidden, head, tokens, used, temperature)[0]


_score_chunks.defvjp(_forward, _backward)

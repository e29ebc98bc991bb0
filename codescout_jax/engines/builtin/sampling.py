"""Draw tokens from rows of logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Draws(NamedTuple):
    """How to draw each seat's token. The settings are [rows]."""

    uniform: ArrayLike
    """[seats], in [0, 1). From the request's own generator, so that the batch has no effect."""
    temperature: ArrayLike
    top_k: ArrayLike
    top_p: ArrayLike
    row: ArrayLike | None = None
    """[seats]: the row that each draws from. Without it, each row is a seat."""


def sample(logits: jax.Array, draws: Draws, truncate: bool) -> tuple[jax.Array, jax.Array]:
    """Tokens and their log-probabilities, each [seats], from logits [rows, vocab].

    `truncate` turns on top-k and top-p.
    """
    columns = [jnp.asarray(array)[:, None] for array in draws[:4]]
    uniform, temperature, top_k, top_p = columns
    rows = jnp.arange(len(logits)) if draws.row is None else jnp.asarray(draws.row)
    logprobs = jax.nn.log_softmax(logits / jnp.where(temperature > 0, temperature, 1))
    weights = jnp.exp(logprobs)
    if truncate:
        ranked = jnp.sort(weights, descending=True)
        ranked = jnp.where(jnp.arange(ranked.shape[1]) < top_k, ranked, 0)
        kept = ranked > 0
        mass_before = jnp.cumsum(ranked, axis=1) - ranked
        kept &= mass_before < top_p * ranked.sum(1, keepdims=True)
        lightest_kept = jnp.where(kept, ranked, 1).min(1, keepdims=True)
        weights = jnp.where(weights >= lightest_kept, weights, 0)
    drawn = _inverse_cdf(weights, rows, uniform)
    tokens = jnp.where(temperature[rows, 0] > 0, drawn, logits.argmax(-1)[rows])
    return tokens, logprobs[rows, tokens]


def _inverse_cdf(
    weights: jax.Array, rows: jax.Array, uniform: jax.Array, block: int = 256
) -> jax.Array:
    """Draw from these `rows` of weights, with uniform [seats, 1]: a block, then a token in it.

    That is far cheaper than noise, or a running sum, over the whole vocabulary.
    """
    padded = jnp.pad(weights, ((0, 0), (0, -weights.shape[1] % block)))
    blocks = padded.reshape(len(weights), -1, block)
    totals = blocks.sum(-1)[rows]
    which, rest = _locate(totals, uniform * totals.sum(-1, keepdims=True))
    return which * block + _locate(blocks[rows, which], rest)[0]


def _locate(weights: jax.Array, mass: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The last entry with any weight that starts at or before `mass`, and `mass` less its start."""
    starts = jnp.cumsum(jnp.pad(weights[:, :-1], ((0, 0), (1, 0))), axis=1)
    index = jnp.where((weights > 0) & (starts <= mass), jnp.arange(weights.shape[1]), 0).max(axis=1)
    return index, mass - jnp.take_along_axis(starts, index[:, None], axis=1)

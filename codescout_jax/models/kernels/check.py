"""Compare the fused kernels with dense arithmetic in float32, on the device that will run them."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.choose import XLA, Kernels

logger = logging.getLogger(__name__)

TOLERANCE = 0.05
"""The largest error of a token, relative to its size plus a typical token's.

Rounding to bfloat16 gives about 0.01.
"""

# The depth at which each branch forks, and its length, in tiles. They give a path in pieces, tiles
# of it that all or only some queries see, forks inside a tile, and a second tree. Padding fills
# the rest of four tiles.
_BRANCHES = ((0, 1.3), (1.1, 0.9), (1.6, 0.9), (0.3, 0.4), (0, 0.4))
# Out of 512 rows. Those left over stand for the experts of other devices.
_GROUP_SIZES = (256, 0, 3, 141, 0, 77)

_exact = partial(jnp.einsum, precision="highest")


@cache
def self_check(kernels: Kernels, config: DecoderConfig, dtype: jnp.dtype) -> dict[str, float]:
    """Stop the run if an output or a gradient is wrong, or else return the errors.

    The route for CPUs is not checked, since the tests run it.
    """
    if kernels == XLA:
        return {}
    errors = attention_errors(kernels, config, dtype)
    if config.experts:
        errors |= expert_errors(kernels, config, dtype)
    refuse_wrong(kernels, errors)
    worst = 100 * max(errors.values())
    logger.info("The %s kernels agree with the reference to %.1f%%.", kernels.name, worst)
    return errors


def refuse_wrong(kernels: Kernels, errors: dict[str, float]) -> None:
    """Raise if any of these errors is past the tolerance."""
    # Written with `not`, so that a NaN counts as wrong.
    wrong = [f"{name} by {error:.0%}" for name, error in errors.items() if not error <= TOLERANCE]
    if wrong:
        raise CodeScoutError(
            f"The {kernels.name} kernels differ from the reference on this device: "
            f"{', '.join(wrong)}. Set trainer.kernels=xla to train without them, "
            "and report this with the output of `codescout bench`."
        )


def attention_errors(kernels: Kernels, config: DecoderConfig, dtype: jnp.dtype) -> dict[str, float]:
    """The errors of attention's output and gradients, on a small forest with forks."""
    ends, mask = _branching_forest(kernels.tile)
    kv_heads = min(config.kv_heads, 2)
    heads = kv_heads * config.heads // config.kv_heads
    shapes = [(len(ends), n, config.head_dim) for n in (heads, kv_heads, kv_heads, heads)]
    q, k, v, d_out = normal(dtype, *shapes)
    q *= 2  # This makes attention sharp, so that a few wrong keys show.

    def attend(*inputs: jax.Array) -> jax.Array:
        return kernels.attend_row(*inputs, kernels.tile)

    ours = _results(attend, (q, k, v), ends, d_out)
    exact_inputs = [x.astype(jnp.float32) for x in (q, k, v)]
    dense = _results(_dense_attention, exact_inputs, mask, d_out)
    names = (
        "attention's output",
        "the queries' gradient",
        "the keys' gradient",
        "the values' gradient",
    )
    return dict(zip(names, map(_error, ours, dense), strict=True))


def expert_errors(kernels: Kernels, config: DecoderConfig, dtype: jnp.dtype) -> dict[str, float]:
    """The errors of the grouped product and its gradients, on uneven and empty groups."""
    sizes = np.array(_GROUP_SIZES, np.int32)
    used = sum(_GROUP_SIZES)
    shapes = (
        (512, config.width),
        (len(sizes), config.mlp_width, config.width),
        (512, config.mlp_width),
    )
    x, weights, d_out = normal(dtype, *shapes)
    member = np.eye(len(sizes), dtype=np.float32).repeat(sizes, axis=0)
    out, dx, d_weights = _results(kernels.grouped_product, (x, weights), sizes, d_out)
    inputs = [x[:used].astype(jnp.float32), weights.astype(jnp.float32)]
    dense = _results(partial(_exact, "ni,goi,ng->no"), inputs, member, d_out[:used])
    names = ("the experts' output", "their inputs' gradient", "their weights' gradient")
    return dict(zip(names, map(_error, (out[:used], dx[:used], d_weights), dense), strict=True))


def _branching_forest(tile: int) -> tuple[np.ndarray, np.ndarray]:
    """Its ends [tokens], and its mask [queries, keys], made from the paths and not the ends."""
    tokens = 4 * tile
    ends = np.arange(1, tokens + 1, dtype=np.int32)
    mask = np.eye(tokens, dtype=bool)
    path = np.zeros(0, int)
    used = 0
    for depth, length in _BRANCHES:
        trunk = path[: int(depth * tile)]
        own = slice(used, used + int(length * tile))
        mask[own, trunk] = True
        mask[own, own] = np.tri(own.stop - used, dtype=bool)
        path = np.concatenate([trunk, np.arange(used, own.stop)])
        used = own.stop
        ends[path] = used
    return ends, mask


def _dense_attention(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    @jax.checkpoint  # one head's scores at a time
    def attend(head: jax.Array) -> jax.Array:
        kv_head = head // (q.shape[1] // k.shape[1])
        scores = _exact("qd,kd->qk", q[:, head], k[:, kv_head]) * q.shape[-1] ** -0.5
        return _exact("qk,kd->qd", jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)), v[:, kv_head])

    return jax.lax.map(attend, jnp.arange(q.shape[1])).swapaxes(0, 1)


def normal(dtype: jnp.dtype, *shapes: tuple[int, ...]) -> list[jax.Array]:
    """Random arrays, the same at each call."""
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32), dtype) for shape in shapes]


def with_gradients(function: Callable[..., jax.Array]) -> Callable[..., tuple[jax.Array, ...]]:
    """A program for the output of `function(*inputs, structure)`, then each input's gradient."""

    def run(
        inputs: Sequence[jax.Array], structure: jax.Array, d_out: jax.Array
    ) -> tuple[jax.Array, ...]:
        out, pullback = jax.vjp(lambda *inputs: function(*inputs, structure), *inputs)
        return out, *pullback(d_out.astype(out.dtype))

    return jax.jit(run)


def _results(function: Callable[..., jax.Array], *arguments: Any) -> list[np.ndarray]:
    return [np.asarray(result, np.float32) for result in with_gradients(function)(*arguments)]


def _error(ours: np.ndarray, expected: np.ndarray) -> float:
    difference = np.linalg.norm((ours - expected).reshape(len(ours), -1), axis=1)
    size = np.linalg.norm(expected.reshape(len(expected), -1), axis=1)
    return float((difference / (size + size.mean())).max())

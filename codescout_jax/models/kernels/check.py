"""Compare the fused kernels with dense arithmetic in float32, on the device that will run them."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.choose import XLA, Kernels

logger = logging.getLogger(__name__)

TOLERANCE = 0.05
"""Of the worst token's error, relative to its size plus a typical token's. Rounding to bfloat16 gives about 0.01."""

# (Depth at which it forks, length), in tiles. They give a path in pieces, tiles of it that all or only some queries
# see, forks inside a tile, and a second tree. Padding fills the rest of four tiles.
_BRANCHES = ((0, 1.3), (1.1, 0.9), (1.6, 0.9), (0.3, 0.4), (0, 0.4))
_GROUP_SIZES = (
    256,
    0,
    3,
    141,
    0,
    77,
)  # of 512 rows; those left over stand for other devices' experts

_exact = partial(jnp.einsum, precision="highest")


def self_check(kernels: Kernels, config: DecoderConfig, dtype: jnp.dtype) -> dict[str, float]:
    """Stop the run if an output or a gradient is wrong. Returns the errors; XLA's own route is not checked."""
    if kernels == XLA:
        return {}
    errors = attention_errors(kernels, config, dtype) | (
        expert_errors(kernels, config, dtype) if config.experts else {}
    )
    if wrong := [
        f"{name} by {error:.0%}" for name, error in errors.items() if not error <= TOLERANCE
    ]:
        raise CodeScoutError(
            f"The {kernels.name} kernels differ from the reference on this device: {', '.join(wrong)}. "
            "Set trainer.kernels=xla to train without them, and report this with the output of `codescout doctor`."
        )
    logger.info(
        "The %s kernels agree with the reference to %.1f%%.",
        kernels.name,
        100 * max(errors.values()),
    )
    return errors


def attention_errors(kernels: Kernels, config: DecoderConfig, dtype: jnp.dtype) -> dict[str, float]:
    ends, mask = _branching_forest(kernels.tile)
    kv_heads = min(config.kv_heads, 2)
    heads = kv_heads * config.heads // config.kv_heads
    q, k, v, d_out = _normal(
        dtype, *((len(ends), n, config.head_dim) for n in (heads, kv_heads, kv_heads, heads))
    )
    q *= 2  # sharp attention, in which a few wrong keys show
    ours = _with_gradients(
        lambda *inputs: kernels.attend_row(*inputs, kernels.tile), (q, k, v), ends, d_out
    )
    dense = _with_gradients(
        _dense_attention, [x.astype(jnp.float32) for x in (q, k, v)], mask, d_out
    )
    names = (
        "attention's output",
        "the queries' gradient",
        "the keys' gradient",
        "the values' gradient",
    )
    return dict(zip(names, map(_error, ours, dense), strict=True))


def expert_errors(kernels: Kernels, config: DecoderConfig, dtype: jnp.dtype) -> dict[str, float]:
    sizes, used = np.array(_GROUP_SIZES, np.int32), sum(_GROUP_SIZES)
    shapes = (
        (512, config.width),
        (len(sizes), config.mlp_width, config.width),
        (512, config.mlp_width),
    )
    x, weights, d_out = _normal(dtype, *shapes)
    member = np.eye(len(sizes), dtype=np.float32).repeat(sizes, axis=0)
    out, dx, d_weights = _with_gradients(kernels.grouped_product, (x, weights), sizes, d_out)
    inputs = [x[:used].astype(jnp.float32), weights.astype(jnp.float32)]
    dense = _with_gradients(partial(_exact, "ni,goi,ng->no"), inputs, member, d_out[:used])
    names = ("the experts' output", "their inputs' gradient", "their weights' gradient")
    return dict(zip(names, map(_error, (out[:used], dx[:used], d_weights), dense), strict=True))


def _branching_forest(tile: int) -> tuple[np.ndarray, np.ndarray]:
    """Its ends, and its mask [queries, keys], which is made from the paths and not from the ends."""
    tokens = 4 * tile
    ends, mask = np.arange(1, tokens + 1, dtype=np.int32), np.eye(tokens, dtype=bool)
    path, used = np.zeros(0, int), 0
    for depth, length in _BRANCHES:
        trunk, own = path[: int(depth * tile)], slice(used, used + int(length * tile))
        mask[own, trunk], mask[own, own] = True, np.tri(own.stop - used, dtype=bool)
        path, used = np.concatenate([trunk, np.arange(used, own.stop)]), own.stop
        ends[path] = used
    return ends, mask


def _dense_attention(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    @jax.checkpoint  # one head's scores at a time
    def attend(head: jax.Array) -> jax.Array:
        kv_head = head // (q.shape[1] // k.shape[1])
        scores = _exact("qd,kd->qk", q[:, head], k[:, kv_head]) * q.shape[-1] ** -0.5
        return _exact("qk,kd->qd", jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)), v[:, kv_head])

    return jax.lax.map(attend, jnp.arange(q.shape[1])).swapaxes(0, 1)


def _normal(dtype: jnp.dtype, *shapes: tuple[int, ...]) -> list[jax.Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32), dtype) for shape in shapes]


def _with_gradients(
    function: Callable[..., jax.Array],
    inputs: Sequence[jax.Array],
    structure: np.ndarray,
    d_out: jax.Array,
) -> list[np.ndarray]:
    def run(
        inputs: Sequence[jax.Array], structure: jax.Array, d_out: jax.Array
    ) -> tuple[jax.Array, ...]:
        out, pullback = jax.vjp(lambda *inputs: function(*inputs, structure), *inputs)
        return out, *pullback(d_out.astype(out.dtype))

    return [np.asarray(result, np.float32) for result in jax.jit(run)(inputs, structure, d_out)]


def _error(ours: np.ndarray, expected: np.ndarray) -> float:
    difference, size = (
        np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (ours - expected, expected)
    )
    return float((difference / (size + size.mean())).max())

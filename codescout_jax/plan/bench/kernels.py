"""Cases for one kernel: it is checked against the reference, then timed with its gradient."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.check import (
    attention_errors,
    expert_errors,
    normal,
    refuse_wrong,
    with_gradients,
)
from codescout_jax.models.kernels.choose import Kernels
from codescout_jax.models.kernels.timing import attention_seconds, median_seconds
from codescout_jax.plan.bench.measurement import Measurement


def route_attention(
    route: Kernels, config: DecoderConfig, dtype: jnp.dtype, ends: np.ndarray
) -> Measurement:
    """One layer's attention over a row with these ends [tokens]."""
    errors = attention_errors(route, config, dtype)
    refuse_wrong(route, errors)
    attend = partial(route.attend_row, tile=route.tile)
    return _attention(attend, config, dtype, ends, kernel_error=max(errors.values()))


def stock_attention(config: DecoderConfig, dtype: jnp.dtype, tokens: int) -> Measurement:
    """cuDNN's plain causal attention, which is what a trainer without forests would call."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")

    return _attention(attend, config, dtype, np.full(tokens, tokens, np.int32))


def _attention(
    attend: Callable[..., jax.Array],
    config: DecoderConfig,
    dtype: jnp.dtype,
    ends: np.ndarray,
    **details: float,
) -> Measurement:
    visible_pairs = int((ends - np.arange(len(ends))).sum())
    flops = 12.0 * visible_pairs * config.heads * config.head_dim
    seconds = attention_seconds(attend, config, dtype, ends)
    return Measurement(len(ends), seconds, flops, {**details})


def expert_product(
    route: Kernels, config: DecoderConfig, dtype: jnp.dtype, tokens: int
) -> Measurement:
    """One of the experts' three products, with tokens routed at random."""
    errors = expert_errors(route, config, dtype)
    refuse_wrong(route, errors)
    assert config.experts
    count = config.experts.count
    rows = tokens * config.experts.per_token
    sizes = np.random.default_rng(0).multinomial(rows, np.full(count, 1 / count)).astype(np.int32)
    shapes = (rows, config.width), (count, config.mlp_width, config.width), (rows, config.mlp_width)
    x, weights, d_out = normal(dtype, *shapes)
    program = with_gradients(route.grouped_product)
    seconds = median_seconds(partial(program, (x, weights), jnp.asarray(sizes), d_out))
    flops = 6.0 * rows * config.width * config.mlp_width
    return Measurement(tokens, seconds, flops, {"kernel_error": max(errors.values())})

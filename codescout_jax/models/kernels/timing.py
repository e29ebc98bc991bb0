"""Time kernels on the device at hand, and take the fastest route that is right."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.check import normal, self_check, with_gradients
from codescout_jax.models.kernels.choose import Kernels

logger = logging.getLogger(__name__)

_REPEATS = 5


def fastest_route(
    routes: Sequence[Kernels], config: DecoderConfig, dtype: jnp.dtype, tokens: int
) -> Kernels:
    """Of the routes that pass the self-check, the one with the fastest attention on a row."""
    ends = group_ends(tokens)
    seconds = {}
    for route in routes:
        try:
            self_check(route, config, dtype)
            attend = partial(route.attend_row, tile=route.tile)
            seconds[route] = attention_seconds(attend, config, dtype, ends)
        except (CodeScoutError, jax.errors.JaxRuntimeError) as error:
            logger.warning("The %s route is left out. %.500s", route.name, error)
    if not seconds:
        raise CodeScoutError(
            "No fused route works on this device, for the reasons above. "
            "Set trainer.kernels=xla to train without them."
        )
    times = ", ".join(f"{route.name} {1000 * own:.1f} ms" for route, own in seconds.items())
    logger.info("Attention and its gradient, on a row of %d tokens: %s.", tokens, times)
    return min(seconds, key=seconds.__getitem__)


def group_ends(tokens: int, branches: int = 8) -> np.ndarray:
    """The ends [tokens] of a row with one group: a prompt of about a fifth, then its branches."""
    edges = np.linspace(tokens // 5, tokens, branches + 1).astype(np.int32)
    return np.repeat([tokens, *edges[1:]], np.diff(edges, prepend=0)).astype(np.int32)


def attention_seconds(
    attend: Callable[..., jax.Array], config: DecoderConfig, dtype: jnp.dtype, ends: np.ndarray
) -> float:
    """How long `attend(q, k, v, ends)` and its gradient take, with the model's heads."""
    counts = (config.heads, config.kv_heads, config.kv_heads)
    q, k, v = normal(dtype, *((len(ends), count, config.head_dim) for count in counts))
    return median_seconds(partial(with_gradients(attend), (q, k, v), jnp.asarray(ends), q))


def median_seconds(work: Callable[[], object], repeats: int = _REPEATS) -> float:
    """The median time of a call, after one that compiles."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        jax.block_until_ready(work())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])

"""Choose the kernels for a device."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import jax
import jax.numpy as jnp

from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels import paths, xla

logger = logging.getLogger(__name__)

FUSED_TILE = 2048  # one tile of eight heads fills an H100


@dataclass(frozen=True)
class Kernels:
    """Attention and the experts' product, for one kind of device.

    Each function works on one device's arrays, and has a gradient.
    """

    name: str
    tile: int
    """A row's tokens must be a multiple of this."""
    attend_row: Callable[..., jax.Array]
    """Takes queries [tokens, heads, head_dim], keys and values [tokens, kv_heads, head_dim],
    ends [tokens] and the tile."""
    grouped_product: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    """Inputs [n, in] sorted by group, weights [groups, out, in] and sizes [groups], to [n, out]."""


XLA = Kernels("xla", 128, xla.attend_row, xla.grouped_product)


def choose_kernel(
    setting: Literal["auto", "fused", "xla"],
    device: jax.Device,
    dtype: jnp.dtype,
    config: DecoderConfig,
) -> Kernels:
    """Fused kernels where allowed and possible, or else XLA's. The device need not be attached."""
    obstacle = "trainer.kernels is xla" if setting == "xla" else _obstacle(device, dtype, config)
    if obstacle and setting == "fused":
        raise CodeScoutError(
            f"trainer.kernels=fused can't be used: {obstacle}. Set trainer.kernels=auto."
        )
    if obstacle:
        if device.platform == "cpu":
            level = logging.DEBUG
        elif setting == "xla":
            level = logging.INFO
        else:
            level = logging.WARNING
        logger.log(level, "Using XLA's kernels, since %s.", obstacle)
        return XLA
    kernels = tpu_kernels() if device.platform == "tpu" else hopper_kernels()
    kind = device.device_kind
    logger.info("Using the fused %s kernels, since the device is %s.", kernels.name, kind)
    return kernels


def _obstacle(device: jax.Device, dtype: jnp.dtype, config: DecoderConfig) -> str | None:
    """Why the fused kernels can't be used, or None if they can."""
    kind = device.device_kind
    is_hopper = device.platform == "gpu" and re.search(r"H100|H200|H800", kind)
    is_tpu = device.platform == "tpu" and not re.match(r"TPU v[2-4]", kind)
    if not (is_hopper or is_tpu):
        return f"the fused kernels need an H100, an H200 or a TPU from v5 on, not {kind}"
    if dtype != jnp.bfloat16:
        name = jnp.dtype(dtype).name
        return f"the fused kernels need bfloat16, and model.compute_dtype is {name}"
    if config.head_dim not in ((64, 128) if is_hopper else (128,)):
        return f"there is no fused kernel for heads of width {config.head_dim} on {kind}"
    if config.experts and (config.width % 128 or config.mlp_width % 128):
        return "the fused grouped product needs widths that are multiples of 128"
    return None


@cache
def hopper_kernels() -> Kernels:
    """For the H100 family. Without tokamax this fails, and says how to install it."""
    try:
        from codescout_jax.models.kernels import hopper
    except ImportError as error:
        raise CodeScoutError(
            f"The H100's fused kernels need tokamax, which did not load ({error}). "
            "On Python 3.12 or later, run `pip install 'codescout-jax[cuda]'`; "
            "or set trainer.kernels=xla to train more slowly without it."
        ) from error
    attend_row = partial(paths.attend_row, hopper)
    return Kernels("mosaic-gpu", FUSED_TILE, attend_row, hopper.grouped_product)


@cache
def tpu_kernels() -> Kernels:
    """For TPUs from v5 on."""
    from codescout_jax.models.kernels import tpu

    return Kernels("pallas-tpu", FUSED_TILE, partial(paths.attend_row, tpu), tpu.grouped_product)

"""Choose the kernels for a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels import xla


@dataclass(frozen=True)
class Kernels:
    """Each function works on one device's arrays, and has a gradient."""

    name: str
    tile: int
    """A row's tokens must be a multiple of this."""
    attend_row: Callable[[jax.Array, jax.Array, jax.Array, jax.Array, int], jax.Array]
    """Queries [tokens, heads, head_dim], keys and values [tokens, kv_heads, head_dim], ends [tokens], the tile."""
    grouped_product: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    """Inputs [n, in] sorted by group, weights [groups, out, in] and sizes [groups], to [n, out]."""


XLA = Kernels("xla", 128, xla.attend_row, xla.grouped_product)


def choose_kernel(
    setting: Literal["auto", "fused", "xla"], device: jax.Device, dtype: jnp.dtype, config: DecoderConfig
) -> Kernels:
    if setting == "fused":
        raise CodeScoutError(f"There are no fused kernels for {device.device_kind}. Set trainer.kernels=auto.")
    return XLA

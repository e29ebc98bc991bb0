"""Compare the fused kernels with dense arithmetic, on the device that will run them."""

import jax.numpy as jnp

from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.choose import XLA, Kernels


def self_check(kernels: Kernels, config: DecoderConfig, dtype: jnp.dtype) -> None:
    if kernels != XLA:
        raise NotImplementedError(kernels.name)

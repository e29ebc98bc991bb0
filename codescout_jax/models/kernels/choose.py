"""Which kernels a device can run."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import jax
import jax.numpy as jnp

from codescout_jax.config.training import KernelSetting
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels import paths, xla
from codescout_jax.runtime.accelerators import cuda_generation

logger = logging.getLogger(__name__)

FUSED_TILE = 2048  # one tile of eight heads fills an H100


@dataclass(frozen=True)
class Kernels:
    """One route: attention and the experts' product, for one kind of device.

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
# A GPU waits for the host at each pair of tiles, so there are 64 times fewer pairs.
XLA_ON_GPU = Kernels("xla", 1024, xla.attend_row, xla.blocked_product)


def kernel_routes(
    setting: KernelSetting, device: jax.Device, dtype: jnp.dtype, config: DecoderConfig
) -> tuple[Kernels, ...]:
    """The fused routes that are allowed and possible, or else XLA's.

    They all have one tile, so the choice among them changes no shape. The device need not be
    attached.
    """
    obstacles = _obstacles(device, dtype, config)
    if setting in ("mosaic", "cudnn"):
        obstacles = {setting: obstacles.get(setting, f"{device.device_kind} is not an NVIDIA GPU")}
    possible = [name for name, obstacle in obstacles.items() if not obstacle]
    if possible and setting != "xla":
        return _load(possible)

    # The last route asks the least of a device, so its obstacle says the most.
    obstacle = "trainer.kernels is xla" if setting == "xla" else [*obstacles.values()][-1]
    if setting not in ("auto", "xla"):
        raise CodeScoutError(
            f"trainer.kernels={setting} can't be used: {obstacle}. Set trainer.kernels=auto."
        )
    if device.platform == "cpu":
        level = logging.DEBUG
    elif setting == "xla":
        level = logging.INFO
    else:
        level = logging.WARNING
    logger.log(level, "Using XLA's kernels, since %s.", obstacle)
    return (XLA_ON_GPU if device.platform == "gpu" else XLA,)


def _obstacles(
    device: jax.Device, dtype: jnp.dtype, config: DecoderConfig
) -> dict[str, str | None]:
    """For each fused route of this kind of device, why it can't be used, or None if it can."""
    kind = device.device_kind
    generation = cuda_generation(device)

    def of_model(head_dims: tuple[int, ...] | range, *, has_product: bool) -> str | None:
        if dtype != jnp.bfloat16:
            name = jnp.dtype(dtype).name
            return f"the fused kernels need bfloat16, and model.compute_dtype is {name}"
        if config.head_dim not in head_dims:
            return f"there is no fused kernel for heads of width {config.head_dim} on {kind}"
        if has_product and config.experts and (config.width % 128 or config.mlp_width % 128):
            return "the fused grouped product needs widths that are multiples of 128"
        return None

    too_old = f"the fused kernels need a GPU from the A100 on or a TPU from v5 on, not {kind}"
    if generation is None:
        is_new_tpu = device.platform == "tpu" and not re.match(r"TPU v[2-4]", kind)
        return {"pallas": of_model((128, 256), has_product=True) if is_new_tpu else too_old}
    widest = 256 if generation >= 9 else 128
    not_hopper = f"the Mosaic kernels need an H100 or an H200, not {kind}"
    return {
        "mosaic": of_model((64, 128, 256), has_product=True) if generation == 9 else not_hopper,
        "cudnn": of_model(range(8, widest + 1, 8), has_product=False)
        if generation >= 8
        else too_old,
    }


def _load(names: list[str]) -> tuple[Kernels, ...]:
    if "pallas" in names:
        return (tpu_kernels(),)
    if "mosaic" not in names:
        return (cudnn_kernels(xla.blocked_product),)
    if "cudnn" not in names:
        return (hopper_kernels(),)
    try:
        mosaic = hopper_kernels()
    except CodeScoutError as error:
        logger.warning("%s Until then, cuDNN is the only route.", error)
        return (cudnn_kernels(xla.blocked_product),)
    return mosaic, cudnn_kernels(mosaic.grouped_product)


@cache
def hopper_kernels() -> Kernels:
    """For the H100 family. Without tokamax this fails, and says how to install it."""
    try:
        from codescout_jax.models.kernels import hopper
    except ImportError as error:
        raise CodeScoutError(
            f"The H100's Mosaic kernels need tokamax, which did not load ({error}). "
            "On Python 3.12 or later, run `pip install '.[cuda]'` in the checkout."
        ) from error
    attend_row = partial(paths.attend_row, hopper)
    return Kernels("mosaic-gpu", FUSED_TILE, attend_row, hopper.grouped_product)


@cache
def cudnn_kernels(grouped_product: Callable[..., jax.Array]) -> Kernels:
    """For NVIDIA GPUs from the A100 on. cuDNN gives only the attention."""
    from codescout_jax.models.kernels.cudnn import CudnnTiles

    return Kernels("cudnn", FUSED_TILE, partial(paths.attend_row, CudnnTiles()), grouped_product)


@cache
def tpu_kernels() -> Kernels:
    """For TPUs from v5 on."""
    from codescout_jax.models.kernels import tpu

    return Kernels("pallas-tpu", FUSED_TILE, partial(paths.attend_row, tpu), tpu.grouped_product)

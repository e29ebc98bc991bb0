"""Which cases a device gets. A CPU gets one of each kind, at toy sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from codescout_jax.config.model import ModelSettings
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.choose import kernel_routes
from codescout_jax.models.kernels.timing import group_ends
from codescout_jax.models.load import compute_dtype
from codescout_jax.plan.bench import models
from codescout_jax.plan.bench.kernels import expert_product, route_attention, stock_attention
from codescout_jax.plan.bench.measurement import Measurement
from codescout_jax.plan.bench.sampling import sample
from codescout_jax.plan.bench.updates import UpdateCase

LENGTH = 16_384
_TOY_LENGTH = 256


@dataclass(frozen=True)
class Case:
    """One thing to time."""

    name: str
    measure: Callable[[], Measurement]
    needs_gib: float = 0
    """Of the device's memory, in bfloat16."""
    published: float | None = None
    """Tokens a second in prime-rl's own benchmark, on one H100 at this length."""


def cases_for(device: jax.Device) -> list[Case]:
    """The kernels come first, since every other case rests on them."""
    if device.platform == "cpu":
        kernels = _kernel_cases(device, models.TOY, models.TOY_EXPERTS, _TOY_LENGTH)
        return [*kernels, *_toy_cases()]
    kernels = _kernel_cases(device, models.QWEN3_4B, models.QWEN3_CODER_30B, LENGTH)
    return [*kernels, *full_size_cases()]


def _kernel_cases(
    device: jax.Device, dense: DecoderConfig, mixture: DecoderConfig, length: int
) -> Iterator[Case]:
    dtype = compute_dtype(ModelSettings(path="random"), device)
    routes = kernel_routes("auto", device, dtype, mixture)
    rows = {"chain": np.full(length, length, np.int32), "forest": group_ends(length)}
    for route in routes:
        for shape, ends in rows.items():
            measure = partial(route_attention, route, dense, dtype, ends)
            yield Case(f"attention/{route.name}/{shape}", measure)
    if routes[-1].name == "cudnn":
        yield Case("attention/plain-cudnn/chain", partial(stock_attention, dense, dtype, length))
    # Where there are two routes, they share one product.
    yield Case("experts/product", partial(expert_product, routes[0], mixture, dtype, length), 8)


def full_size_cases() -> list[Case]:
    """Those that run a whole model on an accelerator."""
    small = UpdateCase(models.QWEN3_0_6B, LENGTH)
    large = UpdateCase(models.QWEN3_4B, LENGTH, lora=True)
    mixture = UpdateCase(replace(models.QWEN3_CODER_30B, layers=12), LENGTH, lora=True)
    hybrid = UpdateCase(models.QWEN3_5_4B, LENGTH, lora=True, forest=True)
    sampled = partial(sample, streams=32, prompt_tokens=4096, new_tokens=64)
    return [
        Case("update/Qwen3-4B-lora/rl-chains", large, 20, published=6_229),
        Case("update/Qwen3-4B-lora/rl-forest", replace(large, forest=True), 34),
        Case("update/Qwen3-0.6B/sft-chains", replace(small, sft=True), 16, published=25_500),
        Case("update/Qwen3-0.6B/rl-chains", small, 16, published=11_900),
        Case("update/Qwen3-0.6B/rl-forest", replace(small, forest=True), 24),
        Case("update/Qwen3-30B-A3B-12-layers-lora/rl-chains", mixture, 28),
        Case("sample/Qwen3-0.6B", partial(sampled, models.QWEN3_0_6B), 7),
        Case("sample/Qwen3-4B", partial(sampled, models.QWEN3_4B), 34),
        Case("update/Qwen3.5-4B-lora/rl-forest", hybrid, 44),
        Case("sample/Qwen3.5-4B", partial(sampled, models.QWEN3_5_4B), 34),
    ]


def _toy_cases() -> list[Case]:
    toy = UpdateCase(models.TOY, _TOY_LENGTH)
    mixture = UpdateCase(models.TOY_EXPERTS, _TOY_LENGTH, lora=True)
    sampled = partial(sample, streams=8, prompt_tokens=65, new_tokens=16)
    return [
        Case("update/toy/sft-chains", replace(toy, sft=True)),
        Case("update/toy-lora/rl-forest", replace(toy, lora=True, forest=True)),
        Case("update/toy-experts-lora/rl-chains", mixture),
        Case("sample/toy", partial(sampled, models.TOY)),
        Case("update/toy-hybrid/rl-forest", replace(toy, config=models.TOY_HYBRID, forest=True)),
        Case("sample/toy-hybrid", partial(sampled, models.TOY_HYBRID)),
    ]

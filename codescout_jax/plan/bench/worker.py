"""What runs in the process that holds the device. Each function's result is plain JSON."""

import gc
from functools import cache
from typing import Any

import jax

from codescout_jax.config.model import ModelSettings
from codescout_jax.models.load import compute_dtype
from codescout_jax.plan.bench.cases import Case, cases_for
from codescout_jax.runtime.accelerators import peak_flops


def describe() -> dict[str, Any]:
    """The device, the names of its cases, and why each of the others can't run on it."""
    device = jax.local_devices()[0]
    dtype = compute_dtype(ModelSettings(path="random"), device)
    stats = device.memory_stats()
    gib = stats["bytes_limit"] / 1024**3 if stats else None
    skipped = {}
    for name, case in _cases().items():
        needed = case.needs_gib * dtype.itemsize / 2
        if gib and needed > gib:
            skipped[name] = f"It needs about {needed:.0f} GiB, and the device has {gib:.0f}."
    return {
        "device": device.device_kind,
        "dtype": dtype.name,
        "jax": jax.__version__,
        "names": [name for name in _cases() if name not in skipped],
        "skipped": skipped,
    }


def measure(name: str) -> dict[str, Any]:
    """Run one case."""
    gc.collect()  # The last case's arrays.
    case = _cases()[name]
    measured = case.measure()
    peak = peak_flops(jax.local_devices()[0].device_kind)
    return {
        "tokens_per_second": measured.tokens / measured.seconds,
        "tflops": measured.flops / measured.seconds / 1e12,
        "share_of_peak": measured.flops / measured.seconds / peak if peak else None,
        "published_tokens_per_second": case.published,
        **measured.details,
    }


@cache
def _cases() -> dict[str, Case]:
    return {case.name: case for case in cases_for(jax.local_devices()[0])}

"""What the project knows of each kind of accelerator. Importing this file does not start JAX."""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Accelerator:
    """One model of GPU or TPU. Rates are from its maker's data sheet."""

    kind: str
    """As JAX names it."""
    memory: int
    """Bytes, as CUDA or the TPU compiler counts them."""
    bandwidth: float
    """Of that memory, in bytes a second."""
    capability: tuple[int, int] | None = None
    """CUDA's compute capability."""
    cores: int = 0
    shared_memory: int = 0
    """The most that a block of threads can have, in KiB."""


ACCELERATORS = {
    "t4": Accelerator("Tesla T4", 15_828_320_256, 0.32e12, (7, 5), 40, 64),
    "l4": Accelerator("NVIDIA L4", 23_583_784_960, 0.3e12, (8, 9), 58, 99),
    "a100_40gb": Accelerator("NVIDIA A100-SXM4-40GB", 42_298_834_944, 1.555e12, (8, 0), 108, 163),
    "a100": Accelerator("NVIDIA A100-SXM4-80GB", 85_100_068_864, 2.039e12, (8, 0), 108, 163),
    "h100": Accelerator("NVIDIA H100 80GB HBM3", 84_942_979_072, 3.352e12, (9, 0), 132, 227),
    "h200": Accelerator("NVIDIA H200", 150_109_880_320, 4.8e12, (9, 0), 132, 227),
    "b200": Accelerator("NVIDIA B200", 191_502_876_672, 7.672e12, (10, 0), 148, 227),
    "v6e": Accelerator("TPU v6 lite", 33_550_237_184, 1.64e12),
}
"""By their names in `hardware.device`."""

# Dense FLOP/s, by a pattern for the name. The first that matches counts.
_PEAK_FLOPS = {
    "Tesla T4": 8.1e12,
    "L40S": 362e12,
    "L40": 181e12,
    "L4": 121e12,
    "A100": 312e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "GB200": 2500e12,
    "B200": 2250e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5p?": 459e12,
    "TPU v6e?": 918e12,
}


def peak_flops(kind: str) -> float | None:
    """Of a device that JAX names so: in bfloat16, or on a T4 in float32. None if it is unknown."""
    return next(
        (peak for name, peak in _PEAK_FLOPS.items() if re.search(rf"\b{name}\b", kind)), None
    )


def cuda_generation(device: Any) -> int | None:
    """The major compute capability of an NVIDIA GPU: 7 for a T4, 8 for an A100, 9 for an H100."""
    if device.platform != "gpu":
        return None
    major = device.compute_capability.partition(".")[0]
    return int(major) if major.isdecimal() else None  # AMD's are names, such as gfx942.

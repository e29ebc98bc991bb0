"""How fast an update is, and how much of the devices' peak it uses."""

import numpy as np
from jax.sharding import Mesh

from codescout_jax.episodes.forest import Forest
from codescout_jax.models.config import DecoderConfig

# Dense bfloat16 FLOP/s from the makers' data sheets. The first name that matches counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6": 918e12,
}


def update_flops(config: DecoderConfig, forest: Forest, tokens: int, *, frozen_base: bool) -> float:
    """What the forward and backward passes need, without padding or recomputation."""
    targets = int((forest.targets.place >= 0).sum())
    visible_pairs = int(forest.depths.sum(dtype=np.int64)) + tokens
    products = tokens * config.matmul_weights_per_token + targets * config.vocab_size * config.width
    attention = 2 * visible_pairs * config.layers * config.heads * config.head_dim
    return 2.0 * ((2 if frozen_base else 3) * products + 3 * attention)


def speed_metrics(flops: float, tokens: int, seconds: float, mesh: Mesh) -> dict[str, float]:
    """`speed/utilisation` is there only on devices whose peak is known."""
    metrics = {"speed/tokens_per_second": tokens / seconds, "speed/tflops": flops / seconds / 1e12}
    kind = mesh.devices.flat[0].device_kind
    peak = next((peak for name, peak in PEAK_FLOPS.items() if name in kind), None)
    if peak:
        metrics["speed/utilisation"] = flops / seconds / (peak * mesh.size)
    return metrics

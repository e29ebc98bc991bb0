"""How fast an update is, and how much of the devices' peak it uses."""

import numpy as np
from jax.sharding import Mesh

from codescout_jax.episodes.forest import Forest
from codescout_jax.models.config import DecoderConfig
from codescout_jax.runtime.accelerators import peak_flops


def update_flops(config: DecoderConfig, forest: Forest, tokens: int, *, frozen_base: bool) -> float:
    """`training_flops` of a forest that has `tokens` tokens, padding aside."""
    return training_flops(
        config,
        tokens=tokens,
        targets=int((forest.targets.place >= 0).sum()),
        visible_pairs=int(forest.depths.sum(dtype=np.int64)) + tokens,
        frozen_base=frozen_base,
    )


def training_flops(
    config: DecoderConfig, *, tokens: float, targets: float, visible_pairs: float, frozen_base: bool
) -> float:
    """What the forward and backward passes need, without padding or recomputation."""
    products = tokens * config.matmul_weights_per_token + targets * config.vocab_size * config.width
    attention = 2 * visible_pairs * config.attention_layers * config.heads * config.head_dim
    recurrence = 0.0
    if config.recurrence:  # A token looks its key up in the state, writes to it, and reads it.
        state = (
            config.recurrence.value_heads * config.recurrence.key_dim * config.recurrence.value_dim
        )
        recurrence = 3 * tokens * config.recurrent_layers * state
    return 2.0 * ((2 if frozen_base else 3) * products + 3 * (attention + recurrence))


def speed_metrics(flops: float, tokens: int, seconds: float, mesh: Mesh) -> dict[str, float]:
    """`speed/utilisation` is there only on devices whose peak is known."""
    metrics = {"speed/tokens_per_second": tokens / seconds, "speed/tflops": flops / seconds / 1e12}
    peak = peak_flops(mesh.devices.flat[0].device_kind)
    if peak:
        metrics["speed/utilisation"] = flops / seconds / (peak * mesh.size)
    return metrics

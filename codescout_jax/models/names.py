"""The decoder's weights by name: what kind each is, and its tensors in a Hugging Face file."""

from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np

from codescout_jax.models.config import DecoderConfig

Index = tuple[int, ...]


def layers_of(config: DecoderConfig, name: str) -> dict[Index, int | None]:
    """The number of the layer at each index of a weight's stack. Outside the layers it is None."""
    blocks = range(config.attention_layers)
    period = config.period
    if name.startswith("layers."):
        return {(block,): block * period + period - 1 for block in blocks}
    if name.startswith("recurrent_layers."):
        return {(block, at): block * period + at for block in blocks for at in range(period - 1)}
    return {(): None}


def hf_names(config: DecoderConfig, name: str) -> dict[Index, str]:
    """The tensors in one stacked weight, by their index in the stack.

    `layers.mlp.up_proj.weight` gives {(0,): "model.layers.0.mlp.up_proj.weight", (1,): …}.
    """
    return {
        (*index, *within): hf_name
        for index, layer in layers_of(config, name).items()
        for within, hf_name in hf_names_in_layer(config, name, layer).items()
    }


def hf_names_in_layer(config: DecoderConfig, name: str, layer: int | None) -> dict[Index, str]:
    """The tensors in one layer of a weight: one for each expert, or else just one."""
    if layer is None:
        return {(): name if name.startswith("lm_head") else f"model.{name}"}
    hf_name = f"model.layers.{layer}.{name.partition('.')[2]}"
    if not (config.experts and ".experts." in name):
        return {(): hf_name}
    experts = range(config.experts.count)
    return {(expert,): hf_name.replace(".experts.", f".experts.{expert}.") for expert in experts}


def is_vector(name: str) -> bool:
    """Whether it is a norm, a bias or a rate of decay."""
    return "norm" in name or name.endswith(("bias", "A_log"))


def kept_dtype(name: str, dtype: Any) -> np.dtype:
    """`dtype`, but for rates of decay. Their rounding would grow along a sequence."""
    return np.dtype(np.float32 if name.endswith("A_log") else dtype)

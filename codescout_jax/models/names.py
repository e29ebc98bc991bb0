"""How the decoder's stacked weights map to the tensors of a Hugging Face checkpoint."""

import itertools

from flax import nnx

STACKED = ("layers", "experts")


def hf_names(name: str, parameter: nnx.Param) -> dict[tuple[int, ...], str]:
    """The tensors in one stacked weight, by their index in the stack.

    `layers.mlp.up_proj.weight` gives {(0,): "model.layers.0.mlp.up_proj.weight", (1,): …}.
    """
    axes = zip(parameter.axes, parameter.shape, strict=True)
    sizes = [size for axis, size in axes if axis in STACKED]
    pattern = ".".join(f"{part}.{{}}" if part in STACKED else part for part in name.split("."))
    prefix = "" if name.startswith("lm_head") else "model."
    indices = itertools.product(*map(range, sizes))
    return {index: prefix + pattern.format(*index) for index in indices}

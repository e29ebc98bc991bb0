"""Load Hugging Face safetensors straight into their shards.

Each host reads only the slices that its devices hold.
"""

import zlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from codescout_jax.config.model import ModelSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.names import hf_names
from codescout_jax.models.sharding import check_divisible, sharding
from codescout_jax.models.source import ModelSource
from codescout_jax.models.stored import StoredTensor, open_tensors
from codescout_jax.runtime.accelerators import cuda_generation


def compute_dtype(settings: ModelSettings, device: jax.Device) -> jnp.dtype:
    """`model.compute_dtype`, where `auto` is bfloat16 if the device has it, and else float32.

    A T4 has float16 too, but small gradients would round to zero in it, with no sign of that.
    """
    lacks_bfloat16 = device.platform == "cpu" or cuda_generation(device) in range(8)
    automatic = "float32" if lacks_bfloat16 else "bfloat16"
    return jnp.dtype(automatic if settings.compute_dtype == "auto" else settings.compute_dtype)


def is_trained(name: str, settings: ModelSettings) -> bool:
    """With LoRA, only the adapters are. Without, every weight but frozen embeddings is."""
    if settings.lora:
        return ".lora_" in name
    return not (settings.freeze_embeddings and name in ("embed_tokens.weight", "lm_head.weight"))


def abstract_model(source: ModelSource, mesh: Mesh) -> Decoder:
    """`shaped_model` for a model's files."""
    return shaped_model(source.config, source.settings, mesh)


def shaped_model(
    config: DecoderConfig, settings: ModelSettings, mesh: Mesh, *, frozen: bool = False
) -> Decoder:
    """The model with each weight's shape, type and sharding, and no memory.

    Trained weights are float32. Frozen ones need no such copy, and have the compute type.
    """
    check_divisible(config, mesh)
    if config.experts and settings.lora:
        mlp_targets = {"gate_proj", "up_proj", "down_proj"} & {*settings.lora.targets}
        if mlp_targets:
            names = ", ".join(sorted(mlp_targets))
            raise CodeScoutError(
                f"Experts take no adapters. Remove {names} from model.lora.targets."
            )
    dtype = compute_dtype(settings, mesh.devices.flat[0])
    model = Decoder(config, settings.lora)
    shapes: dict[str, Any] = {
        name: jax.ShapeDtypeStruct(
            weight.shape,
            jnp.float32 if is_trained(name, settings) and not frozen else dtype,
            sharding=sharding(mesh, *weight.axes),
        )
        for name, weight in model.parameters().items()
    }
    return model.with_weights(shapes)


def load_model(source: ModelSource, mesh: Mesh, seed: int = 0, *, frozen: bool = False) -> Decoder:
    """The seed draws new LoRA adapters, which start as no change to the model."""
    model = shaped_model(source.config, source.settings, mesh, frozen=frozen)
    with open_tensors(source) as stored:
        weights: dict[str, jax.Array] = {}
        for name, parameter in model.parameters().items():
            like = parameter.get_value()
            if isinstance(parameter, nnx.LoRAParam):
                read = _new_adapter(name, like.shape, seed).__getitem__
            else:
                read = partial(_read_shard, stored, hf_names(name, parameter), like)
            weights[name] = jax.make_array_from_callback(like.shape, like.sharding, read)
    return model.with_weights(weights)


def _read_shard(
    stored: dict[str, StoredTensor],
    names: dict[tuple[int, ...], str],
    like: jax.ShapeDtypeStruct,
    shard: Any,
) -> np.ndarray:
    """One device's block of a stacked weight, from the tensors that it is stored as."""
    ranges = [range(size)[part] for size, part in zip(like.shape, shard, strict=True)]
    stacked_axes = len(next(iter(names)))
    within = tuple(slice(span.start, span.stop) for span in ranges[stacked_axes:])
    block = np.empty([len(span) for span in ranges], like.dtype)
    for place in np.ndindex(block.shape[:stacked_axes]):
        index = tuple(span[i] for span, i in zip(ranges, place, strict=False))
        block[place] = stored[names[index]].read(within)
    return block


def _new_adapter(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if name.endswith("lora_B"):
        return np.zeros(shape, np.float32)
    bound = shape[-1] ** -0.5
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return random.uniform(-bound, bound, shape).astype(np.float32)

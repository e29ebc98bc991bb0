"""Load Hugging Face safetensors straight into their shards.

Each host reads only the slices that its devices hold.
"""

import logging
import zlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from codescout_jax.config.model import RECURRENT_PROJECTIONS, LoraSettings, ModelSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.names import hf_names, kept_dtype
from codescout_jax.models.sharding import check_divisible, sharding
from codescout_jax.models.source import ModelSource
from codescout_jax.models.stored import StoredTensor, open_tensors
from codescout_jax.runtime.accelerators import cuda_generation

logger = logging.getLogger(__name__)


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
    if settings.lora:
        _check_targets(config, settings.lora)
    dtype = compute_dtype(settings, mesh.devices.flat[0])
    model = Decoder(config, settings.lora)
    shapes: dict[str, Any] = {
        name: jax.ShapeDtypeStruct(
            weight.shape,
            jnp.float32 if is_trained(name, settings) and not frozen else kept_dtype(name, dtype),
            sharding=sharding(mesh, *weight.axes),
        )
        for name, weight in model.parameters().items()
    }
    return model.with_weights(shapes)


def load_model(source: ModelSource, mesh: Mesh, seed: int = 0, *, frozen: bool = False) -> Decoder:
    """The seed draws new LoRA adapters, which start as no change to the model."""
    model = shaped_model(source.config, source.settings, mesh, frozen=frozen)
    if (
        model.lora
        and source.config.recurrence
        and {*model.lora.targets}.isdisjoint(RECURRENT_PROJECTIONS)
    ):
        logger.warning(
            "The delta nets of this model's %d recurrent layers get no adapters. "
            "To train them, add %s to model.lora.targets.",
            source.config.recurrent_layers,
            ", ".join(RECURRENT_PROJECTIONS),
        )
    with open_tensors(source) as stored:
        weights: dict[str, jax.Array] = {}
        for name, parameter in model.parameters().items():
            like = parameter.get_value()
            if isinstance(parameter, nnx.LoRAParam):
                read = _new_adapter(name, like.shape, seed).__getitem__
            else:
                read = partial(_read_shard, stored, hf_names(source.config, name), like)
            weights[name] = jax.make_array_from_callback(like.shape, like.sharding, read)
    return model.with_weights(weights)


def _check_targets(config: DecoderConfig, lora: LoraSettings) -> None:
    targets = set(lora.targets)
    of_mlp = ", ".join(sorted(targets & {"gate_proj", "up_proj", "down_proj"}))
    if config.experts and of_mlp:
        raise CodeScoutError(f"Experts take no adapters. Remove {of_mlp} from model.lora.targets.")
    recurrent = ", ".join(sorted(targets.intersection(RECURRENT_PROJECTIONS)))
    if recurrent and not config.recurrence:
        raise CodeScoutError(
            f"This model has no recurrent layers. Remove {recurrent} from model.lora.targets."
        )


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

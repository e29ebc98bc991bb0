"""The decoder's weights as Hugging Face tensors and files."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from safetensors.numpy import save_file

from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder, Weights
from codescout_jax.models.names import Index, hf_names, hf_names_in_layer, kept_dtype, layers_of
from codescout_jax.models.sharding import spec

SHARD_BYTES = 2 * 1024**3


def hf_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor of a complete checkpoint. A tied head is not among them."""
    return {
        hf_name: parameter.shape[len(index) :]
        for name, parameter in Decoder(config).parameters().items()
        for index, hf_name in hf_names(config, name).items()
    }


def merged_weight(
    model: Decoder, weights: Weights, name: str, layer: Index, dtype: DTypeLike
) -> jax.Array:
    """A new array with one layer of a weight, or all of an unstacked one, its adapter added in."""
    base = name.removesuffix("weight")
    adapter = None
    if f"{base}lora_A" in weights:
        adapter = (weights[f"{base}lora_A"], weights[f"{base}lora_B"])
    scale = model.lora.alpha / model.lora.rank if model.lora else 0.0
    return _merge(weights[name], adapter, layer, scale, kept_dtype(name, dtype))


def layer_copy(weight: jax.Array, layer: Index, dtype: DTypeLike) -> jax.Array:
    """A new array with one layer of a weight, or all of an unstacked one."""
    return _merge(weight, None, layer, 0.0, jnp.dtype(dtype))


@partial(jax.jit, static_argnums=(3, 4))
def _merge(
    weight: jax.Array,
    adapter: tuple[jax.Array, jax.Array] | None,
    layer: Index,
    scale: float,
    dtype: jnp.dtype,
) -> jax.Array:
    if not layer:
        return jnp.array(weight, dtype, copy=True)
    change: jax.Array | int = 0
    if adapter:
        lora_a, lora_b = adapter
        change = scale * jnp.matmul(lora_b[layer], lora_a[layer], precision="highest")
    return (weight[layer] + change).astype(dtype)


def to_host(array: jax.Array) -> np.ndarray:
    """With several hosts this is a collective: all of them call it, in the same order."""
    if not array.is_fully_addressable:
        assert isinstance(array.sharding, NamedSharding)
        array = jax.device_put(array, array.sharding.update(spec=spec()))
    return np.asarray(array)


def hf_tensors(model: Decoder, dtype: DTypeLike) -> Iterator[tuple[str, np.ndarray]]:
    """Adapters are merged. One layer of one weight is on the host at a time, layer by layer."""
    config = model.config
    weights = model.weights()
    slices = [
        (layer, name, index)
        for name in Decoder(config).parameters()
        for index, layer in layers_of(config, name).items()
    ]
    for layer, name, index in sorted(slices, key=lambda own: own[0] or 0):
        tensor = to_host(merged_weight(model, weights, name, index, dtype))
        for within, hf_name in hf_names_in_layer(config, name, layer).items():
            yield hf_name, tensor[within]


class Tensor(Protocol):
    """An array, or what becomes one when it is written."""

    @property
    def nbytes(self) -> int:
        """Its size."""

    def __array__(self) -> np.ndarray: ...


def write_weights(
    tensors: Iterable[tuple[str, Tensor]],
    folder: Path,
    shard_bytes: int = SHARD_BYTES,
    threads: int = 1,
) -> None:
    """Write sharded safetensors and their index. Each thread holds one shard in memory."""
    contents: list[list[str]] = []
    total = 0
    with ThreadPoolExecutor(threads, thread_name_prefix="weights") as pool:
        writes: deque[Future[None]] = deque()
        for shard in _shards(tensors, shard_bytes):
            path = folder / f"{len(contents)}.part"
            contents.append(list(shard))
            total += sum(tensor.nbytes for tensor in shard.values())
            writes.append(pool.submit(_write_shard, shard, path))
            if len(writes) == threads:
                writes.popleft().result()
        for write in writes:
            write.result()

    if len(contents) == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file_name = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / f"{number}.part").rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    held = 0
    for name, tensor in tensors:
        if shard and held + tensor.nbytes > limit:
            yield shard
            shard = {}
            held = 0
        shard[name] = tensor
        held += tensor.nbytes
    yield shard


def _write_shard(shard: dict[str, Tensor], path: Path) -> None:
    """It empties the shard, to free the memory."""
    arrays = {name: np.ascontiguousarray(shard.pop(name)) for name in list(shard)}
    save_file(arrays, path, metadata={"format": "pt"})

"""A copy of the weights in the host's memory, taken as fast as the devices can give it.

The trainer stands still only for this. Joining the devices' pieces is left to whoever writes them.
"""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import DTypeLike

from codescout_jax.models.decoder import Decoder
from codescout_jax.models.names import hf_names_in_layer, layers_of
from codescout_jax.models.save import merged_weight

Piece = tuple[tuple[slice, ...], np.ndarray]
"""Where a device's part of an array lies, and its values."""


@dataclass(frozen=True)
class HostTensor:
    """A tensor in pieces. `np.asarray` joins them."""

    shape: tuple[int, ...]
    pieces: list[Piece]

    @property
    def nbytes(self) -> int:
        """As an array's."""
        return math.prod(self.shape) * self.pieces[0][1].itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        first = self.pieces[0][1]
        if len(self.pieces) == 1:
            return first
        whole = np.empty(self.shape, first.dtype)
        for place, values in self.pieces:
            whole[place] = values
        return whole

    def __getitem__(self, index: int) -> "HostTensor":
        """One entry of the first axis, such as one expert."""
        pieces = []
        for place, values in self.pieces:
            held = range(self.shape[0])[place[0]]
            if index in held:
                pieces.append((place[1:], values[index - held.start]))
        return HostTensor(self.shape[1:], pieces)


def host_tensors(model: Decoder, dtype: DTypeLike) -> list[tuple[str, HostTensor]]:
    """The tensors of `hf_tensors`, all at once. This host's devices must hold the whole model."""
    weights = model.weights()
    tensors = []
    for name in Decoder(model.config).parameters():
        layers = layers_of(model.config, name)
        # One weight at a time, since these copies take room on the devices.
        copies = [merged_weight(model, weights, name, index, dtype) for index in layers]
        for layer, tensor in zip(layers.values(), _fetch(copies), strict=True):
            for expert, hf_name in hf_names_in_layer(model.config, name, layer).items():
                tensors.append((hf_name, tensor[expert[0]] if expert else tensor))
    return tensors


def _fetch(arrays: list[jax.Array]) -> list[HostTensor]:
    distinct = [
        [shard for shard in array.addressable_shards if shard.replica_id == 0] for array in arrays
    ]
    # In one call, so that all the transfers start before the first is awaited.
    values = jax.device_get([[shard.data for shard in shards] for shards in distinct])
    return [
        HostTensor(array.shape, list(zip((shard.index for shard in shards), own, strict=True)))
        for array, shards, own in zip(arrays, distinct, values, strict=True)
    ]

"""The decoder run over a paged KV cache.

One layer is compiled and called for each in turn: scanning the stack would copy every weight at
every token. The host waits for the devices once a token, to learn which was drawn.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from codescout_jax.config.model import LoraSettings, MeshSettings
from codescout_jax.engines.builtin.attention import (
    Cache,
    Mixture,
    PagedAttention,
    Slots,
    choose_attention,
    empty_mixture,
    finish,
    page_size,
)
from codescout_jax.engines.builtin.sampling import Draws, sample
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder, Layer, Rotation, Weights, rotation_at
from codescout_jax.models.save import layer_copy
from codescout_jax.models.sharding import make_mesh, sharding, shards, spec

_BY_HEAD = spec(None, None, "heads")
_MIXTURE = spec(None, "heads")


def sampler_mesh(config: DecoderConfig, devices: Sequence[jax.Device]) -> Mesh:
    """Tensor parallel, over as many of the devices as the model divides among."""
    inner = config.experts.count if config.experts else config.mlp_width
    ways = math.gcd(len(devices), config.kv_heads, config.vocab_size, inner)
    return make_mesh(MeshSettings(tensor=ways), devices[:ways])


class DecodeStep:
    """The compiled programs of the sampler. They hold no arrays. Call them under `jax.set_mesh`."""

    def __init__(self, shapes: Decoder, attention: PagedAttention) -> None:
        self._shapes = shapes
        self._attention = attention
        self.embed = jax.jit(self._embed)
        self.begin_layer = jax.jit(self._begin_layer, donate_argnames="cache")
        self.add_pass = jax.jit(self._add_pass, donate_argnames="before")
        self.end_layer = jax.jit(self._end_layer, donate_argnames="x")
        self.sample = jax.jit(self._sample, static_argnames="truncate")

    def _embed(self, unstacked: Weights, tokens: jax.Array, slots: Slots) -> tuple[Any, Rotation]:
        x = unstacked["embed_tokens.weight"][tokens]
        return x, rotation_at(self._shapes.config, slots.position)

    def _begin_layer(
        self, weights: Weights, cache: Cache, x: jax.Array, rotation: Rotation, slots: Slots
    ) -> tuple[jax.Array, Cache, Mixture]:
        """The queries, the cache with the new keys and values, and a start for attention."""
        q, k, v = self._layer(weights).before_attention(x, rotation)
        by_cache = spec(*self._attention.cache_axes)
        write = jax.shard_map(
            self._attention.write,
            in_specs=(by_cache, _BY_HEAD, _BY_HEAD, spec()),
            out_specs=by_cache,
            check_vma=False,
        )
        mixture = jax.lax.with_sharding_constraint(empty_mixture(q, k.shape[2]), _MIXTURE)
        return q, write(cache, k, v, slots), mixture

    def _add_pass(
        self, q: jax.Array, cache: Cache, slots: Slots, work: Any, before: Mixture
    ) -> Mixture:
        attend = jax.shard_map(
            self._attention.attend,
            in_specs=(_BY_HEAD, spec(*self._attention.cache_axes), spec(), spec(), _MIXTURE),
            out_specs=_MIXTURE,
            check_vma=False,
        )
        return attend(q, cache, slots, work, before)

    def _end_layer(
        self, weights: Weights, x: jax.Array, q: jax.Array, mixture: Mixture
    ) -> jax.Array:
        return self._layer(weights).after_attention(x, finish(mixture, q))

    def _sample(
        self, unstacked: Weights, x: jax.Array, draws: Draws, truncate: bool
    ) -> tuple[jax.Array, jax.Array]:
        model = self._holding(unstacked)
        hidden = model.norm(x[:, 0])
        logits = jnp.einsum("rw,vw->rv", hidden, model.head, preferred_element_type=jnp.float32)
        return sample(logits, draws, truncate)

    def _layer(self, weights: Weights) -> Layer:
        return self._holding(jax.tree.map(_flipped, weights)).layers

    def _holding(self, weights: Weights) -> Decoder:
        return self._shapes.with_weights(self._shapes.weights() | weights)


class PagedDecoder:
    """The sampler's own copy of the weights, its KV cache, and the programs that use them."""

    def __init__(
        self,
        config: DecoderConfig,
        lora: LoraSettings | None,
        mesh: Mesh,
        dtype: jnp.dtype,
        pages: int,
    ) -> None:
        device = mesh.devices.flat[0]
        self._shapes = Decoder(config, lora)
        self._mesh = mesh
        self._dtype = dtype
        self._page_size = page_size(device)
        self._attention = choose_attention(config, device, dtype, shards("heads", mesh))
        self.programs = DecodeStep(self._shapes, self._attention)

        placement = sharding(mesh, *self._attention.cache_axes)
        shapes = self._attention.cache_shapes(config, pages)
        self._caches: list[Cache] = [
            tuple(jnp.zeros(shape, dtype, device=placement) for shape in shapes)
            for _ in range(config.layers)
        ]
        self._layers: list[Weights] = [{} for _ in range(config.layers)]
        self._unstacked: Weights = {}  # The embeddings, the final norm and the head.

    def load(self, model: Decoder) -> None:
        """Take a copy of the weights. Under adapters the rest is frozen, and is copied only once.

        Adapters stay apart, as in the trainer: added to bfloat16, most of a small one rounds away.
        """
        has_frozen_base = bool(self._shapes.lora and self._unstacked)
        weights = model.weights()
        for name, parameter in self._shapes.parameters().items():
            if has_frozen_base and ".lora_" not in name:
                continue
            stacked = parameter.axes[0] == "layers"
            axes = parameter.axes[1:] if stacked else parameter.axes
            placement = sharding(self._mesh, *axes)
            homes = enumerate(self._layers) if stacked else [(None, self._unstacked)]
            for layer, home in homes:
                home.pop(name, None)  # The old copy is dropped first, to make room.
                weight = jax.device_put(layer_copy(weights[name], layer, self._dtype), placement)
                home[name] = _flipped(weight) if stacked else weight
        jax.block_until_ready((self._layers, self._unstacked))

    def read(self, tokens: np.ndarray, positions: np.ndarray, tables: np.ndarray) -> jax.Array:
        """Put tokens in the cache, and return the last layer's output for each.

        `tokens` and `positions` are [rows, width], and `tables` is [rows, pages]. A row sees what
        earlier rows of the same batch wrote.
        """
        column, offset = np.divmod(positions, self._page_size)
        slots = Slots(positions, np.take_along_axis(tables, column, axis=1), offset)
        passes = self._attention.passes(positions, tables)
        # These reach the devices once, and not once a layer.
        slots, passes = jax.device_put((slots, passes), sharding(self._mesh))

        programs = self.programs
        with jax.set_mesh(self._mesh):
            x, rotation = programs.embed(self._unstacked, tokens, slots)
            for index, weights in enumerate(self._layers):
                q, cache, mixture = programs.begin_layer(
                    weights, self._caches[index], x, rotation, slots
                )
                self._caches[index] = cache
                for work in passes:
                    mixture = programs.add_pass(q, cache, slots, work, mixture)
                x = programs.end_layer(weights, x, q, mixture)
        return x

    def decode(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        tables: np.ndarray,
        draws: Draws,
        truncate: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """`read` tokens [rows, 1], and return the next ones and their log-probabilities, [rows]."""
        x = self.read(tokens, positions, tables)
        with jax.set_mesh(self._mesh):
            drawn = self.programs.sample(self._unstacked, x, draws, truncate=truncate)
        return jax.device_get(drawn)


def _flipped(weight: jax.Array) -> jax.Array:
    """Layers keep matrices as [in, out], which a CPU multiplies by a few rows much faster."""
    return weight.T if weight.ndim == 2 else weight

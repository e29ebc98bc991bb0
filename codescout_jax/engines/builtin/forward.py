"""The decoder run over a paged KV cache.

One layer is compiled and called for each in turn: scanning the stack would copy every weight at
every token. The host waits for the devices once a token, to learn which was drawn.
"""

import math
from collections.abc import Sequence
from functools import partial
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
)
from codescout_jax.engines.builtin.sampling import Draws, sample
from codescout_jax.engines.builtin.states import Hops, States, recur, slot_count, state_shapes
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder, Weights
from codescout_jax.models.mixers import DeltaInputs, Rotation, rotation_at
from codescout_jax.models.names import kept_dtype, layers_of
from codescout_jax.models.products import product
from codescout_jax.models.save import layer_copy
from codescout_jax.models.sharding import make_mesh, sharding, shards, spec

_BY_HEAD = spec(None, None, "heads")
_MIXTURE = spec(None, "heads")
_STATES = spec(None, "heads")


def sampler_mesh(config: DecoderConfig, devices: Sequence[jax.Device]) -> Mesh:
    """Tensor parallel, over as many of the devices as the model divides among."""
    inner = config.experts.count if config.experts else config.mlp_width
    shared = config.experts.shared_width if config.experts else 0
    key_heads = config.recurrence.key_heads if config.recurrence else 0
    ways = math.gcd(len(devices), config.kv_heads, config.vocab_size, inner, shared, key_heads)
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
        self.recurrent_layer = jax.jit(self._recurrent_layer, donate_argnames=("states", "x"))
        self.sample = jax.jit(self._sample, static_argnames="truncate")

    def _embed(self, unstacked: Weights, tokens: jax.Array, slots: Slots) -> tuple[Any, Rotation]:
        x = unstacked["embed_tokens.weight"][tokens]
        return x, rotation_at(self._shapes.config, slots.position)

    def _begin_layer(
        self, weights: Weights, cache: Cache, x: jax.Array, rotation: Rotation, slots: Slots
    ) -> tuple[jax.Array, jax.Array | None, Cache, Mixture]:
        """The queries, any gate, the cache with the new keys and values, and attention's start."""
        layer = self._holding(weights).layers
        (q, k, v), gate = layer.self_attn.inputs(layer.input_layernorm(x), rotation)
        if slots.row is not None:
            k = k[slots.row]
            v = v[slots.row]
        by_cache = spec(*self._attention.cache_axes)
        write = jax.shard_map(
            self._attention.write,
            in_specs=(by_cache, _BY_HEAD, _BY_HEAD, spec()),
            out_specs=by_cache,
            check_vma=False,
        )
        mixture = jax.lax.with_sharding_constraint(empty_mixture(q, k.shape[2]), _MIXTURE)
        return q, gate, write(cache, k, v, slots), mixture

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
        self, weights: Weights, x: jax.Array, q: jax.Array, gate: jax.Array | None, mixture: Mixture
    ) -> jax.Array:
        layer = self._holding(weights).layers
        return layer.finish(x, layer.self_attn.output(finish(mixture, q), gate))

    def _recurrent_layer(
        self, weights: Weights, states: States, x: jax.Array, hops: Hops
    ) -> tuple[jax.Array, States]:
        layer = self._holding(weights).recurrent_layers
        inputs, gate = layer.linear_attn.inputs(layer.input_layernorm(x))
        # Fused with the convolution, the regrouping by head fails in XLA's GPU compiler.
        inputs = jax.lax.optimization_barrier(inputs)
        specs: Any = (_BY_HEAD, _BY_HEAD, _BY_HEAD, spec("heads"))
        mixed, states = jax.shard_map(
            recur,
            in_specs=(DeltaInputs(*specs), _STATES, spec()),
            out_specs=(_BY_HEAD, _STATES),
            check_vma=False,
        )(inputs, states, hops)
        return layer.finish(x, layer.linear_attn.output(mixed, gate)), states

    def _sample(
        self, unstacked: Weights, x: jax.Array, draws: Draws, truncate: bool
    ) -> tuple[jax.Array, jax.Array]:
        model = self._holding(unstacked)
        logits = product(model.norm(x), model.head, jnp.float32)[:, 0]
        return sample(logits, draws, truncate)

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
        max_batch: int,
    ) -> None:
        device = mesh.devices.flat[0]
        self._shapes = Decoder(config, lora)
        self._mesh = mesh
        self._dtype = dtype
        self._attention = choose_attention(config, device, dtype, shards("heads", mesh))
        self.shares_reads = self._attention.shares_reads
        self.programs = DecodeStep(self._shapes, self._attention)

        self._pages = pages
        self._caches = self._empty_caches()
        self._states: dict[int, States] = {}
        if config.recurrence:
            empty = partial(jnp.zeros_like, device=sharding(mesh, None, "heads"))
            like = state_shapes(config.recurrence, slot_count(max_batch), dtype)
            for layer in set(range(config.layers)) - self._caches.keys():
                self._states[layer] = jax.tree.map(empty, like)
        self._layers: list[Weights] = [{} for _ in range(config.layers)]
        self._unstacked: Weights = {}  # The embeddings, the final norm and the head.

    def _empty_caches(self) -> dict[int, Cache]:
        config = self._shapes.config
        placement = sharding(self._mesh, *self._attention.cache_axes)
        shapes = self._attention.cache_shapes(config, self._pages)
        return {
            layer: tuple(jnp.zeros(shape, self._dtype, device=placement) for shape in shapes)
            for layer in range(config.period - 1, config.layers, config.period)
        }

    def free_cache(self) -> None:
        """Give up the KV cache's memory. The next `read` starts an empty one."""
        self._caches = {}

    def load(self, model: Decoder) -> None:
        """Take a copy of the weights. Under adapters the rest is frozen, and is copied only once.

        Adapters stay apart, as in the trainer: added to bfloat16, most of a small one rounds away.
        """
        has_frozen_base = bool(self._shapes.lora and self._unstacked)
        weights = model.weights()
        for name, parameter in self._shapes.parameters().items():
            if has_frozen_base and ".lora_" not in name:
                continue
            dtype = kept_dtype(name, self._dtype)
            for index, layer in layers_of(self._shapes.config, name).items():
                placement = sharding(self._mesh, *parameter.axes[len(index) :])
                home = self._unstacked if layer is None else self._layers[layer]
                home.pop(name, None)  # The old copy is dropped first, to make room.
                home[name] = jax.device_put(layer_copy(weights[name], index, dtype), placement)
        jax.block_until_ready((self._layers, self._unstacked))

    def read(
        self, tokens: np.ndarray, slots: Slots, tables: np.ndarray, hops: Hops | None
    ) -> jax.Array:
        """Put tokens in the cache, and return the last layer's output for each.

        `tokens` is [rows, width], and `tables` is [rows, pages]. A row sees what
        earlier rows of the same batch wrote.
        """
        self._caches = self._caches or self._empty_caches()
        passes = self._attention.passes(slots.position, tables)
        # These reach the devices once, and not once a layer.
        slots, passes, hops = jax.device_put((slots, passes, hops), sharding(self._mesh))

        programs = self.programs
        with jax.set_mesh(self._mesh):
            x, rotation = programs.embed(self._unstacked, tokens, slots)
            for index, weights in enumerate(self._layers):
                if index in self._states:
                    states = self._states[index]
                    x, self._states[index] = programs.recurrent_layer(weights, states, x, hops)
                    continue
                q, gate, cache, mixture = programs.begin_layer(
                    weights, self._caches[index], x, rotation, slots
                )
                self._caches[index] = cache
                for work in passes:
                    mixture = programs.add_pass(q, cache, slots, work, mixture)
                x = programs.end_layer(weights, x, q, gate, mixture)
        return x

    def draw(self, x: jax.Array, draws: Draws, truncate: bool) -> tuple[np.ndarray, np.ndarray]:
        """After `read` of tokens [rows, 1]: the next ones and their log-probabilities, [seats]."""
        with jax.set_mesh(self._mesh):
            drawn = self.programs.sample(self._unstacked, x, draws, truncate=truncate)
        return jax.device_get(drawn)

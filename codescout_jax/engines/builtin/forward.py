"""The decoder run over a paged KV cache.

A batch is [rows, 1] when decoding and [rows, page] when reading prompts; each row has its own page
table. Attention loops over as many pages as the longest row has, so no shape depends on a length.
One layer is compiled and called for each in turn: scanning the stack would copy every weight at
every token.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from codescout_jax.config.model import MeshSettings
from codescout_jax.engines.builtin.sampling import Draws, sample
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder, Rotation, Weights, rotation_at
from codescout_jax.models.save import merged_weight
from codescout_jax.models.sharding import make_mesh, sharding

Cache = tuple[jax.Array, jax.Array]
"""One layer's keys and values, [kv_heads, pages, page, head_dim]."""

PAGES_A_PASS = 8


def sampler_mesh(config: DecoderConfig, devices: Sequence[jax.Device]) -> Mesh:
    """Tensor parallel, over as many of the devices as the model divides among."""
    inner = config.experts.count if config.experts else config.mlp_width
    ways = math.gcd(len(devices), config.kv_heads, config.vocab_size, inner)
    return make_mesh(MeshSettings(tensor=ways), devices[:ways])


class PagedDecoder:
    """The sampler's own copy of the weights, its KV cache, and the programs that use them."""

    def __init__(
        self, config: DecoderConfig, mesh: Mesh, dtype: jnp.dtype, pages: int, page_size: int
    ) -> None:
        self._shapes = Decoder(config)
        self._mesh = mesh
        self._dtype = dtype
        shape = (config.kv_heads, pages, page_size, config.head_dim)
        zeros = partial(jnp.zeros, shape, dtype, device=sharding(mesh, "heads"))
        self._caches = [(zeros(), zeros()) for _ in range(config.layers)]
        self._layers: list[Weights] = []
        self._unstacked: Weights = {}  # The embeddings, the final norm and the head.
        self._embed = jax.jit(self._embed_tokens)
        self._apply_layer = jax.jit(self._run_layer, donate_argnames=("cache", "x"))
        self._sample = jax.jit(self._sample_next, static_argnames="truncate")

    def load(self, model: Decoder) -> None:
        """Take a copy of the weights, adapters merged."""
        # The old copy is dropped first, to make room.
        self._layers = [{} for _ in self._caches]
        self._unstacked = {}
        weights = model.weights()
        for name, parameter in self._shapes.parameters().items():
            stacked = parameter.axes[0] == "layers"
            axes = parameter.axes[1:] if stacked else parameter.axes
            placement = sharding(self._mesh, *axes)
            homes = enumerate(self._layers) if stacked else [(None, self._unstacked)]
            for layer, home in homes:
                weight = merged_weight(model, weights, name, layer, self._dtype)
                weight = jax.device_put(weight, placement)
                home[name] = _flipped(weight) if stacked else weight
        jax.block_until_ready((self._layers, self._unstacked))

    def read(self, tokens: np.ndarray, positions: np.ndarray, tables: np.ndarray) -> jax.Array:
        """Put tokens in the cache, and return the last layer's output for each.

        `tokens` and `positions` are [rows, width], and `tables` is [rows, pages]. A row sees what
        earlier rows of the same batch wrote.
        """
        with jax.set_mesh(self._mesh):
            x, rotation, *where = self._embed(self._unstacked, tokens, positions, tables)
            for index, layer in enumerate(self._layers):
                x, self._caches[index] = self._apply_layer(
                    layer, self._caches[index], x, rotation, *where
                )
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
            return jax.device_get(self._sample(self._unstacked, x, draws, truncate=truncate))

    def _holding(self, weights: Weights) -> Decoder:
        return self._shapes.with_weights(self._shapes.weights() | weights)

    def _embed_tokens(
        self, unstacked: Weights, tokens: jax.Array, positions: jax.Array, tables: jax.Array
    ) -> Any:
        x = unstacked["embed_tokens.weight"][tokens]
        rotation = rotation_at(self._shapes.config, positions)
        # The tables pass through, so that they reach the devices once and not once a layer.
        return x, rotation, positions, tables

    def _run_layer(
        self,
        weights: Weights,
        cache: Cache,
        x: jax.Array,
        rotation: Rotation,
        positions: jax.Array,
        tables: jax.Array,
    ) -> tuple[jax.Array, Cache]:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            nonlocal cache
            column, slot = jnp.divmod(positions, cache[0].shape[2])
            kv_head = jnp.arange(k.shape[2])
            page = jnp.take_along_axis(tables, column, axis=1)
            at = (kv_head, page[..., None], slot[..., None])
            cache = cache[0].at[at].set(k), cache[1].at[at].set(v)
            return _paged_attention(q, cache, positions, tables)

        layer = self._holding(jax.tree.map(_flipped, weights)).layers
        x = layer(x, rotation, attend)
        return x, cache

    def _sample_next(
        self, unstacked: Weights, x: jax.Array, draws: Draws, truncate: bool
    ) -> tuple[jax.Array, jax.Array]:
        model = self._holding(unstacked)
        hidden = model.norm(x[:, 0])
        logits = jnp.einsum("rw,vw->rv", hidden, model.head, preferred_element_type=jnp.float32)
        return sample(logits, draws, truncate)


def _flipped(weight: jax.Array) -> jax.Array:
    """Layers keep matrices as [in, out], which a CPU multiplies by a few rows much faster."""
    return weight.T if weight.ndim == 2 else weight


def _paged_attention(
    q: jax.Array,  # [rows, width, heads, head_dim]
    cache: Cache,
    positions: jax.Array,  # [rows, width]
    tables: jax.Array,  # [rows, a multiple of PAGES_A_PASS]
) -> jax.Array:
    rows, width, _, head_dim = q.shape
    kv_heads, _, page_size, _ = cache[0].shape
    span = PAGES_A_PASS * page_size
    queries = jnp.moveaxis(q.reshape(rows, width, kv_heads, -1, head_dim), 2, 0)
    queries = queries.reshape(kv_heads, rows, -1, head_dim)
    query_positions = jnp.repeat(positions, queries.shape[2] // width, axis=1)[..., None]
    dot = partial(jnp.einsum, preferred_element_type=jnp.float32)

    def add_pages(n: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, peak, total = state
        pages = jax.lax.dynamic_slice_in_dim(tables, n * PAGES_A_PASS, PAGES_A_PASS, axis=1)
        at = (jnp.arange(kv_heads)[:, None, None], pages)
        k = cache[0][at].reshape(kv_heads, rows, span, head_dim)
        v = cache[1][at].reshape(kv_heads, rows, span, head_dim)
        visible = n * span + jnp.arange(span) <= query_positions
        scores = jnp.where(visible, dot("hrqd,hrkd->hrqk", queries, k) * head_dim**-0.5, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        fade = jnp.exp(peak - new_peak)
        out = out * fade + dot("hrqk,hrkd->hrqd", weights.astype(v.dtype), v)
        return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

    zeros = jnp.zeros((*queries.shape[:3], 1), jnp.float32)
    start = jnp.zeros(queries.shape, jnp.float32), zeros - jnp.inf, zeros
    out, _, total = jax.lax.fori_loop(0, positions.max() // span + 1, add_pages, start)
    mixed = (out / total).reshape(kv_heads, rows, width, -1)
    return jnp.moveaxis(mixed, 0, 2).reshape(q.shape).astype(q.dtype)

"""What the built-in engine holds on a device, and how large a KV cache that leaves room for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import psutil

from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.model import LoraSettings
from codescout_jax.engines.builtin.attention import PAGES_A_BLOCK, page_size
from codescout_jax.engines.builtin.forward import sampler_mesh
from codescout_jax.engines.builtin.states import slot_count, state_shapes
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.sharding import sharding, shards

_HEADROOM = 0.05  # Of a device's memory, for gaps between the arrays.


@dataclass(frozen=True)
class Footprint:
    """The engine's bytes on each of its devices."""

    weights: int
    temporaries: int
    """An upper estimate, for its largest program."""
    a_token: int
    """Of the cache."""
    states: int = 0
    """Of the recurrent layers."""

    @classmethod
    def of(
        cls,
        config: DecoderConfig,
        lora: LoraSettings | None,
        devices: Sequence[jax.Device],
        dtype: jnp.dtype,
        max_batch: int,
    ) -> Self:
        """For an engine that is given these devices."""
        mesh = sampler_mesh(config, devices)
        ways = shards("heads", mesh)
        weights = sum(
            math.prod(sharding(mesh, *weight.axes).shard_shape(weight.shape))
            for weight in Decoder(config, lora).parameters().values()
        )
        page = page_size(devices[0])
        scores = prompt_rows(max_batch) * config.heads // ways * page * PAGES_A_BLOCK * page
        logits = token_rows(max_batch, guessed_tokens=1) * config.vocab_size
        temporaries = 4 * max(3 * scores, 8 * logits)  # A few copies, in float32.
        states = 0
        if config.recurrence:
            shapes = state_shapes(config.recurrence, slot_count(max_batch), dtype)
            a_layer = sum(own.size * own.dtype.itemsize for own in shapes)
            states = config.recurrent_layers * a_layer // ways
        a_token = cache_bytes_a_token(config, dtype, ways)
        return cls(weights * dtype.itemsize, temporaries, a_token, states)

    def cache_tokens(self, settings: EngineSettings, context: int, limit: int, taken: int) -> int:
        """`engine.cache_tokens`, or else as many as fit, up to `max_batch` full contexts.

        Of the device's `limit`, others need `taken` bytes. The result may be under one context.
        """
        if settings.cache_tokens:
            return settings.cache_tokens
        free = (1 - _HEADROOM) * limit - taken - self.weights - self.temporaries - self.states
        return min(max(int(free / self.a_token), 0), settings.max_batch * context)


def prompt_rows(max_batch: int) -> int:
    """The most pages of prompts that are read at once. With fewer, the weights' reading shows."""
    return max(max_batch, 16)


def token_rows(max_batch: int, guessed_tokens: int) -> int:
    """The most rows of a decoding step."""
    return max(2 * max_batch, 8) if guessed_tokens else max_batch


def cache_bytes_a_token(config: DecoderConfig, dtype: jnp.dtype, ways: int) -> int:
    """On each of `ways` devices that share the heads."""
    heads = max(config.kv_heads // ways, 1)
    return 2 * config.attention_layers * heads * config.head_dim * dtype.itemsize


def device_memory(devices: Sequence[jax.Device]) -> tuple[int, int]:
    """The bytes that JAX may use on each of these devices, and the most that one has in use."""
    stats = [device.memory_stats() for device in devices]
    if not stats[0]:
        # A CPU's free memory changes from run to run, and a run there must be repeatable.
        return psutil.virtual_memory().total // 2 // len(devices), 0
    return min(own["bytes_limit"] for own in stats), max(own["bytes_in_use"] for own in stats)

"""The two ways in which a layer lets tokens see each other: attention, and a gated delta net.

Each is only the projections before and after. What lies between depends on how the tokens are
laid out, so the caller supplies it: the trainer over a forest, and the sampler over a cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from codescout_jax.config.model import LoraSettings
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.layers import Linear, Matrix, RMSNorm, Stack, adapter_for, parameter
from codescout_jax.models.sharding import constrain

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Takes queries [rows, tokens, heads, head_dim], keys and values [rows, tokens, kv_heads,
head_dim], and gives an array of the queries' shape."""

Rotation = tuple[jax.Array, jax.Array]
"""Cosines and sines, [rows, tokens, 1, rotated channels / 2]."""


class DeltaInputs(NamedTuple):
    """What the delta rule reads, by key head. Each key head serves a `group` of value heads."""

    channels: jax.Array
    """[rows, tokens, key_heads, channels]: a query, a key and the group's values, not convolved."""
    log_decay: jax.Array
    """[rows, tokens, key_heads, group]"""
    strength: jax.Array
    """[rows, tokens, key_heads, group]: how much of a value is written, from 0 to 1."""
    taps: jax.Array
    """[key_heads, channels, taps]. The last multiplies a token's own channels."""


Recur = Callable[[DeltaInputs], jax.Array]
"""Gives [rows, tokens, key_heads, group, value_dim]."""


def rotation_at(config: DecoderConfig, positions: jax.Array) -> Rotation:
    """RoPE's rotation for positions [rows, tokens]."""
    frequencies = config.rope.frequencies(config.head_dim)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    return jnp.cos(angles) * config.rope.amplitude, jnp.sin(angles) * config.rope.amplitude


def _rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    cos, sin = rotation
    pairs = cos.shape[-1]
    first, second, unrotated = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    parts = [first * cos - second * sin, second * cos + first * sin, unrotated]
    return jnp.concatenate(parts, axis=-1).astype(x.dtype)


def _by_head(projected: jax.Array, heads: int) -> jax.Array:
    projected = constrain(projected, "rows", "tokens", "heads")
    return projected.reshape(*projected.shape[:2], heads, -1)


def _merged(by_head: jax.Array) -> jax.Array:
    return constrain(by_head.reshape(*by_head.shape[:2], -1), "rows", "tokens", "heads")


class SelfAttention(nnx.Module):
    """The projections, norms and rotation around `Attend`."""

    def __init__(self, config: DecoderConfig, stack: Stack, lora: LoraSettings | None) -> None:
        def projection(name: str, heads: int) -> Linear:
            outputs = ("heads", heads * config.head_dim)
            return Linear(stack, outputs, embed, adapter_for(name, lora), has_bias=config.qkv_bias)

        embed = ("embed", config.width)
        merged = ("heads", config.heads * config.head_dim)
        self.config = config
        self.q_proj = projection("q_proj", config.heads * (2 if config.gated_attention else 1))
        self.k_proj = projection("k_proj", config.kv_heads)
        self.v_proj = projection("v_proj", config.kv_heads)
        self.o_proj = Linear(stack, embed, merged, adapter_for("o_proj", lora))
        if config.qk_norm:
            axes = *stack, (None, config.head_dim)
            self.q_norm = RMSNorm(*axes, eps=config.norm_eps, centred=config.centred_norms)
            self.k_norm = RMSNorm(*axes, eps=config.norm_eps, centred=config.centred_norms)

    def inputs(
        self, x: jax.Array, rotation: Rotation
    ) -> tuple[tuple[jax.Array, jax.Array, jax.Array], jax.Array | None]:
        """From `x` [rows, tokens, width]: what `Attend` takes, and the gate for `output`."""
        q = _by_head(self.q_proj(x), self.config.heads)
        k = _by_head(self.k_proj(x), self.config.kv_heads)
        v = _by_head(self.v_proj(x), self.config.kv_heads)
        gate = None
        if self.config.gated_attention:
            q, gate = jnp.split(q, 2, axis=-1)
        if self.config.qk_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        # Attention shards by head where this shards by token. Rotating before that exchange
        # means that each array is sent once and whole.
        q = constrain(_rotate(q, rotation), "rows", "tokens", "heads")
        k = constrain(_rotate(k, rotation), "rows", "tokens", "heads")
        return (q, k, v), gate

    def output(self, mixed: jax.Array, gate: jax.Array | None) -> jax.Array:
        """From what `Attend` gives to [rows, tokens, width]."""
        mixed = _merged(mixed)
        if gate is not None:
            mixed *= jax.nn.sigmoid(_merged(gate))
        return self.o_proj(mixed)


class DeltaNet(nnx.Module):
    """The projections and the gated norm around `Recur`."""

    def __init__(self, config: DecoderConfig, stack: Stack, lora: LoraSettings | None) -> None:
        assert config.recurrence is not None
        sizes = config.recurrence
        embed = ("embed", config.width)
        channels = ("heads", sizes.channels)
        values = ("heads", sizes.value_heads * sizes.value_dim)
        heads = ("heads", sizes.value_heads)
        self.sizes = sizes
        self.in_proj_qkv = Linear(stack, channels, embed, adapter_for("in_proj_qkv", lora))
        self.in_proj_z = Linear(stack, values, embed, adapter_for("in_proj_z", lora))
        self.in_proj_a = Linear(stack, heads, embed)
        self.in_proj_b = Linear(stack, heads, embed)
        self.conv1d = Matrix(*stack, (None, sizes.channels), (None, 1), (None, sizes.taps))
        self.A_log = parameter(*stack, heads)
        self.dt_bias = parameter(*stack, heads)
        self.norm = RMSNorm(*stack, (None, sizes.value_dim), eps=config.norm_eps)
        self.out_proj = Linear(stack, embed, values, adapter_for("out_proj", lora))

    def inputs(self, x: jax.Array) -> tuple[DeltaInputs, jax.Array]:
        """From `x` [rows, tokens, width]: what `Recur` takes, and the gate for `output`."""
        key_heads = self.sizes.key_heads
        step = jax.nn.softplus(self.in_proj_a(x).astype(jnp.float32) + self.dt_bias[...])
        log_decay = -jnp.exp(self.A_log[...].astype(jnp.float32)) * step
        strength = jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32))
        inputs = DeltaInputs(
            constrain(self._by_key_head(self.in_proj_qkv(x)), "rows", "tokens", "heads"),
            _by_head(log_decay, key_heads),
            _by_head(strength, key_heads),
            self._by_key_head(self.conv1d.weight[...][:, 0].T).transpose(1, 2, 0),
        )
        return inputs, self.in_proj_z(x)

    def output(self, mixed: jax.Array, gate: jax.Array) -> jax.Array:
        """From what `Recur` gives to [rows, tokens, width]."""
        normed = _merged(self.norm(constrain(mixed, "rows", "tokens", "heads")))
        return self.out_proj((normed * jax.nn.silu(gate.astype(jnp.float32))).astype(gate.dtype))

    def _by_key_head(self, channels: jax.Array) -> jax.Array:
        """From all the queries, then the keys, then the values, to [..., key_heads, channels]."""
        keys = self.sizes.key_heads * self.sizes.key_dim
        by_head = (*channels.shape[:-1], self.sizes.key_heads, -1)
        parts = jnp.split(channels, [keys, 2 * keys], axis=-1)
        return jnp.concatenate([part.reshape(by_head) for part in parts], axis=-1)

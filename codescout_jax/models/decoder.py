"""One decoder for Qwen3, Qwen3-MoE and Llama.

Every layer's weights are stacked on a leading axis and scanned, so compile time does not grow with
depth. The caller supplies attention: the trainer's runs over a forest, the sampler's over a cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint

from codescout_jax.config.model import LoraSettings
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.experts import MixtureOfExperts
from codescout_jax.models.kernels.choose import XLA, Kernels
from codescout_jax.models.layers import Axis, Linear, Matrix, RMSNorm, look_up
from codescout_jax.models.sharding import constrain

Weights = dict[str, jax.Array]
"""By dotted name, such as `layers.self_attn.q_proj.weight`."""

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Takes queries [rows, tokens, heads, head_dim], keys and values [rows, tokens, kv_heads,
head_dim], and gives an array of the queries' shape."""

Rotation = tuple[jax.Array, jax.Array]
"""Cosines and sines, [rows, tokens, 1, head_dim / 2]."""


def rotation_at(config: DecoderConfig, positions: jax.Array) -> Rotation:
    """RoPE's rotation for positions [rows, tokens]."""
    frequencies = config.rope.frequencies(config.head_dim)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    return jnp.cos(angles) * config.rope.amplitude, jnp.sin(angles) * config.rope.amplitude


def _rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = rotation
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)


def _pinned(layer: "Layer", dtype: jnp.dtype) -> "Layer":
    """One slice of the stack, in its stored layout, its matrices cast before they are gathered.

    Without this, XLA transposes a copy of the whole stack, and of its gradient, to suit one
    layer's all-gather.
    """

    def pin(parameter: nnx.Param) -> nnx.Param:
        row_major = Layout(major_to_minor=tuple(range(parameter.ndim)))
        weight = with_layout_constraint(parameter[...], row_major)
        if weight.ndim > 1:
            weight = weight.astype(dtype)
        weight = constrain(weight, *parameter.axes[1:])
        return jax.tree.map(lambda _: weight, parameter)

    return jax.tree.map(pin, layer, is_leaf=lambda node: isinstance(node, nnx.Param))


def _linear(
    name: str, config: DecoderConfig, lora: LoraSettings | None, outputs: Axis, inputs: Axis
) -> Linear:
    adapter = lora if lora and name in lora.targets else None
    return Linear(("layers", config.layers), outputs, inputs, adapter)


class SelfAttention(nnx.Module):
    """The projections, norms and rotation around the attention that the caller supplies."""

    def __init__(self, config: DecoderConfig, lora: LoraSettings | None) -> None:
        embed = ("embed", config.width)
        heads = ("heads", config.heads * config.head_dim)
        kv_heads = ("heads", config.kv_heads * config.head_dim)
        self.config = config
        self.q_proj = _linear("q_proj", config, lora, heads, embed)
        self.k_proj = _linear("k_proj", config, lora, kv_heads, embed)
        self.v_proj = _linear("v_proj", config, lora, kv_heads, embed)
        self.o_proj = _linear("o_proj", config, lora, embed, heads)
        if config.qk_norm:
            norm = ("layers", config.layers), (None, config.head_dim)
            self.q_norm = RMSNorm(*norm, eps=config.norm_eps)
            self.k_norm = RMSNorm(*norm, eps=config.norm_eps)

    def inputs(self, x: jax.Array, rotation: Rotation) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries, keys and values of `x` [rows, tokens, width], as `Attend` takes them."""
        rows, tokens = x.shape[:2]

        def by_head(projected: jax.Array) -> jax.Array:
            projected = constrain(projected, "rows", "tokens", "heads")
            return projected.reshape(rows, tokens, -1, self.config.head_dim)

        q = by_head(self.q_proj(x))
        k = by_head(self.k_proj(x))
        v = by_head(self.v_proj(x))
        if self.config.qk_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        # Attention shards by head where this shards by token. Rotating before that exchange
        # means that each array is sent once and whole.
        q = constrain(_rotate(q, rotation), "rows", "tokens", "heads")
        k = constrain(_rotate(k, rotation), "rows", "tokens", "heads")
        return q, k, v

    def output(self, mixed: jax.Array) -> jax.Array:
        """From what `Attend` gives to [rows, tokens, width]."""
        mixed = mixed.reshape(*mixed.shape[:2], -1)
        return self.o_proj(constrain(mixed, "rows", "tokens", "heads"))


class MLP(nnx.Module):
    """The gated feed-forward block (SwiGLU)."""

    def __init__(self, config: DecoderConfig, lora: LoraSettings | None) -> None:
        embed = ("embed", config.width)
        inner = ("mlp", config.mlp_width)
        self.gate_proj = _linear("gate_proj", config, lora, inner, embed)
        self.up_proj = _linear("up_proj", config, lora, inner, embed)
        self.down_proj = _linear("down_proj", config, lora, embed, inner)

    def __call__(self, x: jax.Array) -> jax.Array:
        """`x` and the result are [rows, tokens, width]."""
        hidden = jax.nn.silu(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(constrain(hidden, "rows", "tokens", "mlp"))


class Layer(nnx.Module):
    """Attention, then the MLP. It is built as the whole stack, and called on one slice of it."""

    def __init__(self, config: DecoderConfig, lora: LoraSettings | None, kernels: Kernels) -> None:
        norm = ("layers", config.layers), (None, config.width)
        self.input_layernorm = RMSNorm(*norm, eps=config.norm_eps)
        self.self_attn = SelfAttention(config, lora)
        self.post_attention_layernorm = RMSNorm(*norm, eps=config.norm_eps)
        self.mlp = MixtureOfExperts(config, kernels) if config.experts else MLP(config, lora)

    def __call__(self, x: jax.Array, rotation: Rotation, attend: Attend) -> jax.Array:
        """`x` and the result are [rows, tokens, width]."""
        return self.after_attention(x, attend(*self.before_attention(x, rotation)))

    def before_attention(
        self, x: jax.Array, rotation: Rotation
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries, keys and values."""
        return self.self_attn.inputs(self.input_layernorm(x), rotation)

    def after_attention(self, x: jax.Array, mixed: jax.Array) -> jax.Array:
        """The layer's output, from its input and attention's output."""
        x = x + self.self_attn.output(mixed)
        x = constrain(x, "rows", "tokens_alone")
        x = x + self.mlp(self.post_attention_layernorm(x))
        return constrain(x, "rows", "tokens_alone")


class Decoder(nnx.Module):
    """The whole model. A new one holds only shapes, and `with_weights` gives it arrays."""

    def __init__(
        self, config: DecoderConfig, lora: LoraSettings | None = None, kernels: Kernels = XLA
    ) -> None:
        self.config = config
        self.lora = lora
        table = ("vocab", config.vocab_size), ("embed", config.width)
        self.embed_tokens = Matrix(*table)
        self.layers = Layer(config, lora, kernels)
        self.norm = RMSNorm((None, config.width), eps=config.norm_eps)
        if not config.tied_head:
            self.lm_head = Matrix(*table)

    def __call__(
        self,
        tokens: jax.Array,  # [rows, tokens]
        positions: jax.Array,  # [rows, tokens]
        attend: Attend,
        dtype: jnp.dtype,
        saved: Callable[..., Any] | None = None,
    ) -> jax.Array:
        """Final hidden states, [rows, tokens, width].

        The backward pass recomputes everything but what the checkpoint policy `saved` keeps.
        """
        rotation = rotation_at(self.config, positions)

        def apply(x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
            return _pinned(layer, dtype)(x, rotation, attend), None

        x = look_up(self.embed_tokens.weight[...], tokens, dtype)
        x, _ = jax.lax.scan(jax.checkpoint(apply, policy=saved, prevent_cse=False), x, self.layers)
        return self.norm(x)

    @property
    def head(self) -> jax.Array:
        """The output matrix, [vocab, width]."""
        return (self.embed_tokens if self.config.tied_head else self.lm_head).weight[...]

    def parameters(self) -> dict[str, nnx.Param]:
        """By dotted name. Each has its logical axes in `axes`."""
        return {
            ".".join(map(str, path)): variable
            for path, variable in nnx.to_flat_state(nnx.state(self))
        }

    def weights(self) -> Weights:
        """The parameters' arrays, adapters included."""
        return {name: variable.get_value() for name, variable in self.parameters().items()}

    def with_weights(self, weights: Weights) -> "Decoder":
        """A copy that holds these arrays."""
        model = nnx.clone(self)
        for name, variable in model.parameters().items():
            variable.set_raw_value(weights[name])
        return model

"""One decoder for Qwen2.5, Qwen3, Qwen3.5 and Llama, dense or with experts.

Like layers are stacked on leading axes and scanned, so compile time does not grow with depth. A
block is one attention layer, after the recurrent layers if the model has any.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint

from codescout_jax.config.model import LoraSettings
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.experts import MixtureOfExperts
from codescout_jax.models.kernels.choose import XLA, Kernels
from codescout_jax.models.layers import MLP, Matrix, RMSNorm, Stack, look_up
from codescout_jax.models.mixers import Attend, DeltaNet, Recur, SelfAttention, rotation_at
from codescout_jax.models.sharding import constrain

Weights = dict[str, jax.Array]
"""By dotted name, such as `layers.self_attn.q_proj.weight`."""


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
        weight = constrain(weight, *parameter.axes[-weight.ndim :])
        return jax.tree.map(lambda _: weight, parameter)

    return jax.tree.map(pin, layer, is_leaf=lambda node: isinstance(node, nnx.Param))


class Layer(nnx.Module):
    """A mixer, then the MLP. It is built as a whole stack, and called on one slice of it."""

    def __init__(
        self, config: DecoderConfig, lora: LoraSettings | None, kernels: Kernels, *, recurrent: bool
    ) -> None:
        stack: Stack = (("layers", config.attention_layers),)
        if recurrent:
            stack += (("in_block", config.period - 1),)
            self.linear_attn = DeltaNet(config, stack, lora)
        else:
            self.self_attn = SelfAttention(config, stack, lora)
        self.input_layernorm = _norm(config, stack)
        self.post_attention_layernorm = _norm(config, stack)
        self.mlp = (
            MixtureOfExperts(config, stack, kernels)
            if config.experts
            else MLP(stack, config.width, config.mlp_width, lora)
        )

    def finish(self, x: jax.Array, mixed: jax.Array, routes: jax.Array | None = None) -> jax.Array:
        """The layer's output, from its input and its mixer's output: all [rows, tokens, width]."""
        x = constrain(x + mixed, "rows", "tokens_alone")
        normed = self.post_attention_layernorm(x)
        if isinstance(self.mlp, MixtureOfExperts):
            return constrain(x + self.mlp(normed, routes), "rows", "tokens_alone")
        return constrain(x + self.mlp(normed), "rows", "tokens_alone")


def _norm(config: DecoderConfig, stack: Stack) -> RMSNorm:
    return RMSNorm(*stack, (None, config.width), eps=config.norm_eps, centred=config.centred_norms)


class Decoder(nnx.Module):
    """The whole model. A new one holds only shapes, and `with_weights` gives it arrays."""

    def __init__(
        self, config: DecoderConfig, lora: LoraSettings | None = None, kernels: Kernels = XLA
    ) -> None:
        self.config = config
        self.lora = lora
        table = ("vocab", config.vocab_size), ("embed", config.width)
        self.embed_tokens = Matrix(*table)
        self.layers = Layer(config, lora, kernels, recurrent=False)
        if config.recurrence:
            self.recurrent_layers = Layer(config, lora, kernels, recurrent=True)
        self.norm = _norm(config, stack=())
        if not config.tied_head:
            self.lm_head = Matrix(*table)

    def __call__(
        self,
        tokens: jax.Array,  # [rows, tokens]
        positions: jax.Array,  # [rows, tokens]
        attend: Attend,
        dtype: jnp.dtype,
        saved: Callable[..., Any] | None = None,
        *,
        recur: Recur | None = None,
        routes: jax.Array | None = None,  # [rows, tokens, layers, experts a token]
    ) -> jax.Array:
        """Final hidden states, [rows, tokens, width].

        The backward pass recomputes everything but what the checkpoint policy `saved` keeps.
        """
        config = self.config
        rotation = rotation_at(config, positions)
        recomputed = partial(jax.checkpoint, policy=saved, prevent_cse=False)

        @recomputed
        def attention_layer(x: jax.Array, layer: Layer, routes: jax.Array | None) -> jax.Array:
            layer = _pinned(layer, dtype)
            inputs, gate = layer.self_attn.inputs(layer.input_layernorm(x), rotation)
            return layer.finish(x, layer.self_attn.output(attend(*inputs), gate), routes)

        @recomputed
        def recurrent_layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
            assert recur is not None
            layer, routes = own
            layer = _pinned(layer, dtype)
            inputs, gate = layer.linear_attn.inputs(layer.input_layernorm(x))
            return layer.finish(x, layer.linear_attn.output(recur(inputs), gate), routes), None

        def block(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
            recurrent, last = own
            if recurrent:
                x, _ = jax.lax.scan(recurrent_layer, x, recurrent)
            return attention_layer(x, *last), None

        recurrent_routes = None
        if routes is not None:
            by_layer = jnp.moveaxis(routes, 2, 0)
            by_block = by_layer.reshape(-1, config.period, *by_layer.shape[1:])
            recurrent_routes = by_block[:, :-1]
            routes = by_block[:, -1]
        recurrent = (self.recurrent_layers, recurrent_routes) if config.recurrence else None
        x = look_up(self.embed_tokens.weight[...], tokens, dtype)
        x, _ = jax.lax.scan(block, x, (recurrent, (self.layers, routes)))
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

"""Qwen's mixture of experts.

No token is dropped: tokens are sorted by expert and multiplied in groups of any size.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.choose import Kernels
from codescout_jax.models.layers import MLP, Linear, Matrix, Stack
from codescout_jax.models.sharding import spec


class ExpertWeights(nnx.Module):
    """The three MLP matrices of every expert of every layer, stacked."""

    def __init__(self, config: DecoderConfig, stack: Stack) -> None:
        embed = ("embed", config.width)
        inner = (None, config.mlp_width)
        self.gate_proj = Matrix(*stack, inner, embed)
        self.up_proj = Matrix(*stack, inner, embed)
        self.down_proj = Matrix(*stack, embed, inner)


class MixtureOfExperts(nnx.Module):
    """Takes the MLP's place: a router picks a few experts for each token, and mixes them."""

    def __init__(self, config: DecoderConfig, stack: Stack, kernels: Kernels) -> None:
        assert config.experts is not None
        self.routing = config.experts
        self.kernels = kernels
        embed = ("embed", config.width)
        self.gate = Matrix(*stack, (None, self.routing.count), embed)
        self.experts = ExpertWeights(config, (*stack, ("experts", self.routing.count)))
        if self.routing.shared_width:
            self.shared_expert = MLP(stack, config.width, self.routing.shared_width, lora=None)
            self.shared_expert_gate = Linear(stack, (None, 1), embed)

    def __call__(self, x: jax.Array, routes: jax.Array | None = None) -> jax.Array:
        """`x` and the result are [rows, tokens, width].

        `routes` [rows, tokens, per_token] are experts to use in place of the router's choice, or
        -1. The router still gives their shares, and so still learns.
        """
        router = self.gate.weight[...].astype(x.dtype)
        scores = jnp.einsum("rtw,ew->rte", x, router, preferred_element_type=jnp.float32)
        probabilities = jax.nn.softmax(scores)
        shares, chosen = jax.lax.top_k(probabilities, self.routing.per_token)
        if routes is not None:
            chosen = jnp.where(routes < 0, chosen, routes)
            shares = jnp.take_along_axis(probabilities, chosen, axis=-1)
        if self.routing.normalize:
            shares /= shares.sum(-1, keepdims=True)
        shares = shares.astype(x.dtype)
        matrices = (self.experts.gate_proj, self.experts.up_proj, self.experts.down_proj)
        weights = [matrix.weight[...].astype(x.dtype) for matrix in matrices]
        by_token = spec("rows", "tokens")
        by_expert = spec("experts")
        apply = jax.shard_map(
            partial(_apply_own_experts, self.kernels),
            in_specs=(by_token,) * 3 + (by_expert,) * 3,
            out_specs=by_token,
            check_vma=False,
        )
        mixed = apply(x, chosen, shares, *weights)
        if self.routing.shared_width:
            mixed += jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)
        return mixed


def _apply_own_experts(
    kernels: Kernels,
    x: jax.Array,  # [rows, tokens, width]
    chosen: jax.Array,  # [rows, tokens, per_token]
    shares: jax.Array,  # [rows, tokens, per_token]
    gate: jax.Array,  # [own experts, inner, width]
    up: jax.Array,  # [own experts, inner, width]
    down: jax.Array,  # [own experts, width, inner]
) -> jax.Array:
    """One device's experts on all of its tokens, summed over the devices that hold the others."""
    own = gate.shape[0]
    per_token = chosen.shape[-1]
    local = chosen.reshape(-1) - jax.lax.axis_index("tensor") * own
    # The work of other devices sorts last, outside any group.
    local = jnp.where((local >= 0) & (local < own), local, own)
    order = jnp.argsort(local)
    sizes = jnp.bincount(local, length=own + 1)[:own]
    # A grouped product leaves the rows outside its groups undefined, so they are masked.
    is_own = (local[order] < own)[:, None]

    product = kernels.grouped_product
    inputs = jnp.where(is_own, x.reshape(-1, x.shape[-1])[order // per_token], 0)
    hidden = jax.nn.silu(product(inputs, gate, sizes)) * product(inputs, up, sizes)
    outputs = jnp.where(is_own, product(jnp.where(is_own, hidden, 0), down, sizes), 0)
    by_token = outputs[jnp.argsort(order)].reshape(*chosen.shape, -1)
    return jax.lax.psum(jnp.einsum("rtkw,rtk->rtw", by_token, shares), "tensor")

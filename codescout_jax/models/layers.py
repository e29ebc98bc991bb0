"""The decoder's building blocks. Weights keep Hugging Face's names and its [out, in] layout.

A new module holds shapes only, so building one allocates nothing. `Decoder.with_weights` gives it
arrays.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from codescout_jax.config.model import LoraSettings
from codescout_jax.models.products import product
from codescout_jax.models.sharding import constrain, spec

Axis = tuple[str | None, int]
"""A logical axis of the sharding table, and its size."""

Stack = tuple[Axis, ...]
"""The leading axes along which the weights of like layers are stacked."""


def parameter(*axes: Axis, kind: type[nnx.Param] = nnx.Param) -> nnx.Param:
    """A weight that has a shape and logical axes, and no values yet."""
    names, shape = zip(*axes, strict=True)
    return kind(jax.ShapeDtypeStruct(shape, jnp.float32), axes=names)


class Matrix(nnx.Module):
    """A bare weight, wrapped so that its name ends in `.weight` as Hugging Face's do."""

    def __init__(self, *axes: Axis) -> None:
        self.weight = parameter(*axes)


def look_up(table: jax.Array, tokens: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """From a table [vocab, width] and tokens [rows, tokens] to [rows, tokens, width].

    The table stays in its shards. Only the vectors that were looked up cross between devices.
    """

    def look_up_own(table: jax.Array, tokens: jax.Array) -> jax.Array:
        index = tokens - jax.lax.axis_index("tensor") * len(table)
        x = table.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        x = x.astype(dtype)
        x = jax.lax.all_to_all(x, "sequence", split_axis=1, concat_axis=2, tiled=True)
        x = jax.lax.all_to_all(x, "fsdp", split_axis=0, concat_axis=2, tiled=True)
        return jax.lax.psum_scatter(x, "tensor", scatter_dimension=1, tiled=True)

    # shard_map alone can't add to the table's gradient in place.
    table = constrain(table, "vocab", "embed")
    sharded = jax.shard_map(
        look_up_own,
        in_specs=(spec("vocab", "embed"), PartitionSpec("data")),
        out_specs=spec("rows", "tokens_alone"),
        check_vma=False,
    )
    return sharded(table, tokens)


class Linear(nnx.Module):
    """One projection of every layer, stacked, with an optional LoRA adapter (Hu et al., 2021)."""

    def __init__(
        self,
        stack: Stack,
        outputs: Axis,
        inputs: Axis,
        lora: LoraSettings | None = None,
        *,
        has_bias: bool = False,
    ) -> None:
        self.weight = parameter(*stack, outputs, inputs)
        self.has_bias = has_bias
        if has_bias:
            self.bias = parameter(*stack, outputs)
        self.lora_scale = lora.alpha / lora.rank if lora else None
        if lora:
            self.lora_A = parameter(*stack, (None, lora.rank), inputs, kind=nnx.LoRAParam)
            self.lora_B = parameter(*stack, outputs, (None, lora.rank), kind=nnx.LoRAParam)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., in] to [..., out]."""
        y = _project(x, self.weight)
        if self.has_bias:
            y += self.bias[...].astype(y.dtype)
        if self.lora_scale is None:
            return y
        low_rank = _project(x, self.lora_A) * self.lora_scale
        return y + _project(low_rank, self.lora_B)


def adapter_for(name: str, lora: LoraSettings | None) -> LoraSettings | None:
    """The settings, if they give the projection of this name an adapter."""
    return lora if lora and name in lora.targets else None


def _project(x: jax.Array, weight: nnx.Param) -> jax.Array:
    return product(x, weight[...].astype(x.dtype))


class RMSNorm(nnx.Module):
    """Root-mean-square normalization over the last axis, computed in float32."""

    def __init__(self, *axes: Axis, eps: float, centred: bool = False) -> None:
        self.weight = parameter(*axes)
        self.centred = centred
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        exact = x.astype(jnp.float32)
        mean_square = jnp.mean(jnp.square(exact), axis=-1, keepdims=True)
        normed = exact * jax.lax.rsqrt(mean_square + self.eps)
        weight = self.weight[...].astype(jnp.float32)
        return (normed * (1 + weight if self.centred else weight)).astype(x.dtype)


class MLP(nnx.Module):
    """The gated feed-forward block (SwiGLU)."""

    def __init__(self, stack: Stack, width: int, units: int, lora: LoraSettings | None) -> None:
        embed = ("embed", width)
        inner = ("mlp", units)
        self.gate_proj = Linear(stack, inner, embed, adapter_for("gate_proj", lora))
        self.up_proj = Linear(stack, inner, embed, adapter_for("up_proj", lora))
        self.down_proj = Linear(stack, embed, inner, adapter_for("down_proj", lora))

    def __call__(self, x: jax.Array) -> jax.Array:
        """`x` and the result are [rows, tokens, width]."""
        hidden = jax.nn.silu(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(constrain(hidden, "rows", "tokens", "mlp"))

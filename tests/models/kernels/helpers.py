"""A dense tile kernel, and the shapes of real models."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels import paths
from codescout_jax.models.kernels.choose import XLA

MOE = DecoderConfig.from_hf(  # Qwen3-30B-A3B
    {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
    }
)
SMALL = replace(MOE, heads=4, kv_heads=2, head_dim=16, width=32, mlp_width=16)


class DenseTiles:
    """A `TileKernel` in plain arithmetic.

    With `count`, it notes the tiles of keys that a real one would visit.
    """

    def __init__(self, count=False):
        self.count, self.visited = count, {"forward": [], "backward": []}

    def _scores(self, q, k, ends, causal):
        query, key = jnp.arange(len(q))[:, None], jnp.arange(len(k))
        visible = (query < (len(q) if ends is None else ends)) & ((key <= query) | (not causal))
        scores = (
            jnp.einsum("qhd,khd->hqk", q, k.repeat(q.shape[1] // k.shape[1], 1))
            * q.shape[-1] ** -0.5
        )
        return jnp.where(visible, scores, -1e30)

    def _mix(self, weights, v):
        return jnp.einsum("hqk,khd->qhd", weights, v.repeat(len(weights) // v.shape[1], 1))

    def _note(self, name, tiles):
        if self.count:
            jax.debug.callback(lambda tiles: self.visited[name].append(int(tiles)), tiles)

    def forward(self, q, k, v, ends, *, causal):
        self._note("forward", (ends.reshape(-1, len(q)) > 0).any(1).sum())
        scores = self._scores(q, k, ends, causal)
        return self._mix(jax.nn.softmax(scores), v), jax.nn.logsumexp(scores, -1)

    def backward(self, q, k, v, ends, merged, *, causal):
        self._note("backward", len(k) // len(q))
        out, log_sum, d_out = merged

        def share(q, k, v):
            weights = jnp.exp(self._scores(q, k, ends, causal) - log_sum[..., None])
            return (d_out * (self._mix(weights, v) - weights.sum(-1).T[..., None] * out)).sum()

        return jax.grad(share, (0, 1, 2))(q, k, v)


def kernels_of(tile_kernel, tile):
    return replace(XLA, name="test", tile=tile, attend_row=partial(paths.attend_row, tile_kernel))

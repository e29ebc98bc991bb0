"""Published models' shapes, with random weights, so that nothing is downloaded."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from codescout_jax.config.model import ModelSettings
from codescout_jax.models.config import DecoderConfig, Recurrence
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.load import shaped_model

QWEN3_0_6B = DecoderConfig.from_hf(
    {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
)
QWEN3_4B = replace(QWEN3_0_6B, width=2560, mlp_width=9728, layers=36, heads=32)
QWEN3_CODER_30B = DecoderConfig.from_hf(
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
        "norm_topk_prob": True,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
    }
)
QWEN3_5_4B = DecoderConfig.from_hf(
    {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
        "tie_word_embeddings": True,
    }
)

TOY = replace(
    QWEN3_0_6B, vocab_size=256, width=64, mlp_width=128, layers=2, heads=4, kv_heads=2, head_dim=16
)
assert QWEN3_CODER_30B.experts
TOY_EXPERTS = replace(TOY, experts=replace(QWEN3_CODER_30B.experts, count=8, per_token=2))
TOY_HYBRID = replace(
    TOY, recurrence=Recurrence(2, key_heads=2, value_heads=4, key_dim=16, value_dim=16, taps=4)
)


def random_model(config: DecoderConfig, settings: ModelSettings, mesh: Mesh) -> Decoder:
    """Small random weights, and norms of one."""
    model = shaped_model(config, settings, mesh)
    shapes = model.weights()
    placements = {name: like.sharding for name, like in shapes.items()}

    @partial(jax.jit, out_shardings=placements)
    def draw(key: jax.Array) -> dict[str, jax.Array]:
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        return {
            name: jnp.ones(like.shape, like.dtype)
            if "norm" in name and (not config.centred_norms or "linear_attn" in name)
            else 0.02 * jax.random.normal(keys[name], like.shape, like.dtype)
            for name, like in shapes.items()
        }

    return model.with_weights(draw(jax.random.key(0)))

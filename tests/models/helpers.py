"""Tiny random models made by transformers, the independent reference."""

import shutil
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.config.model import MeshSettings, ModelSettings
from codescout_jax.models import tiny
from codescout_jax.models.attention import forest_attention
from codescout_jax.models.kernels.choose import XLA
from codescout_jax.models.load import load_model
from codescout_jax.models.recurrence import cut_into_chunks, forest_recurrence
from codescout_jax.models.sharding import make_mesh
from codescout_jax.models.source import ModelSource

SHAPE = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
}
HYBRID = {
    "num_hidden_layers": 6,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
FAMILIES = {
    "qwen3_moe": EXPERTS,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID
    | {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 24,
    },
}


def unsettle(model):
    """Norms of one and biases of zero would hide a missing or swapped weight."""
    import torch

    is_hybrid = "qwen3_5" in model.config.model_type
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5).sub_(int(is_hybrid and "linear_attn" not in name))
            elif name.endswith("bias"):
                weight.uniform_(-0.5, 0.5)
            elif name.endswith("A_log"):  # Some states must outlast a chunk.
                weight.uniform_(-6, 1)


def save_reference(folder, family="qwen3", **options):
    """Write a random model with the byte tokenizer, and return it as transformers runs it."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    unsettle(model)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny.cached_folder() / name, folder)
    return model


def reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens))[None].long()).logits[0].numpy()


def mesh_of(**sizes):
    return make_mesh(MeshSettings(**sizes), jax.devices()[: int(np.prod([1, *sizes.values()]))])


def load(path, mesh=None, **settings):
    return load_model(
        ModelSource.open(ModelSettings(path=str(path), **settings)), mesh or mesh_of()
    )


@jax.jit
def _logits(model, tokens):
    length = tokens.shape[1]
    attend = partial(
        forest_attention, ends=jnp.full_like(tokens, length), kernels=replace(XLA, tile=16)
    )
    recur = None
    if sizes := model.config.recurrence:
        chunks = cut_into_chunks(np.full((1, length), length), [length], 1, sizes.taps)
        recur = partial(forest_recurrence, chunks=chunks, sizes=sizes)
    hidden = model(tokens, jnp.arange(length)[None], attend, jnp.float32, recur=recur)
    return hidden @ model.head.T


def our_logits(model, tokens):
    padded = np.pad(tokens, (0, -len(tokens) % 16))[None]
    with jax.set_mesh(mesh_of()):
        return np.asarray(_logits(model, padded))[0, : len(tokens)]

"""Tunix's Qwen3 and GRPO loss with AdamW, jitted and without recomputation.

It runs in micro-batches, because a whole group at once needs 28 GB.
"""

import json
import time
from functools import partial
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3.params import create_model_from_safe_tensors
from tunix.rl.algo_core import grpo_loss_fn
from tunix.rl.common import TrainExample
from tunix.rl.grpo.grpo_learner import GRPOConfig

from benchmarks import workloads


def _example(batch: workloads.Batch, width: int) -> TrainExample:
    def padded(key: str) -> np.ndarray:
        return np.array([np.pad(one[key], (0, width - len(one[key]))) for one in batch])

    ids = padded("ids")
    mask = padded("mask")
    rewards = np.array([one["reward"] for one in batch])
    cut = workloads.PROMPT
    return TrainExample(
        ids[:, :cut],
        ids[:, :cut] > 0,
        ids[:, cut:],
        mask[:, cut:],
        rewards - rewards.mean(),
        None,
        None,
    )


def grpo(model: str, micro_batch: int) -> dict[str, Any]:
    """Time Tunix's GRPO updates on the workload's episodes. The first is a warm-up."""
    hf = json.loads(Path(model, "config.json").read_text())
    config = qwen3.ModelConfig(
        num_layers=hf["num_hidden_layers"],
        vocab_size=hf["vocab_size"],
        embed_dim=hf["hidden_size"],
        hidden_dim=hf["intermediate_size"],
        num_heads=hf["num_attention_heads"],
        head_dim=hf["head_dim"],
        num_kv_heads=hf["num_key_value_heads"],
        rope_theta=hf["rope_parameters"]["rope_theta"],
        norm_eps=hf["rms_norm_eps"],
        use_tied_embedding=True,
    )
    network = create_model_from_safe_tensors(model, config, dtype=jnp.float32)
    adamw = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(workloads.LEARNING_RATE, weight_decay=0.0)
    )
    graph, weights = nnx.split(network)
    moments = adamw.init(weights)
    settings = GRPOConfig(beta=0.0, loss_agg_mode="sequence-mean-token-mean")
    settings.temperature = 1.0

    def loss(weights: Any, example: TrainExample) -> Any:
        return grpo_loss_fn(nnx.merge(graph, weights), example, settings, 0, 1)[0]

    @partial(jax.jit, donate_argnums=0)
    def accumulate(total: Any, weights: Any, example: TrainExample) -> Any:
        return optax.tree.add_scale(total, micro_batch / 8, jax.grad(loss)(weights, example))

    @partial(jax.jit, donate_argnums=(0, 1))
    def apply(weights: Any, moments: Any, gradient: Any) -> Any:
        change, moments = adamw.update(gradient, moments, weights)
        return optax.apply_updates(weights, change), moments, optax.tree.norm(gradient)

    batches = workloads.grpo_batches()
    seconds = []
    norms = []
    width = max(len(one["ids"]) for batch in batches for one in batch)
    for batch in batches:
        start = time.perf_counter()
        example = _example(batch, width)
        total = optax.tree.zeros_like(weights)
        for rows in np.arange(8).reshape(-1, micro_batch):
            part = jax.tree.map(itemgetter(rows), example)
            total = jax.block_until_ready(accumulate(total, weights, part))
        weights, moments, norm = apply(weights, moments, total)
        norms.append(float(norm))
        seconds.append(time.perf_counter() - start)
    return {"seconds": fmean(seconds[1:]), "check": norms, "version": version("google-tunix")}


if __name__ == "__main__":
    workloads.serve({"grpo": grpo})

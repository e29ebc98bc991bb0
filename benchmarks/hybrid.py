"""One update of a Qwen3.5 on a group of 8: as a forest, with nothing shared, and in transformers.

The model is random, with the layers of Qwen3.5-0.8B, but only one block of them and 32,768 tokens.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.learning import publish
from codescout_jax.config.model import MeshSettings, ModelSettings
from codescout_jax.config.training import LossSettings, OptimizerSettings, TrainerSettings
from codescout_jax.episodes.records import Call, Episode, Group
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.packing import pack_update
from codescout_jax.learning.step import Compute, Method
from codescout_jax.learning.updates import policy_update
from codescout_jax.models.kernels.timing import median_seconds
from codescout_jax.models.load import load_model
from codescout_jax.models.sharding import make_mesh
from codescout_jax.models.source import ModelSource

SHAPE = {
    "vocab_size": 32768,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GROUP = 8
PROMPT = 512
SAMPLED = 128
RATE = 1e-6
REWARDS = np.arange(GROUP) / GROUP


def group_tokens(shared: bool) -> np.ndarray:
    """[GROUP, PROMPT + SAMPLED]. Unless `shared`, the prompts differ from their first token."""
    tokens = np.random.default_rng(0).integers(
        32768, size=(GROUP, PROMPT + SAMPLED), dtype=np.int32
    )
    if shared:
        tokens[:, :PROMPT] = tokens[0, :PROMPT]
    return tokens


def timed(update: Callable[[], float]) -> dict[str, float]:
    """`update` returns its gradient's norm. The first also compiles, and is not timed."""
    norms = []
    seconds = median_seconds(lambda: norms.append(update()), repeats=1)
    return {"seconds": seconds, "first_norm": norms[0]}


def ours(folder: Path, shared: bool) -> dict[str, float]:
    """Packing, the gradient and AdamW."""
    source = ModelSource.open(ModelSettings(path=str(folder)))
    mesh = make_mesh(MeshSettings())
    # Either way, the rows have no padding to speak of.
    trainer = TrainerSettings(row_tokens=1536 if shared else 1280, remat="keep_matmuls")
    compute = Compute.choose(mesh, source.config, source.settings, trainer, PROMPT + SAMPLED)
    method = Method.rl(LossSettings(), OptimizerSettings(), temperature=1.0)
    learner = Learner(compute, load_model(source, mesh), method)
    episodes = [
        Episode("random", [Call.demonstration(row[:PROMPT], row[PROMPT:])], reward=reward)
        for row, reward in zip(group_tokens(shared), REWARDS, strict=True)
    ]
    update = policy_update([Group("random", episodes)], LossSettings(), SAMPLED)

    def train() -> float:
        (metrics,) = learner.train([pack_update(update, compute.layout)], [RATE])
        return metrics["train/grad_norm"]

    return timed(train) | {"tokens": pack_update(update, compute.layout).tokens}


def peer(model: Any, micro_batch: int) -> dict[str, float]:
    """With no recomputation, and logits only where there are targets."""
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    tokens = torch.tensor(group_tokens(shared=True)).long().split(micro_batch)
    advantages = torch.tensor(REWARDS - REWARDS.mean()).split(micro_batch)

    def train() -> float:
        optimizer.zero_grad()
        for rows, advantage in zip(tokens, advantages, strict=True):
            logits = model(rows[:, :-1], logits_to_keep=SAMPLED, use_cache=False).logits
            losses = torch.nn.functional.cross_entropy(
                logits.mT, rows[:, PROMPT:], reduction="none"
            )
            (losses.mean(1) * advantage / GROUP).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return norm.item()

    return timed(train)


@click.command(help=__doc__)
def main() -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        forest = ours(Path(folder), shared=True)
        apart = ours(Path(folder), shared=False)
    theirs = min((peer(model, size) for size in (1, 2)), key=lambda own: own["seconds"])
    if abs(forest["first_norm"] / theirs["first_norm"] - 1) > 2e-3:
        raise click.ClickException(f"The gradients differ: {forest} and {theirs}.")
    time_saved = 1 - forest["seconds"] / apart["seconds"]
    results = {
        "forest": forest,
        "nothing_shared": apart,
        "transformers": theirs,
        "ratio": theirs["seconds"] / forest["seconds"],
        "share_of_the_saving": time_saved / (1 - forest["tokens"] / apart["tokens"]),
    }
    publish("hybrid", results)


if __name__ == "__main__":
    main()

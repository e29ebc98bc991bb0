"""Check the fused kernels on one H100, then time whole updates.

The weights are random, so nothing is downloaded.

python benchmarks/gpu.py            needs the `cuda` extra
python benchmarks/gpu.py --tiny     the same code with toy sizes, on any device
"""

import json
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from codescout_jax.config.root import Config
from codescout_jax.episodes.records import Call, Episode, Group
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.packing import pack_update
from codescout_jax.learning.speed import speed_metrics, update_flops
from codescout_jax.learning.step import Compute, Method
from codescout_jax.learning.updates import Update, policy_update
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.kernels.check import attention_errors, self_check
from codescout_jax.models.load import abstract_model
from codescout_jax.models.sharding import make_mesh
from codescout_jax.models.source import ModelSource

ROWS = 4
TIMED_UPDATES = 3

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


def _qwen3(width: int, mlp_width: int, layers: int, heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers}
    return _QWEN3 | sizes | {"num_attention_heads": heads}


@dataclass(frozen=True)
class Case:
    """One model and row length to time. `shape` is what its config.json would hold."""

    name: str
    shape: dict[str, Any]
    lora: bool
    tokens: int
    published: float | None
    """Tokens a second in prime-rl's own benchmark of its RL update, on one H100 at this length."""


_QWEN3_0_6B = _qwen3(1024, 3072, 28, 16)
_QWEN3_4B = _qwen3(2560, 9728, 36, 32)
CASES = (
    Case("Qwen3-0.6B, full", _QWEN3_0_6B, lora=False, tokens=16384, published=11_900),
    Case("Qwen3-4B, LoRA", _QWEN3_4B, lora=True, tokens=16384, published=6_200),
)
_TOY = _qwen3(32, 64, 1, 2) | {"vocab_size": 64, "num_key_value_heads": 1, "head_dim": 16}
TINY = (replace(CASES[1], name="toy, LoRA", shape=_TOY, tokens=128, published=None),)


def random_model(source: ModelSource, mesh: Mesh) -> Decoder:
    """A model of the source's shape, with small random weights and norms of one."""
    model = abstract_model(source, mesh)
    weights = {}
    for index, (name, like) in enumerate(model.weights().items()):
        noise = 0.02 * jax.random.normal(jax.random.key(index), like.shape, like.dtype)
        value = jnp.ones_like(noise) if "norm" in name else noise
        weights[name] = jax.device_put(value, like.sharding)
    return model.with_weights(weights)


def random_update(config: Config, tokens: int, vocab_size: int) -> Update:
    """An update in which each episode fills a row, shares nothing and is all targets.

    So none of the speed measured here comes from the forest.
    """
    episodes = []
    for row in range(ROWS):
        sampled = np.random.default_rng(row).integers(vocab_size, size=tokens, dtype=np.int32)
        logprobs = np.full(tokens, -np.log(vocab_size), np.float32)
        call = Call(np.array([row], np.int32), sampled, logprobs, np.zeros(tokens, np.int32))
        episodes.append(Episode("random", [call], reward=float(row)))
    return policy_update([Group("random", episodes)], config.loss, tokens)


def measure(case: Case, kernels: str) -> dict[str, Any]:
    """The kernels' error against the reference, and the median speed of an RL update."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case.shape))
        model: dict[str, Any] = {"path": folder, "lora": {} if case.lora else None}
        lengths = {"context": case.tokens, "max_new_tokens": case.tokens - 1}
        config = Config.model_validate(
            {"run_dir": folder, "model": model, "rollout": lengths, "trainer": {"kernels": kernels}}
        )
        mesh = make_mesh(config.mesh, jax.devices()[:1])
        decoder = random_model(ModelSource.open(config.model), mesh)
    compute = Compute.choose(mesh, decoder.config, config.model, config.trainer, config.context)
    checked = (compute.kernels, decoder.config, compute.dtype)
    errors = self_check(*checked) or attention_errors(*checked)
    learner = Learner(compute, decoder, Method.rl(config.loss, config.optimizer, temperature=1.0))

    update = random_update(config, case.tokens, decoder.config.vocab_size)
    seconds = []
    for _ in range(1 + TIMED_UPDATES):  # the first one compiles
        start = time.perf_counter()
        packed = pack_update(update, compute.layout)
        (metrics,) = learner.train([packed], [config.optimizer.lr])
        seconds.append(time.perf_counter() - start)
        if metrics["train/skipped"]:
            raise CodeScoutError(
                f"{case.name}: the gradient is not finite, so its timing would mean nothing."
            )
    flops = update_flops(decoder.config, packed.forest, packed.tokens, frozen_base=case.lora)
    speed = speed_metrics(flops, packed.tokens, statistics.median(seconds[1:]), mesh)
    return {
        "name": case.name,
        "device": mesh.devices.flat[0].device_kind,
        "kernels": compute.kernels.name,
        "kernel_error": max(errors.values()),
        "tokens": packed.tokens,
        "tokens_per_second": speed["speed/tokens_per_second"],
        "utilisation": speed.get("speed/utilisation"),
        "published_tokens_per_second": case.published,
    }


def describe(result: dict[str, Any]) -> str:
    """A result of `measure` on one line."""
    line = f"{result['name']} on {result['device']}: {result['tokens_per_second']:,.0f} tokens/s"
    if result["utilisation"]:
        line += f", {result['utilisation']:.0%} of peak"
    published = result["published_tokens_per_second"]
    if published:
        line += f" (prime-rl publishes {published:,.0f} on one H100)"
    error = result["kernel_error"]
    return f"{line}; the {result['kernels']} kernels are within {error:.1%} of the reference"


@click.command()
@click.option("--tiny", is_flag=True, help="Toy sizes on any device, to test this script.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as one JSON list.")
def main(tiny: bool, as_json: bool) -> None:
    """Check the fused kernels on one H100, then time whole RL updates at 16,384 tokens a row."""
    if not tiny and jax.default_backend() != "gpu":
        raise click.ClickException(
            "JAX sees no GPU. Install the `cuda` extra on a machine with an H100, or use --tiny."
        )
    try:
        results = [measure(case, "auto" if tiny else "fused") for case in (TINY if tiny else CASES)]
    except CodeScoutError as error:
        raise click.ClickException(str(error)) from error
    click.echo(json.dumps(results) if as_json else "\n".join(map(describe, results)))


if __name__ == "__main__":
    main()

"""What to change when a run does not fit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from jax.sharding import Mesh

from codescout_jax.config.root import Config
from codescout_jax.models.config import DecoderConfig
from codescout_jax.plan.samplers import cache_tokens, samples


@dataclass(frozen=True)
class Advice:
    overrides: list[str]
    reason: str


def advise(
    config: Config, model: DecoderConfig, mesh: Mesh, memory: Mapping[str, int], limit: int
) -> list[Advice]:
    """From the parts of the peak. Changes that leave the result alone come first."""
    excess = sum(memory.values()) - limit
    found = [*_fewer_copies(config, mesh, memory, excess)]
    if memory["temporaries"] > excess:  # or no saving in activations is enough
        found += _fewer_activations(config, model, mesh)
    found += _more_devices(config, mesh)
    if not config.model.lora and memory["optimizer"] + memory["gradient"] > excess:
        found.append(
            Advice(
                ["model.lora.rank=32"],
                "Adapters need almost no gradient or moments. It is another run.",
            )
        )
    if memory["temporaries"] > 2 * excess:
        keys = ["sft.max_tokens"] * bool(config.sft) + ["rollout.context"] * config.plays_episodes
        shorter = [f"{key}={config.context // 2}" for key in keys]
        found.append(
            Advice(shorter, "Activations grow with the context. Longer sequences will be cut.")
        )
    return found


def _fewer_copies(
    config: Config, mesh: Mesh, memory: Mapping[str, int], excess: int
) -> Iterator[Advice]:
    if mesh.shape["data"] > 1:
        yield Advice(
            ["mesh.data=1", "mesh.fsdp=null"], "Shard the weights and moments over all the devices."
        )
    if "engine_cache" in memory and cache_tokens(config) > config.rollout.context:
        contexts = (
            int(cache_tokens(config) * (1 - excess / memory["engine_cache"]))
            // config.rollout.context
        )
        tokens = max(contexts, 1) * config.rollout.context
        yield Advice(
            [f"engine.cache_tokens={tokens}"],
            "A smaller KV cache; fewer episodes are sampled at once.",
        )


def _fewer_activations(config: Config, model: DecoderConfig, mesh: Mesh) -> Iterator[Advice]:
    trainer, sequence = config.trainer, 2 * mesh.shape["sequence"]
    if trainer.remat != "full":
        yield Advice(
            ["trainer.remat=full"], "Keep only each layer's input, and compute the rest again."
        )
    if trainer.rows_per_device > 1:
        yield Advice(
            ["trainer.rows_per_device=1"], "Take fewer rows at once; the gradient is the same."
        )
    if (trainer.row_tokens or 0) > config.context:
        yield Advice(["trainer.row_tokens=null"], "Make rows no longer than the context.")
    if mesh.shape["fsdp"] % 2 == 0 and model.kv_heads % (sequence * mesh.shape["tensor"]) == 0:
        yield Advice(
            [f"mesh.sequence={sequence}", "mesh.fsdp=null"],
            "Halve the tokens that each device holds.",
        )


def _more_devices(config: Config, mesh: Mesh) -> Iterator[Advice]:
    if samples(config) and config.engine.server_gpus:
        count = 1 << (mesh.size.bit_length())
        attached = ["engine.urls=[http://HOST:30000]", f"hardware.count={count}", "mesh.fsdp=null"]
        yield Advice(
            attached, f"Run the SGLang servers on another machine, and train on {count} GPUs."
        )
    elif mesh.size < 256:
        count = max(1 << mesh.size.bit_length(), 4 if config.hardware.device == "v6e" else 2)
        yield Advice(
            [f"hardware.count={count}", "mesh.fsdp=null"],
            "More devices each hold less of the weights.",
        )

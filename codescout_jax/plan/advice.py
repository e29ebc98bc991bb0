"""What to change when a run does not fit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from jax.sharding import Mesh

from codescout_jax.config.root import Config
from codescout_jax.config.training import TrainerSettings
from codescout_jax.models.config import DecoderConfig
from codescout_jax.plan.samplers import samples


@dataclass(frozen=True)
class Advice:
    """Overrides that lower the peak, and what they do."""

    overrides: list[str]
    reason: str


def advise(
    config: Config, model: DecoderConfig, mesh: Mesh, memory: Mapping[str, int], limit: int
) -> list[Advice]:
    """Advice from the parts of the peak. Changes that leave the result alone come first."""
    excess = sum(memory.values()) - limit
    found = [*_fewer_copies(config, mesh, memory, excess)]
    if memory["temporaries"] > excess:  # Otherwise no saving in activations is enough.
        found += _fewer_activations(config.trainer, config.context, model, mesh)
    found += _more_devices(config, mesh)
    if memory["temporaries"] > 2 * excess:
        keys = []
        if config.sft:
            keys.append("sft.max_tokens")
        if config.plays_episodes:
            keys.append("rollout.context")
        shorter = [f"{key}={config.context // 2}" for key in keys]
        reason = "Activations grow with the context. Longer sequences will be cut."
        found.append(Advice(shorter, reason))
    return found


def _fewer_copies(
    config: Config, mesh: Mesh, memory: Mapping[str, int], excess: int
) -> Iterator[Advice]:
    if mesh.shape["data"] > 1:
        reason = "Shard the weights and moments over all the devices."
        yield Advice(["mesh.data=1", "mesh.fsdp=null"], reason)
    context = config.rollout.context
    cached = config.engine.cache_tokens or 0  # By default it has already shrunk to fit.
    if "engine_cache" in memory and cached > context:
        tokens_that_fit = int(cached * (1 - excess / memory["engine_cache"]))
        tokens = max(tokens_that_fit // context, 1) * context
        reason = "A smaller KV cache; fewer episodes are sampled at once."
        yield Advice([f"engine.cache_tokens={tokens}"], reason)


def _fewer_activations(
    trainer: TrainerSettings, context: int, model: DecoderConfig, mesh: Mesh
) -> Iterator[Advice]:
    if trainer.remat != "full":
        reason = "Keep only each layer's input, and compute the rest again."
        yield Advice(["trainer.remat=full"], reason)
    if trainer.rows_per_device > 1:
        reason = "Take fewer rows at once; the gradient is the same."
        yield Advice(["trainer.rows_per_device=1"], reason)
    if (trainer.row_tokens or 0) > context:
        yield Advice(["trainer.row_tokens=null"], "Make rows no longer than the context.")
    sequence = 2 * mesh.shape["sequence"]
    if mesh.shape["fsdp"] % 2 == 0 and model.kv_heads % (sequence * mesh.shape["tensor"]) == 0:
        reason = "Halve the tokens that each device holds."
        yield Advice([f"mesh.sequence={sequence}", "mesh.fsdp=null"], reason)


def _more_devices(config: Config, mesh: Mesh) -> Iterator[Advice]:
    count = 1 << mesh.size.bit_length()  # The next power of two.
    if samples(config) and config.engine.server_gpus:
        attached = ["engine.urls=[http://HOST:30000]", f"hardware.count={count}", "mesh.fsdp=null"]
        reason = f"Run the SGLang servers on another machine, and train on {count} GPUs."
        yield Advice(attached, reason)
    elif mesh.size < 256:
        count = max(count, 4 if config.hardware.device == "v6e" else 2)
        reason = "More devices each hold less of the weights."
        yield Advice([f"hardware.count={count}", "mesh.fsdp=null"], reason)

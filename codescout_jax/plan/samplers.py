"""What sampling needs of the devices, by arithmetic: neither engine's programs are compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from codescout_jax.config.root import Config
from codescout_jax.engines.builtin.forward import sampler_mesh
from codescout_jax.engines.builtin.memory import Footprint, cache_bytes_a_token
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder

SERVER_SHARE = 0.8
"""About how much of a GPU SGLang gives to weights and KV cache together."""
_STATE_RATIO = 0.9  # By default, SGLang's recurrent states get this much for each byte of KV cache.


@dataclass(frozen=True)
class Samplers:
    """A run's SGLang servers, or its one built-in engine."""

    count: int
    devices_each: int
    max_batch: int
    cache_tokens: int
    """Of each."""
    memory: dict[str, int] = field(default_factory=dict)
    """The bytes that it holds on each of the trainer's devices for the whole run, by part."""


def samples(config: Config) -> bool:
    """Whether the run has an engine: for RL, or to validate SFT on tasks."""
    validates = bool(config.data.validation or config.data.holdout)
    return config.plays_episodes and (bool(config.steps) or validates)


def model_bytes(model: DecoderConfig, dtype: jnp.dtype) -> int:
    """The size of one whole copy of the weights, without adapters."""
    return sum(weight.size for weight in Decoder(model).weights().values()) * dtype.itemsize


def builtin_engine(
    config: Config,
    model: DecoderConfig,
    devices: Sequence[jax.Device],
    dtype: jnp.dtype,
    *,
    limit: int,
    trainer_bytes: int,
) -> Samplers:
    """The engine on its host's `devices`, with the cache that it would give itself."""
    settings = config.engine
    context = config.rollout.context
    footprint = Footprint.of(model, config.model.lora, devices, dtype, settings.max_batch)
    tokens = max(footprint.cache_tokens(settings, context, limit, trainer_bytes), context)
    memory = {
        "engine_weights": footprint.weights,
        "engine_cache": tokens * footprint.a_token + footprint.states,
        "engine_temporaries": footprint.temporaries,
    }
    return Samplers(1, sampler_mesh(model, devices).size, settings.max_batch, tokens, memory)


def sglang_servers(
    config: Config, model: DecoderConfig, dtype: jnp.dtype, capacity: int
) -> Samplers:
    """Servers that the run attaches to are taken to be like those that it would start."""
    settings = config.engine
    ways = settings.tensor_parallel
    room = max(SERVER_SHARE * capacity - model_bytes(model, dtype) / ways, 0)
    if model.recurrence:
        room /= 1 + _STATE_RATIO
    tokens = int(room / cache_bytes_a_token(model, dtype, ways))
    return Samplers(
        len(settings.urls) or settings.servers, ways, config.rollout.concurrency, tokens
    )

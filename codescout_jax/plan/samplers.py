"""What sampling needs of the devices, by arithmetic: neither engine's programs are compiled."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.root import Config
from codescout_jax.engines.builtin.forward import sampler_mesh
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.sharding import sharding, shards
from codescout_jax.plan.programs import device_bytes

SERVER_SHARE = 0.8
"""About how much of a GPU SGLang gives to weights and KV cache together."""


def samples(config: Config) -> bool:
    """Whether the run has an engine: for RL, or to validate SFT on tasks."""
    validates = bool(config.data.validation or config.data.holdout)
    return config.plays_episodes and (bool(config.steps) or validates)


def cache_tokens(engine: EngineSettings, context: int) -> int:
    """The size of the built-in engine's KV cache."""
    return engine.cache_tokens or engine.max_batch * context


def model_bytes(model: DecoderConfig, dtype: jnp.dtype) -> int:
    """The size of one whole copy of the weights, without adapters."""
    return sum(weight.size for weight in Decoder(model).weights().values()) * dtype.itemsize


def engine_memory(
    engine: EngineSettings,
    context: int,
    model: DecoderConfig,
    devices: Sequence[jax.Device],
    dtype: jnp.dtype,
) -> dict[str, int]:
    """The bytes a device that the built-in engine holds for the whole run.

    `devices` are those of its host. SGLang holds nothing on them.
    """
    if engine.kind != "jax":
        return {}
    mesh = sampler_mesh(model, devices)
    weights = [
        jax.ShapeDtypeStruct(weight.shape, dtype, sharding=sharding(mesh, *weight.axes))
        for weight in Decoder(model).parameters().values()
    ]
    token_bytes = _cache_bytes_a_token(model, dtype, shards("heads", mesh))
    cache = cache_tokens(engine, context) * token_bytes
    return {"engine_weights": device_bytes(weights), "engine_cache": cache}


def server_cache_tokens(
    engine: EngineSettings, model: DecoderConfig, dtype: jnp.dtype, capacity: int
) -> int | None:
    """About how many tokens of KV cache each of the trainer's own SGLang servers has room for."""
    if not engine.server_gpus:
        return None
    ways = engine.tensor_parallel
    room = max(SERVER_SHARE * capacity - model_bytes(model, dtype) / ways, 0)
    return int(room / _cache_bytes_a_token(model, dtype, ways))


def _cache_bytes_a_token(model: DecoderConfig, dtype: jnp.dtype, ways: int) -> int:
    return 2 * model.layers * max(model.kv_heads // ways, 1) * model.head_dim * dtype.itemsize

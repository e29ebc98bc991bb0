"""What sampling needs of the devices, by arithmetic: neither engine's programs are compiled."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from codescout_jax.config.root import Config
from codescout_jax.engines.builtin.forward import sampler_mesh
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.sharding import sharding, shards
from codescout_jax.plan.programs import device_bytes

SERVER_SHARE = 0.8
"""About how much of a GPU SGLang gives to weights and KV cache together."""


def samples(config: Config) -> bool:
    return config.plays_episodes and bool(
        config.steps or config.data.validation or config.data.holdout
    )


def cache_tokens(config: Config) -> int:
    return config.engine.cache_tokens or config.engine.max_batch * config.rollout.context


def model_bytes(model: DecoderConfig, dtype: jnp.dtype) -> int:
    return sum(weight.size for weight in Decoder(model).weights().values()) * dtype.itemsize


def engine_memory(
    config: Config, model: DecoderConfig, devices: Sequence[jax.Device], dtype: jnp.dtype
) -> dict[str, int]:
    """Bytes that the built-in engine holds on a device for the whole run. `devices` are those of its host."""
    if config.engine.kind != "jax" or not samples(config):
        return {}
    mesh = sampler_mesh(model, devices)
    weights = [
        jax.ShapeDtypeStruct(weight.shape, dtype, sharding=sharding(mesh, *weight.axes))
        for weight in Decoder(model).parameters().values()
    ]
    cache = cache_tokens(config) * _cache_bytes_a_token(model, dtype, shards("heads", mesh))
    return {"engine_weights": device_bytes(weights), "engine_cache": cache}


def server_cache_tokens(
    config: Config, model: DecoderConfig, dtype: jnp.dtype, capacity: int
) -> int | None:
    """About how many tokens of KV cache each of the trainer's own SGLang servers has room for."""
    if not (samples(config) and config.engine.server_gpus):
        return None
    ways = config.engine.tensor_parallel
    room = max(SERVER_SHARE * capacity - model_bytes(model, dtype) / ways, 0)
    return int(room / _cache_bytes_a_token(model, dtype, ways))


def _cache_bytes_a_token(model: DecoderConfig, dtype: jnp.dtype, ways: int) -> int:
    return 2 * model.layers * max(model.kv_heads // ways, 1) * model.head_dim * dtype.itemsize

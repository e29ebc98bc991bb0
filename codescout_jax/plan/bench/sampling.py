"""The case for the built-in engine."""

import time

import jax
import numpy as np

from codescout_jax.config.model import MeshSettings, ModelSettings
from codescout_jax.config.rollout import Sampling
from codescout_jax.engines.builtin.batcher import Batcher
from codescout_jax.engines.builtin.streams import Stream
from codescout_jax.engines.protocol import Request
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.load import compute_dtype
from codescout_jax.models.sharding import make_mesh
from codescout_jax.plan.bench.measurement import Measurement
from codescout_jax.plan.bench.models import random_model

_GROUP_SIZE = 8


def sample(config: DecoderConfig, streams: int, prompt_tokens: int, new_tokens: int) -> Measurement:
    """Decode groups of eight that each share a prompt. Reading the prompts is timed apart."""
    devices = jax.local_devices()[:1]
    dtype = compute_dtype(ModelSettings(path="random"), devices[0])
    model = random_model(config, ModelSettings(path="random"), make_mesh(MeshSettings(), devices))
    groups = streams // _GROUP_SIZE
    batcher = Batcher(
        model,
        devices,
        dtype,
        context=prompt_tokens + new_tokens,
        max_batch=streams,
        cache_tokens=groups * prompt_tokens + streams * (new_tokens + 512),
    )
    batcher.load(model, 0)
    del model

    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(groups, prompt_tokens))
    for tokens in (2, new_tokens):  # The first round compiles.
        batcher.forget()
        for seed, prompt in enumerate(prompts.astype(np.int32).repeat(_GROUP_SIZE, axis=0)):
            batcher.queue.append(Stream(Request(prompt, tokens, (), Sampling(), seed)))
        start = time.perf_counter()
        batcher.step()
        first_token = time.perf_counter()
        while batcher.busy:
            batcher.step()
        end = time.perf_counter()

    decoded = streams * (new_tokens - 1)
    weights = config.matmul_weights_per_token + config.vocab_size * config.width
    attention = (
        2
        * (prompt_tokens + new_tokens / 2)
        * config.attention_layers
        * config.heads
        * config.head_dim
    )
    reading = {"prompt_tokens_per_second": prompts.size / (first_token - start)}
    return Measurement(decoded, end - first_token, 2 * decoded * (weights + attention), {**reading})

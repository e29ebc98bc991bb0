import asyncio
import os
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.model import ModelSettings
from codescout_jax.config.rollout import Sampling
from codescout_jax.engines.protocol import Request
from codescout_jax.engines.sglang.engine import SGLangEngine
from codescout_jax.models.source import ModelSource
from tests.models.helpers import our_logits

TEMPERATURE = 0.7


def sglang_python():
    """SGLANG_VENV, which launch/install_sglang.sh reads too, runs the tests on another release."""
    python = (
        Path(os.environ.get("SGLANG_VENV", Path(__file__).parents[3] / ".venv-sglang"))
        / "bin"
        / "python"
    )
    if not python.exists():
        pytest.fail(f"{python} is missing: run launch/install_sglang.sh cpu")
    return str(python)


def make_engine(folder, *, training=True, context=256, model=None, dtype="float32", **settings):
    source = ModelSource.open(ModelSettings(**{"path": "tiny-random", **(model or {})}))
    settings = EngineSettings(
        **{"kind": "sglang", "device": "cpu", "weights_dir": folder, **settings}
    )
    return SGLangEngine(
        settings,
        source,
        context=context,
        dtype=dtype,
        log_dir=folder / "logs",
        training=training,
    )


def request(prompt=(5, 6, 7, 8), tokens=8, stop=(), affinity="", temperature=TEMPERATURE):
    return Request(
        np.array(prompt, np.int32),
        tokens,
        stop,
        Sampling(temperature=temperature),
        2**62 + 7,
        affinity,
    )


def changed(model, seed):
    """Every weight moved, by far more than a training step would."""
    random = np.random.default_rng(seed)
    return model.with_weights(
        {
            name: jax.device_put(
                np.asarray(old) + random.normal(0, 0.05, old.shape).astype(np.float32), old.sharding
            )
            for name, old in model.weights().items()
        }
    )


def expected_logprobs(models, asked, generation):
    """What the trainer computes for each token, under the weights that the token is tagged with."""
    tokens, expected = (
        np.concatenate([asked.prompt, generation.tokens]),
        np.zeros(len(generation.tokens)),
    )
    for version in np.unique(generation.versions):
        logits = our_logits(models[version], np.pad(tokens, (0, 256 - len(tokens))))
        logits = (
            logits[len(asked.prompt) - 1 : len(tokens) - 1].astype(float)
            / asked.sampling.temperature
        )
        chosen = logits[np.arange(len(logits)), generation.tokens] - np.logaddexp.reduce(
            logits, axis=1
        )
        expected = np.where(generation.versions == version, chosen, expected)
    return expected


async def until(condition, seconds=300, every=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(every)


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]

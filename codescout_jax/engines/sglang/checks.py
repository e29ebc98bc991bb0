"""What `codescout doctor` asks of a config that uses SGLang. Nothing here starts or changes a server."""

import os
import subprocess
from collections.abc import Callable
from functools import partial

from codescout_jax.config.root import Config
from codescout_jax.engines.sglang.client import KEY_VARIABLE, Client
from codescout_jax.engines.sglang.devices import check_gpus
from codescout_jax.engines.sglang.process import find_python
from codescout_jax.engines.sglang.suitability import check_server
from codescout_jax.engines.sglang.weights import check_room, room_needed
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.source import ModelSource
from codescout_jax.runtime.background import run_coroutine

_PRINT_VERSION = "import importlib.metadata; print(importlib.metadata.version('sglang'))"


def sglang_checks(config: Config) -> list[tuple[str, Callable[[], str]]]:
    """Each says what it found, or raises CodeScoutError."""
    checks: list[tuple[str, Callable[[], str]]] = [
        (url, partial(_server, config, url)) for url in config.engine.urls
    ]
    if not config.engine.urls:
        checks.append(("SGLang", partial(_installation, config)))
    if config.engine.server_gpus:
        checks.append(("server GPUs", partial(_gpus, config)))
    if _trains(config):
        checks.append(("shared memory", partial(_room, config)))
    return checks


def _trains(config: Config) -> bool:
    return bool(config.steps or config.sft)


def _installation(config: Config) -> str:
    python = find_python(config.engine)
    done = subprocess.run(
        [python, "-c", _PRINT_VERSION], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise CodeScoutError(
            f"{python} has no SGLang. Run launch/install_sglang.sh, or change engine.python."
        )
    return f"{done.stdout.strip()} ({python})"


def _gpus(config: Config) -> str:
    check_gpus(config.engine)
    return ", ".join(map(str, config.engine.server_gpus))


def _room(config: Config) -> str:
    from codescout_jax.models.load import compute_dtype
    from codescout_jax.models.save import hf_shapes

    dtype = compute_dtype(config.model, config.engine.device).name
    needed = room_needed(hf_shapes(ModelSource.open(config.model, weights=False).config), dtype)
    check_room(config.engine.weights_dir, needed)
    return f"{config.engine.weights_dir} has room for two copies of the weights in {dtype} ({needed / 1e9:.2f} GB)"


def _server(config: Config, url: str) -> str:
    model = ModelSource.open(config.model, weights=False).hf_config("float32")

    async def examine() -> str:
        client = Client(url, os.environ.get(KEY_VARIABLE))
        try:
            description = await client.describe()
            check_server(
                url,
                description,
                config=model,
                context=config.rollout.context,
                training=_trains(config),
            )
            await client.check_health(config.engine.hang_timeout_seconds)
        finally:
            await client.close()
        return f"version {description.get('version', 'unknown')}, running {description.get('model_path')}"

    return run_coroutine(examine())

"""What `codescout doctor` asks of a run that uses SGLang. No check starts or changes a server."""

import os
import subprocess
from collections.abc import Callable
from functools import partial

from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.model import ModelSettings
from codescout_jax.engines.sglang.client import KEY_VARIABLE, Client
from codescout_jax.engines.sglang.compilers import check_compilers
from codescout_jax.engines.sglang.devices import check_gpus
from codescout_jax.engines.sglang.process import find_python
from codescout_jax.engines.sglang.suitability import check_server, takes_adapters
from codescout_jax.engines.sglang.weights import check_room, room_needed
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.source import ModelSource
from codescout_jax.runtime.background import run_coroutine

_PRINT_VERSION = "import importlib.metadata; print(importlib.metadata.version('sglang'))"


def sglang_checks(
    engine: EngineSettings, model: ModelSettings, *, context: int, training: bool
) -> list[tuple[str, Callable[[], str]]]:
    """Checks by name. Each says what it found, or raises CodeScoutError."""
    checks: list[tuple[str, Callable[[], str]]] = [
        (url, partial(_server, url, engine, model, context, training)) for url in engine.urls
    ]
    if not engine.urls:
        checks.append(("SGLang", partial(_installation, engine)))
    if engine.server_gpus:
        checks.append(("server GPUs", partial(_gpus, engine)))
        checks.append(("nvcc and g++", lambda: check_compilers(find_python(engine))))
    if training:
        checks.append(("shared memory", partial(_room, engine, model)))
    return checks


def _installation(engine: EngineSettings) -> str:
    python = find_python(engine)
    command = [str(python), "-c", _PRINT_VERSION]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CodeScoutError(
            f"{python} has no SGLang. Run launch/install_sglang.sh, or change engine.python."
        )
    return f"{done.stdout.strip()} ({python})"


def _gpus(engine: EngineSettings) -> str:
    check_gpus(engine)
    return ", ".join(map(str, engine.server_gpus))


def _room(engine: EngineSettings, model: ModelSettings) -> str:
    from codescout_jax.models.save import hf_shapes

    automatic = "float32" if engine.device == "cpu" else "bfloat16"
    dtype = automatic if model.compute_dtype == "auto" else model.compute_dtype
    try:
        source = ModelSource.open(model, weights=False)
    except CodeScoutError as error:
        raise CodeScoutError(f"Not checked, because the model can't be read. {error}") from error
    needed = room_needed(hf_shapes(source.config), dtype)
    check_room(engine.weights_dir, needed)
    return (
        f"{engine.weights_dir} has room for two copies of the weights in {dtype} "
        f"({needed / 1e9:.2f} GB)"
    )


def _server(
    url: str, engine: EngineSettings, model: ModelSettings, context: int, training: bool
) -> str:
    hf_config = ModelSource.open(model, weights=False).hf_config("float32")

    async def examine() -> str:
        client = Client(url, os.environ.get(KEY_VARIABLE))
        try:
            description = await client.describe()
            check_server(url, description, config=hf_config, context=context, training=training)
            if training and model.lora:
                takes_adapters(url, description, model.lora)
            await client.check_health(engine.hang_timeout_seconds)
        finally:
            await client.close()
        version = description.get("version", "unknown")
        return f"version {version}, running {description.get('model_path')}"

    return run_coroutine(examine())

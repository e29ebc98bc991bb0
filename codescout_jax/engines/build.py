"""The engine that a config names."""

from collections.abc import Sequence
from pathlib import Path

import jax

from codescout_jax.config.engine import EngineSettings
from codescout_jax.engines.builtin.engine import BuiltinEngine
from codescout_jax.engines.protocol import Engine
from codescout_jax.engines.sglang.engine import SGLangEngine
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.load import compute_dtype
from codescout_jax.models.source import ModelSource


def build_engine(
    settings: EngineSettings,
    source: ModelSource,
    devices: Sequence[jax.Device],
    *,
    context: int,
    log_dir: Path,
    training: bool,
    lock_step: bool,
    trainer_bytes: int = 0,
) -> Engine:
    """An engine that is not yet started.

    Only SGLang reads `log_dir`, and only the built-in one the last two.
    """
    dtype = compute_dtype(source.settings, devices[0])
    if settings.kind == "sglang":
        return SGLangEngine(
            settings, source, context=context, dtype=dtype.name, log_dir=log_dir, training=training
        )
    if settings.urls:
        raise CodeScoutError(
            "engine.urls names SGLang servers, but engine.kind is jax. Set engine.kind=sglang."
        )
    return BuiltinEngine(
        settings,
        source.config,
        devices,
        dtype,
        context=context,
        lock_step=lock_step,
        training=training,
        trainer_bytes=trainer_bytes,
    )

"""The sampler."""

from typing import Literal

from pydantic import PositiveInt

from codescout_jax.config.base import Settings


class EngineSettings(Settings):
    kind: Literal["jax", "sglang"] = "jax"
    """`jax` samples in the trainer's process, on its devices; `sglang` uses servers."""
    urls: tuple[str, ...] = ()
    """SGLang servers to attach to. With none, the trainer starts its own."""
    max_batch: PositiveInt = 16
    """`jax` only: the requests decoded together."""
    cache_tokens: PositiveInt | None = None
    """`jax` only: the size of the KV cache. By default, `max_batch` full contexts."""

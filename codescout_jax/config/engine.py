"""The sampler."""

from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from codescout_jax.config.base import Settings

# SGLang flags that must agree with the rest of the run, and what sets each instead.
_OWN_FLAGS = {
    flag: owner
    for owner, flags in {
        "model.path": "--model --model-path",
        "model.compute_dtype": "--dtype",
        "model.yarn": "--json-model-override-args",
        "rollout.context": "--context-length",
        "engine.device": "--device",
        "engine.servers": "--dp --dp-size --data-parallel-size",
        "engine.tensor_parallel": "--tp --tp-size --tensor-parallel-size",
        "engine.first_gpu": "--base-gpu-id",
        "the trainer, which keeps its servers private": "--host --port --api-key --admin-api-key",
    }.items()
    for flag in flags.split()
}


class EngineSettings(Settings):
    """What samples the tokens."""

    kind: Literal["jax", "sglang"] = "jax"
    """`jax` samples in the trainer's process, on its devices; `sglang` uses servers."""
    urls: tuple[str, ...] = ()
    """SGLang servers to attach to. With none, the trainer starts its own."""
    max_batch: PositiveInt = 16
    """`jax` only: the requests decoded together."""
    guessed_tokens: NonNegativeInt = 7
    """`jax` only: how far ahead a reply is guessed from earlier text. A right guess saves a
    step, and no guess changes what is sampled. 0 is off."""
    cache_tokens: PositiveInt | None = None
    """`jax` only: the size of the KV cache. By default, what the free memory holds, up to
    `max_batch` full contexts."""
    servers: PositiveInt = 4
    """`sglang` only: how many servers the trainer starts."""
    tensor_parallel: PositiveInt = 1
    """`sglang` only: the GPUs of each server."""
    first_gpu: NonNegativeInt = 4
    """`sglang` only: the servers take this GPU, as `nvidia-smi` numbers them, and those after
    it."""
    device: Literal["cuda", "cpu"] = "cuda"
    """`sglang` only: what the servers run on. `cpu` is for tests."""
    python: str | None = None
    """`sglang` only: an interpreter that has SGLang. By default, the one that
    `launch/install_sglang.sh` made."""
    server_args: tuple[str, ...] = ()
    """`sglang` only: more flags for each server, such as `--mem-fraction-static=0.8`."""
    replay_routing: bool = False
    """`sglang` only: train a mixture of experts on the experts that the sampler chose for each
    token."""
    weights_dir: Path = Path("/dev/shm")
    """`sglang` only: where new weights are handed over. It needs room for two copies, and every
    server must see it."""
    start_timeout_seconds: PositiveFloat = 900.0
    """`sglang` only: how long a server may take to start, or to load weights."""
    hang_timeout_seconds: PositiveFloat = 120.0
    """`sglang` only: a server that shows no sign of life for this long is treated as dead."""

    @property
    def server_gpus(self) -> tuple[int, ...]:
        """The GPUs of the servers that we start, as `nvidia-smi` numbers them."""
        if self.kind != "sglang" or self.urls or self.device != "cuda":
            return ()
        return tuple(range(self.first_gpu, self.first_gpu + self.servers * self.tensor_parallel))

    @field_validator("urls")
    @classmethod
    def _check_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        for parts in map(urlsplit, urls):
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("each URL must look like http://HOST:PORT")
            if parts.username or parts.password or parts.query or parts.fragment:
                raise ValueError(
                    "a URL holds no credentials or query; a key goes in SGLANG_ADMIN_API_KEY"
                )
        urls = tuple(url.rstrip("/") for url in urls)
        if len(set(urls)) < len(urls):
            raise ValueError("a server is listed twice")
        return urls

    @field_validator("server_args")
    @classmethod
    def _check_server_args(cls, arguments: tuple[str, ...]) -> tuple[str, ...]:
        for flag in (argument.partition("=")[0] for argument in arguments):
            if flag in _OWN_FLAGS:
                raise ValueError(f"{flag} is set by {_OWN_FLAGS[flag]}")
        return arguments

"""The Engine protocol over a pool of SGLang servers."""

import asyncio
import contextlib
import functools
import logging
import math
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from codescout_jax.config.engine import EngineSettings
from codescout_jax.engines.protocol import Generation, Request
from codescout_jax.engines.sglang.client import KEY_VARIABLE, ServerError
from codescout_jax.engines.sglang.compilers import check_compilers
from codescout_jax.engines.sglang.devices import check_gpus
from codescout_jax.engines.sglang.pool import Pool
from codescout_jax.engines.sglang.process import Launch, find_python
from codescout_jax.engines.sglang.server import Server, Shared
from codescout_jax.engines.sglang.suitability import check_server, takes_adapters
from codescout_jax.engines.sglang.sync import WeightSync, all_or_none
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.published import ExpertView, plain_name
from codescout_jax.models.source import PROCESSOR_FILES, TOKENIZER_FILES, ModelSource
from codescout_jax.models.stored import open_tensors

if TYPE_CHECKING:
    from codescout_jax.models.decoder import Decoder

logger = logging.getLogger(__name__)

_ATTEMPTS = 5
_COUNTS = (
    "requests",
    "continuations",
    "retries",
    "prompt_tokens",
    "cached_tokens",
    "server_failures",
    "server_recoveries",
)


@dataclass
class _Progress:
    """What a request has drawn so far. It survives aborts and changes of server."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routes: list[NDArray[np.int16]] = field(default_factory=list)
    failed_on: set[Server] = field(default_factory=set)


class SGLangEngine:
    """An `Engine` over SGLang servers: its own, or those in `engine.urls`.

    With `training`, it serves the weights that it is sent. Without, what the servers hold is
    version 0.
    """

    def __init__(
        self,
        settings: EngineSettings,
        source: ModelSource,
        *,
        context: int,
        dtype: str,
        log_dir: Path,
        training: bool,
    ) -> None:
        self.max_tokens = context
        self.merges_adapters = False
        self._settings = settings
        self._dtype = dtype
        self._training = training
        self._vocabulary = source.config.vocab_size
        self._config = source.config
        self._lora = source.settings.lora if training else None
        self._reports_routes = training and settings.replay_routing
        if self._reports_routes and not source.config.experts:
            raise CodeScoutError(
                f"engine.replay_routing is for a mixture of experts, and {source.settings.path} "
                "has none. Set it to false."
            )
        config = source.hf_config(dtype)
        check = functools.partial(
            check_server,
            config=config,
            context=context,
            training=training,
            routes=self._reports_routes,
        )
        if settings.urls:
            self._shared = Shared(settings, training, os.environ.get(KEY_VARIABLE), check)
        else:
            if self._lora and source.config.recurrence and "text_config" not in config:
                raise CodeScoutError(
                    "SGLang takes no adapters for a text-only save of Qwen3.5. "
                    "Use the published folder, or set engine.kind=jax."
                )
            check_gpus(settings)
            source.config.check_context(context)
            key = secrets.token_hex(32)
            python = find_python(settings)
            if settings.server_gpus:
                check_compilers(python)
            files = _weight_files(source, training)
            wanted = (*TOKENIZER_FILES, *PROCESSOR_FILES) if "vision_config" in config else ()
            others = tuple(path for path in source.folder.iterdir() if path.name in wanted)
            launch = Launch(
                settings, python, files, config, context, dtype, log_dir, key, self._lora, others
            )
            self._shared = Shared(settings, training, key, check, launch)
        count = len(settings.urls) or settings.servers
        self.servers = [Server(index, self._shared) for index in range(count)]
        self._pool = Pool(self.servers, settings.start_timeout_seconds)
        self._sync: WeightSync | None = None
        self._supervisors: list[asyncio.Task[None]] = []
        self._updating = asyncio.Lock()

    async def start(self) -> None:
        """Connect to every server. `max_tokens` falls to the lowest of their limits."""
        try:
            if self._training:
                self._sync = WeightSync(self.servers, self._shared, self._config, self._dtype)
            if not self._settings.urls:
                logger.info("Starting %d SGLang server(s).", len(self.servers))
            await all_or_none(server.connect() for server in self.servers)
        except BaseException:
            await self.close()
            raise
        limits = [server.description["max_req_input_len"] for server in self.servers]
        self.max_tokens = min(self.max_tokens, *limits)
        if self._sync and self._lora:
            able = [
                takes_adapters(own.client.url, own.description, self._lora) for own in self.servers
            ]
            self.merges_adapters = not all(able)
            self._sync.lora = None if self.merges_adapters else self._lora
        if not self._training:
            self._open_for_traffic()

    async def generate(self, request: Request) -> Generation:
        """After a server's failure, the request goes on from the tokens that it has."""
        self._check(request)
        self._shared.counts["requests"] += 1
        progress = _Progress()
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(ServerError),
            stop=stop_after_attempt(_ATTEMPTS),
            wait=wait_exponential(multiplier=0.25),
            before_sleep=lambda _: self._shared.counts.update(["retries"]),
            reraise=True,
        )
        await retrying(self._complete, request, progress)
        return Generation(
            np.array(progress.tokens, np.int32),
            np.array(progress.logprobs, np.float32),
            np.array(progress.versions, np.int32),
            "stop" if _has_stopped(request, progress) else "length",
            np.concatenate(progress.routes) if progress.routes else None,
        )

    async def update_weights(
        self, model: "Decoder", version: int, copied: Callable[[], None] = lambda: None
    ) -> None:
        """Write the weights, and have the servers load them. The first call proves that they do."""
        if self._sync is None:
            raise RuntimeError("Only an engine that was started for training takes weights.")
        async with self._updating:
            if self._shared.current:
                await self._sync.next(model, version, copied)
                return
            await self._sync.first(model, version, self.max_tokens)
            self._open_for_traffic()
            copied()

    def caller(self) -> contextlib.AbstractContextManager[None]:
        """Does nothing, since servers never batch in lock step."""
        return contextlib.nullcontext()

    def drain_metrics(self) -> dict[str, float]:
        """Counts and seconds since the last call, and how many servers are up now."""
        counts: dict[str, float] = {**dict.fromkeys(_COUNTS, 0), **self._shared.counts}
        self._shared.counts.clear()
        if self._sync:
            counts |= self._sync.seconds
            self._sync.seconds.clear()
        counts["servers_up"] = sum(server.up for server in self.servers)
        metrics = {f"engine/{name}": float(count) for name, count in counts.items()}
        return metrics | {"time/sampler_idle": mean(server.idle.lap() for server in self.servers)}

    async def close(self) -> None:
        """Stop its own servers, disconnect from others, and remove the weights' folder."""
        supervisors = self._supervisors
        self._supervisors = []
        for supervisor in supervisors:
            supervisor.cancel()
        for server in self.servers:
            server.given_up = True
            server.problem = "The engine was closed."
        endings = await asyncio.gather(*supervisors, return_exceptions=True)
        await asyncio.gather(*(server.disconnect() for server in self.servers))
        sync = self._sync
        if sync:
            self._sync = None
            await asyncio.to_thread(sync.close)
        for ending in endings:
            if isinstance(ending, Exception):
                raise ending

    def _open_for_traffic(self) -> None:
        for server in self.servers:
            server.up = True
            server.idle.lap()  # Starting up is not standing idle.
            self._supervisors.append(asyncio.create_task(server.supervise()))

    def _check(self, request: Request) -> None:
        length = len(request.prompt)
        if not length or length + request.max_new_tokens > self.max_tokens:
            raise CodeScoutError(
                f"A request needs a prompt, and must fit in {self.max_tokens} tokens. "
                f"This one has {length} and asks for {request.max_new_tokens} more."
            )
        ids = np.concatenate([request.prompt, np.array(request.stop_ids, np.int64)])
        outside = ids[(ids < 0) | (ids >= self._vocabulary)]
        if len(outside):  # Such an id would kill the server.
            raise CodeScoutError(
                f"Token id {outside[0]} is outside the model's vocabulary of {self._vocabulary}. "
                "Check that the tokenizer is this model's own."
            )

    async def _complete(self, request: Request, progress: _Progress) -> None:
        """Ask again until the request is finished.

        A server also ends a reply at an abort, and at an end token of its own that the request
        does not stop at.
        """
        while _is_unfinished(request, progress):
            server = await self._pool.choose(request.affinity, avoid=progress.failed_on)
            try:
                await self._extend(server, request, progress)
            except ServerError:
                progress.failed_on.add(server)
                raise

    async def _extend(self, server: Server, request: Request, progress: _Progress) -> None:
        prompt = request.prompt.tolist() + progress.tokens
        loads_before = server.loads
        tokens_left = request.max_new_tokens - len(progress.tokens)
        sampling = _sampling_params(request, tokens_left, server.description)
        routes_from = None
        if self._reports_routes:
            routes_from = request.routes_from + sum(map(len, progress.routes))
        reply = await server.generate(prompt, sampling, routes_from)
        where = f"The SGLang server at {server.client.url}"
        if not reply.tokens and server.loads == loads_before:
            raise ServerError(f"{where} gave up a request before its first token.")
        too_many = len(reply.tokens) > tokens_left
        if too_many or not all(0 <= token < self._vocabulary for token in reply.tokens):
            raise ServerError(
                f"{where} sent too many tokens, or one outside the model's vocabulary."
            )
        versions = self._sync.versions if self._sync else {}
        if self._training and not versions.keys() >= set(reply.labels):
            problem = (
                f"{where} used weights from outside this run: it restarted, or has another trainer."
            )
            server.fail(problem)
            raise ServerError(problem)
        if routes_from is not None and reply.tokens:
            read = len(prompt) + len(reply.tokens) - 1 - routes_from
            progress.routes.append(self._routes(reply.routes, read, where))
        progress.tokens += reply.tokens
        progress.logprobs += reply.logprobs
        progress.versions += [versions[label] if self._training else 0 for label in reply.labels]
        self._shared.counts.update(
            continuations=int(_is_unfinished(request, progress)),
            prompt_tokens=len(prompt),
            cached_tokens=reply.cached_tokens,
        )

    def _routes(self, reported: bytes, tokens: int, where: str) -> NDArray[np.int16]:
        experts = self._config.experts
        assert experts is not None
        shape = (tokens, self._config.layers, experts.per_token)
        if len(reported) != 4 * math.prod(shape):
            raise ServerError(f"{where} did not report the experts of each token that it read.")
        routes = np.frombuffer(reported, np.int32).reshape(shape)
        # A server that recorded nothing sends zeros, so a token's experts must differ.
        ranked = np.sort(routes)
        if ranked.min() < 0 or ranked.max() >= experts.count or not np.diff(ranked).all():
            raise ServerError(f"{where} reported experts that no router could have chosen.")
        return routes.astype(np.int16)


def _weight_files(source: ModelSource, training: bool) -> tuple[Path, ...]:
    """Checked here, because a server loads whatever part of a model it finds."""
    with open_tensors(source) as stored:
        for name, tensor in stored.items():
            is_renamed = name != plain_name(tensor.name) and not isinstance(tensor.view, ExpertView)
            if is_renamed and not training:  # In training, the trainer sends the weights.
                raise CodeScoutError(
                    f"{tensor.path} stores {name} as {tensor.name}, where SGLang may miss it. "
                    "Set engine.kind=jax, or load and save the model with transformers."
                )
        return tuple(sorted({tensor.path for tensor in stored.values()}))


def _has_stopped(request: Request, progress: _Progress) -> bool:
    return bool(progress.tokens) and progress.tokens[-1] in request.stop_ids


def _is_unfinished(request: Request, progress: _Progress) -> bool:
    return len(progress.tokens) < request.max_new_tokens and not _has_stopped(request, progress)


def _sampling_params(
    request: Request, max_new_tokens: int, description: dict[str, Any]
) -> dict[str, Any]:
    # A deterministic server gives every request without a seed the same one, so a group's episodes
    # would be identical. Any other server crashes when it is sent a seed.
    flags = ("enable_deterministic_inference", "enable_deterministic_sampling")
    seeded = any(description.get(flag) for flag in flags)
    return {
        "max_new_tokens": max_new_tokens,
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "top_k": request.sampling.top_k or -1,
        "stop_token_ids": [int(token) for token in request.stop_ids],
        "no_stop_trim": True,  # sglang-jax drops ids from its output without these two.
        "skip_special_tokens": False,
        **({"sampling_seed": request.seed % 2**31} if seeded else {}),
    }

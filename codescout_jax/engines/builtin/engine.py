"""The Engine protocol over the batcher, which runs in a thread of its own."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from codescout_jax.config.engine import EngineSettings
from codescout_jax.engines.builtin.batcher import Batcher
from codescout_jax.engines.builtin.memory import Footprint, device_memory
from codescout_jax.engines.builtin.streams import Stream
from codescout_jax.engines.protocol import Generation, Request
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder
from codescout_jax.runtime.stopwatch import IdleClock

logger = logging.getLogger(__name__)


class BuiltinEngine:
    """An `Engine` that samples in this process, on the trainer's devices.

    In lock step, a batch starts only when every caller is waiting, so what it holds never depends
    on timing. If it is `training` too, the cache's memory is the trainer's while nobody calls.
    `trainer_bytes` is the most that training will hold on a device, which the cache must leave room
    for.
    """

    merges_adapters = False

    def __init__(
        self,
        settings: EngineSettings,
        config: DecoderConfig,
        devices: Sequence[jax.Device],
        dtype: jnp.dtype,
        *,
        context: int,
        lock_step: bool = False,
        training: bool = False,
        trainer_bytes: int = 0,
    ) -> None:
        cache_tokens = settings.cache_tokens
        if cache_tokens and cache_tokens < context:
            raise CodeScoutError(
                f"engine.cache_tokens ({cache_tokens}) must hold one whole context ({context})."
            )
        self.max_tokens = context
        self._vocab_size = config.vocab_size
        self._lock_step = lock_step
        self._training = training
        self._settings = settings
        self._devices = devices
        self._dtype = dtype
        self._trainer_bytes = trainer_bytes
        self._batcher: Batcher | None = None  # Made with the first weights, when memory is known.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sampler")
        self._batcher_lock = asyncio.Lock()  # Held while that thread uses the batcher.
        self._changed = asyncio.Event()
        self._arrivals: list[Stream] = []
        self._replies: dict[Stream, asyncio.Future[Generation]] = {}
        self._callers = 0
        self._start_cold = False
        self._counts: Counter[str] = Counter()
        self._idle = IdleClock()

    async def start(self) -> None:
        """Start the task that feeds the batcher."""
        self._server = asyncio.create_task(self._serve())

    async def generate(self, request: Request) -> Generation:
        """Queue the request and wait for it. Cancelling the call frees its pages."""
        prompt = request.prompt
        new_tokens = request.max_new_tokens
        if not len(prompt) or new_tokens < 1 or len(prompt) + new_tokens > self.max_tokens:
            raise ValueError(
                f"{len(prompt)} + {new_tokens} tokens do not suit {self.max_tokens} of context"
            )
        if prompt.min() < 0 or prompt.max() >= self._vocab_size:
            raise CodeScoutError(
                "The prompt has ids outside the model's vocabulary: "
                "the tokenizer is another model's."
            )
        stream = Stream(request)
        reply = asyncio.get_running_loop().create_future()
        self._replies[stream] = reply
        self._arrivals.append(stream)
        self._changed.set()
        try:
            await asyncio.wait([reply, self._server], return_when=asyncio.FIRST_COMPLETED)
            if not reply.done():
                self._server.result()  # raises what stopped it
            return reply.result()
        finally:
            stream.cancelled = True
            del self._replies[stream]

    async def update_weights(
        self, model: Decoder, version: int, copied: Callable[[], None] = lambda: None
    ) -> None:
        """Copy the weights in, between two steps of the batcher."""
        async with self._batcher_lock:
            if self._batcher is None:
                self._batcher = await self._in_thread(self._new_batcher, model)
            await self._in_thread(self._batcher.load, model, version)
        copied()
        self._changed.set()

    @contextmanager
    def caller(self) -> Iterator[None]:
        """Count an episode among those that lock step waits for."""
        self._callers += 1
        try:
            yield
        finally:
            self._callers -= 1
            # Reusing the cache changes the last bits of a result, and a resumed run has an empty
            # one. So in lock step the last caller empties it, and a resumed run repeats exactly.
            self._start_cold |= self._lock_step and not self._callers
            self._changed.set()

    def drain_metrics(self) -> dict[str, float]:
        """The batcher's counts since the last call, and how long it had nothing to do."""
        counts = self._counts
        self._counts = Counter()
        return {**counts, "time/sampler_idle": self._idle.lap()}

    async def close(self) -> None:
        """Stop serving, and wait for the batcher's thread to end."""
        self._server.cancel()
        # If the task failed, its requests have already raised the error.
        await asyncio.gather(self._server, return_exceptions=True)
        await asyncio.to_thread(self._thread.shutdown)

    def _new_batcher(self, model: Decoder) -> Batcher:
        settings = self._settings
        context = self.max_tokens
        devices = self._devices
        limit, in_use = device_memory(devices)
        footprint = Footprint.of(model.config, model.lora, devices, self._dtype, settings.max_batch)
        tokens = footprint.cache_tokens(settings, context, limit, max(in_use, self._trainer_bytes))
        if tokens < context and devices[0].platform != "cpu":
            raise CodeScoutError(
                f"The device has room for {tokens:,} tokens of KV cache, and one context takes "
                f"{context:,}. Lower rollout.context; for training, `codescout plan` shows what "
                "else to change."
            )
        tokens = max(tokens, context)
        if not settings.cache_tokens and tokens < settings.max_batch * context:
            logger.info("The free memory holds a KV cache of %d tokens.", tokens)
        return Batcher(
            model,
            devices,
            self._dtype,
            context=context,
            max_batch=settings.max_batch,
            cache_tokens=tokens,
            guessed_tokens=settings.guessed_tokens,
        )

    async def _serve(self) -> None:
        while True:
            await self._changed.wait()
            async with self._batcher_lock:
                batcher = self._batcher
                if batcher:
                    await self._forget_if_due(batcher)
                    self._take_arrivals(batcher)
                if not batcher or batcher.version is None or not batcher.busy:
                    self._changed.clear()
                    continue
                with self._idle.busy():
                    finished = await self._in_thread(batcher.step)
                for stream, generation in finished:
                    if stream in self._replies:
                        self._replies[stream].set_result(generation)
                self._counts.update(batcher.counts)
                batcher.counts.clear()

    async def _forget_if_due(self, batcher: Batcher) -> None:
        if self._start_cold and not batcher.busy:
            await self._in_thread(batcher.rest if self._training else batcher.forget)
            self._start_cold = False

    def _take_arrivals(self, batcher: Batcher) -> None:
        self._arrivals = [stream for stream in self._arrivals if not stream.cancelled]
        if self._lock_step:
            if batcher.busy or len(self._arrivals) < self._callers:
                return
            self._arrivals.sort(key=lambda stream: (stream.request.affinity, stream.request.seed))
        batcher.queue += self._arrivals
        self._arrivals = []

    async def _in_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

"""The Engine protocol over the batcher, which runs in a thread of its own."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from codescout_jax.config.engine import EngineSettings
from codescout_jax.engines.builtin.batcher import Batcher, Stream
from codescout_jax.engines.protocol import Generation, Request
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder


class BuiltinEngine:
    """An `Engine` that samples in this process, on the trainer's devices.

    In lock step, a batch starts only when every caller is waiting, so what it holds never depends
    on timing.
    """

    def __init__(
        self,
        settings: EngineSettings,
        config: DecoderConfig,
        devices: Sequence[jax.Device],
        dtype: jnp.dtype,
        *,
        context: int,
        lock_step: bool = False,
    ) -> None:
        cache_tokens = settings.cache_tokens or settings.max_batch * context
        if cache_tokens < context:
            raise CodeScoutError(
                f"engine.cache_tokens ({cache_tokens}) must hold one whole context ({context})."
            )
        self.max_tokens = context
        self._vocab_size = config.vocab_size
        self._lock_step = lock_step
        self._batcher = Batcher(
            config,
            devices,
            dtype,
            context=context,
            max_batch=settings.max_batch,
            cache_tokens=cache_tokens,
        )
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sampler")
        self._batcher_lock = asyncio.Lock()  # Held while that thread uses the batcher.
        self._changed = asyncio.Event()
        self._arrivals: list[Stream] = []
        self._replies: dict[Stream, asyncio.Future[Generation]] = {}
        self._callers = 0
        self._start_cold = False
        self._counts: Counter[str] = Counter()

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

    async def update_weights(self, model: Decoder, version: int) -> None:
        """Copy the weights in, between two steps of the batcher."""
        async with self._batcher_lock:
            await self._in_thread(self._batcher.load, model, version)
        self._changed.set()

    @contextmanager
    def caller(self) -> Iterator[None]:
        """Count an episode among those that lock step waits for."""
        # Reusing the cache changes the last bits of a result, and a resumed run has an empty one.
        # So in lock step the first caller empties it, and a resumed run repeats exactly.
        self._start_cold |= self._lock_step and not self._callers
        self._callers += 1
        try:
            yield
        finally:
            self._callers -= 1
            self._changed.set()

    def drain_metrics(self) -> dict[str, float]:
        """The batcher's counts since the last call."""
        counts = self._counts
        self._counts = Counter()
        return dict(counts)

    async def close(self) -> None:
        """Stop serving, and wait for the batcher's thread to end."""
        self._server.cancel()
        # If the task failed, its requests have already raised the error.
        await asyncio.gather(self._server, return_exceptions=True)
        await asyncio.to_thread(self._thread.shutdown)

    async def _serve(self) -> None:
        while True:
            await self._changed.wait()
            async with self._batcher_lock:
                self._take_arrivals()
                if self._batcher.version is None or not self._batcher.busy:
                    self._changed.clear()
                    continue
                for stream, generation in await self._in_thread(self._batcher.step):
                    if stream in self._replies:
                        self._replies[stream].set_result(generation)
                self._counts.update(self._batcher.counts)
                self._batcher.counts.clear()

    def _take_arrivals(self) -> None:
        self._arrivals = [stream for stream in self._arrivals if not stream.cancelled]
        if self._lock_step:
            if self._batcher.busy or len(self._arrivals) < self._callers:
                return
            self._arrivals.sort(key=lambda stream: (stream.request.affinity, stream.request.seed))
        if self._start_cold:
            self._batcher.forget()
            self._start_cold = False
        self._batcher.queue += self._arrivals
        self._arrivals = []

    async def _in_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

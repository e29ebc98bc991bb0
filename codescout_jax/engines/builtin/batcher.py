"""Continuous batching: admit what fits, read its prompt, and draw a token for all that runs."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.engines.builtin.attention import PAGES_A_BLOCK, page_size
from codescout_jax.engines.builtin.forward import PagedDecoder, sampler_mesh
from codescout_jax.engines.builtin.pages import SCRATCH_PAGE, PagePool, page_key
from codescout_jax.engines.builtin.sampling import Draws
from codescout_jax.engines.builtin.states import Hops, StatePool, Trail
from codescout_jax.engines.protocol import Generation, Request
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.delta_rule import EMPTY


@dataclass(eq=False)
class Stream:
    """A request in progress. While it runs, the cache holds all of its tokens but the last."""

    request: Request
    cancelled: bool = False
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    """The `page_key` of each of its full pages."""
    trail: Trail | None = None
    """While it runs, in a model with recurrent layers."""

    def __post_init__(self) -> None:
        self.tokens: list[int] = self.request.prompt.tolist()
        self.random = np.random.default_rng(self.request.seed)

    def result(self) -> Generation | None:
        """None until it has drawn a stop token or reached its limit."""
        stopped = self.tokens[-1] in self.request.stop_ids
        if not stopped and len(self.logprobs) < self.request.max_new_tokens:
            return None
        sampled = np.array(self.tokens[len(self.request.prompt) :], np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        versions = np.array(self.versions, np.int32)
        return Generation(sampled, logprobs, versions, "stop" if stopped else "length")


class Batcher:
    """Runs streams from `queue` over one KV cache. Only one thread may use it at a time.

    It is made for models of the shape of `like`, and has no weights until `load`.
    """

    def __init__(
        self,
        like: Decoder,
        devices: Sequence[jax.Device],
        dtype: jnp.dtype,
        *,
        context: int,
        max_batch: int,
        cache_tokens: int,
    ) -> None:
        self._page = page_size(devices[0])
        pages = -(-cache_tokens // self._page) + 1
        self._table_width = -(-context // (self._page * PAGES_A_BLOCK)) * PAGES_A_BLOCK
        self._max_batch = max_batch
        # The only row counts that are ever compiled.
        powers = range(2, max_batch.bit_length() + 2)
        self._row_counts = sorted({min(2**power, max_batch) for power in powers})
        mesh = sampler_mesh(like.config, devices)
        self._decoder = PagedDecoder(like.config, like.lora, mesh, dtype, pages, max_batch)
        self._pool = PagePool(pages)
        self._states = StatePool(max_batch) if like.config.recurrence else None
        self._running: list[Stream] = []
        self.queue: deque[Stream] = deque()
        self.version: int | None = None
        self.counts: Counter[str] = Counter()

    @property
    def busy(self) -> bool:
        """Whether any stream runs or waits."""
        return bool(self._running or self.queue)

    def load(self, model: Decoder, version: int) -> None:
        """Take new weights. The cache is emptied, and running streams read their tokens again."""
        while self._running:
            self._retract()
        self.forget()
        self._decoder.load(model)
        self.version = version

    def forget(self) -> None:
        """Stop reusing what is in the cache now."""
        self._pool.forget()
        if self._states:
            self._states.forget()

    def step(self) -> list[tuple[Stream, Generation]]:
        """Draw one token for each stream that fits, and return those that finished."""
        for stream in [stream for stream in self._running if stream.cancelled]:
            self._stop(stream)
        self._make_room()
        self._admit()
        if not self._running:
            return []
        self._decode()
        finished = []
        for stream in list(self._running):
            result = stream.result()
            if result:
                finished.append((stream, result))
                self._stop(stream)
        return finished

    def _missing_pages(self, stream: Stream) -> int:
        return -(-len(stream.tokens) // self._page) - len(stream.pages)

    def _make_room(self) -> None:
        """Give each running stream a place for its next token, retracting some if need be."""
        while sum(map(self._missing_pages, self._running)) > self._pool.available:
            self._retract()
            self.counts["engine/retracted"] += 1
        for stream in self._running:
            stream.pages += [self._pool.allocate() for _ in range(self._missing_pages(stream))]

    def _admit(self) -> None:
        """Start queued streams while they fit, and read what the cache lacks of their prompts."""
        unread: list[tuple[Stream, int]] = []
        while self.queue and len(self._running) < self._max_batch:
            stream = self.queue[0]
            if stream.cancelled:
                self.queue.popleft()
                continue
            self._hash_full_pages(stream, len(stream.tokens) - 1)
            known = list(takewhile(self._pool.__contains__, stream.keys))
            if self._states:
                known = known[: self._states.pages_with_state(known)]
            stream.pages = [page for page in map(self._pool.find, known) if page is not None]
            # A spare page for each running stream, so that the newcomer is not retracted at once.
            if self._missing_pages(stream) + len(self._running) > self._pool.available:
                self._release(stream)
                break
            cached = len(stream.pages)
            stream.pages += [self._pool.allocate() for _ in range(self._missing_pages(stream))]
            # Pages are published before they are filled, so that the rest of the group shares them.
            for page, key in zip(stream.pages[cached:], stream.keys[cached:], strict=False):
                self._pool.publish(page, key)
            if self._states:
                stream.trail = self._states.start(stream.keys, cached)
            starts = range(cached * self._page, len(stream.tokens) - 1, self._page)
            unread += [(stream, start) for start in starts]
            self.counts["engine/prompt_tokens"] += len(stream.tokens)
            self.counts["engine/cached_tokens"] += cached * self._page
            self._running.append(self.queue.popleft())
        while unread:
            full_batches = [count for count in self._row_counts if count <= len(unread)]
            take = max(full_batches, default=len(unread))
            rows = unread[:take]
            tokens, positions, tables = self._batch(rows, self._page)
            hops = self._hops([self._prompt_hop(*row) for row in rows if self._states], len(tokens))
            self._decoder.read(tokens, positions, tables, hops)
            unread = unread[take:]

    def _decode(self) -> None:
        streams = self._running
        last_tokens = [(stream, len(stream.tokens) - 1) for stream in streams]
        tokens, positions, tables = self._batch(last_tokens, 1)
        settings = [stream.request.sampling for stream in streams]
        draws = np.ones((len(Draws._fields), len(tokens)), np.float32)
        for row, (stream, own) in enumerate(zip(streams, settings, strict=True)):
            uniform = stream.random.random(dtype=np.float32)
            draws[:, row] = (uniform, own.temperature, own.top_k or np.inf, own.top_p)
        truncate = any(own.temperature and (own.top_k or own.top_p < 1) for own in settings)
        hops = self._hops([self._token_hop(own) for own in streams if self._states], len(tokens))
        hidden = self._decoder.read(tokens, positions, tables, hops)
        drawn, logprobs = self._decoder.draw(hidden, Draws(*draws), truncate)
        if not np.isfinite(logprobs[: len(streams)]).all():
            raise CodeScoutError(
                f"The weights of policy version {self.version} give logits that are not finite."
            )
        assert self.version is not None
        for stream, token, logprob in zip(streams, drawn.tolist(), logprobs.tolist(), strict=False):
            if len(stream.tokens) % self._page == 0:
                self._hash_full_pages(stream, len(stream.tokens))
                self._pool.publish(stream.pages[-1], stream.keys[-1])
            stream.tokens.append(token)
            stream.logprobs.append(logprob)
            stream.versions.append(self.version)

    def _prompt_hop(self, stream: Stream, start: int) -> Hops:
        trail = stream.trail
        assert trail
        length = min(self._page, len(stream.tokens) - 1 - start)
        is_last_full_page = start + self._page == len(stream.keys) * self._page
        return trail.hop(trail.of_prompt if is_last_full_page else trail.working, length)

    def _token_hop(self, stream: Stream) -> Hops:
        trail = stream.trail
        assert trail and self._states
        self._states.release_shared(trail)  # Nothing is allocated before this step is done.
        if len(stream.tokens) % self._page:
            return trail.hop(trail.working, 1)
        self._hash_full_pages(stream, len(stream.tokens))
        trail.reply_key = stream.keys[-1]
        return trail.hop(trail.of_reply, 1)

    def _hops(self, hops: list[Hops], rows: int) -> Hops | None:
        padding = [Hops(EMPTY, EMPTY, 0)] * (rows - len(hops))
        return Hops(*np.array(hops + padding, np.int32).T) if self._states else None

    def _batch(
        self, rows: list[tuple[Stream, int]], width: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Tokens, positions and page tables for `width` tokens from each (stream, start)."""
        count = next(count for count in self._row_counts if count >= len(rows))
        tokens = np.zeros((count, width), np.int32)
        starts = np.zeros((count, 1), np.int32)
        tables = np.full((count, self._table_width), SCRATCH_PAGE, np.int32)
        for row, (stream, start) in enumerate(rows):
            own = stream.tokens[start : start + width]
            tokens[row, : len(own)] = own
            starts[row] = start
            tables[row, : len(stream.pages)] = stream.pages
        return tokens, starts + np.arange(width, dtype=np.int32), tables

    def _hash_full_pages(self, stream: Stream, length: int) -> None:
        for start in range(len(stream.keys) * self._page, length - self._page + 1, self._page):
            previous = stream.keys[-1] if start else b""
            stream.keys.append(page_key(previous, stream.tokens[start : start + self._page]))

    def _retract(self) -> None:
        """Free the newest stream's pages, and put it back at the front of the queue."""
        self.queue.appendleft(self._running[-1])
        self._stop(self._running[-1])

    def _stop(self, stream: Stream) -> None:
        self._running.remove(stream)
        self._release(stream)

    def _release(self, stream: Stream) -> None:
        self._pool.release(stream.pages)
        stream.pages = []
        if self._states and stream.trail:
            self._states.stop(stream.trail)
            stream.trail = None

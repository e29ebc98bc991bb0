"""Continuous batching: admit what fits, read its prompt, and draw a token for all that runs."""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import takewhile

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.engines.builtin.attention import PAGES_A_BLOCK, page_size
from codescout_jax.engines.builtin.forward import PagedDecoder, sampler_mesh
from codescout_jax.engines.builtin.guesses import Guess, Guesser, fit
from codescout_jax.engines.builtin.memory import prompt_rows, token_rows
from codescout_jax.engines.builtin.pages import PagePool, page_key
from codescout_jax.engines.builtin.states import Hops, StatePool
from codescout_jax.engines.builtin.streams import (
    BatchShape,
    Row,
    Stream,
    draws_for,
    seats_of,
    twins_among,
)
from codescout_jax.engines.protocol import Generation
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.delta_rule import EMPTY
from codescout_jax.runtime.heap import trim_heap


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
        guessed_tokens: int = 0,
    ) -> None:
        self._page = page_size(devices[0])
        pages = -(-cache_tokens // self._page) + 1
        self._max_batch = max_batch
        mesh = sampler_mesh(like.config, devices)
        self._decoder = PagedDecoder(like.config, like.lora, mesh, dtype, pages, max_batch)
        self._pool = PagePool(pages)
        self._states = StatePool(max_batch) if like.config.recurrence else None
        # A recurrent state can't be taken back after a wrong guess, and is a stream's own.
        can_guess = self._decoder.shares_reads and not self._states
        self._guessed_tokens = guessed_tokens if can_guess else 0
        self._guesser = Guesser()
        seats = None if self._states else max_batch * (1 + self._guessed_tokens)
        table_width = -(-context // (self._page * PAGES_A_BLOCK)) * PAGES_A_BLOCK
        self._prompts = BatchShape(prompt_rows(max_batch), self._page, self._page, table_width)
        most_rows = token_rows(max_batch, self._guessed_tokens)
        self._replies = BatchShape(most_rows, 1, self._page, table_width, seats)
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
        self._forget_cache()
        self._decoder.load(model)
        trim_heap()  # Of the old weights.
        self.version = version

    def forget(self) -> None:
        """Let no earlier request affect the next, even in the last bits of a result."""
        self._forget_cache()
        self._guesser = Guesser()

    def rest(self) -> None:
        """Forget, and leave the cache's memory to others until the next request."""
        self.forget()
        self._decoder.free_cache()
        trim_heap()

    def _forget_cache(self) -> None:
        self._pool.forget()
        if self._states:
            self._states.forget()

    def step(self) -> list[tuple[Stream, Generation]]:
        """Draw at least one token for each stream that fits, and return those that finished."""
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
                self._guesser.remember(stream.text, len(result.tokens))
                self._stop(stream)
        return finished

    def _missing_pages(self, stream: Stream) -> int:
        return max(-(-len(stream.tokens) // self._page) - len(stream.pages), 0)

    def _make_room(self) -> None:
        """Give each running stream a place for its next token, retracting some if need be."""
        while sum(map(self._missing_pages, self._running)) > self._pool.available:
            self._retract()
            self.counts["engine/retracted"] += 1
        for stream in self._running:
            stream.pages += [self._pool.allocate() for _ in range(self._missing_pages(stream))]

    def _admit(self) -> None:
        """Start queued streams while they fit, and read what the cache lacks of their prompts."""
        unread: list[Row] = []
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
            unread += [Row([stream], at, stream.tokens[at : at + self._page]) for at in starts]
            self.counts["engine/prompt_tokens"] += len(stream.tokens)
            self.counts["engine/cached_tokens"] += cached * self._page
            self._running.append(self.queue.popleft())
        while unread:
            full_batches = [count for count in self._prompts.row_counts if count <= len(unread)]
            take = max(full_batches, default=len(unread))
            rows = unread[:take]
            tokens, slots, tables = self._prompts.arrays(rows)
            hops = [self._prompt_hop(row.twins[0], row.start) for row in rows if self._states]
            self._decoder.read(tokens, slots, tables, self._hops(hops, len(tokens)))
            unread = unread[take:]

    def _decode(self) -> None:
        """One row for the last token of each set of twins, and one for each guess at the next."""
        streams = self._running
        groups = [[own] for own in streams] if self._states else twins_among(streams, self._page)
        guesses = fit([*map(self._guess, groups)], self._replies.row_counts)
        rows = []
        for twins, guessed in zip(groups, guesses, strict=True):
            known = twins[0].tokens
            for position, token in enumerate([known[-1], *guessed], len(known) - 1):
                rows.append(Row(twins, position, [token]))

        tokens, slots, tables = self._replies.arrays(rows)
        settings = [stream.request.sampling for stream in streams]
        truncate = any(own.temperature and (own.top_k or own.top_p < 1) for own in settings)
        hops = self._hops([self._token_hop(own) for own in streams if self._states], len(tokens))
        hidden = self._decoder.read(tokens, slots, tables, hops)
        drawn, logprobs = self._decoder.draw(hidden, draws_for(rows, slots), truncate)
        seats = seats_of(rows)
        if not np.isfinite(logprobs[: len(seats)]).all():
            raise CodeScoutError(
                f"The weights of policy version {self.version} give logits that are not finite."
            )

        moved: set[Stream] = set()
        for seat, (index, stream) in enumerate(seats):
            row = rows[index]
            if stream in moved:
                # A guess counts only if it, and each before it, is what the stream really drew.
                if stream.is_done or stream.tokens[row.start :] != row.tokens:
                    continue
                self.counts["engine/guessed_tokens"] += 1
            moved.add(stream)
            self._append(stream, int(drawn[seat]), float(logprobs[seat]))

    def _guess(self, twins: list[Stream]) -> Guess:
        """As far as all of them may go. They get the pages for it, if those are spare."""
        left = min(len(own.uniforms) - len(own.logprobs) - 1 for own in twins)
        if not (self._guessed_tokens and left):
            return Guess([], 0.0)
        guess = self._guesser.guess(twins[0].text, min(self._guessed_tokens, left))
        known = len(twins[0].tokens)
        for stream in twins:
            is_short = known + len(guess.tokens) > len(stream.pages) * self._page
            if is_short and self._pool.available > len(self._running):
                stream.pages.append(self._pool.allocate())
        room = min(len(own.pages) for own in twins) * self._page - known
        return guess._replace(tokens=guess.tokens[:room])

    def _append(self, stream: Stream, token: int, logprob: float) -> None:
        assert self.version is not None
        if len(stream.tokens) % self._page == 0:
            self._hash_full_pages(stream, len(stream.tokens))
            self._pool.publish(stream.pages[len(stream.keys) - 1], stream.keys[-1])
        stream.tokens.append(token)
        stream.text += chr(token)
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

"""Requests in progress, and the arrays of a batch of them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from codescout_jax.engines.builtin.attention import Slots
from codescout_jax.engines.builtin.guesses import as_text
from codescout_jax.engines.builtin.pages import SCRATCH_PAGE
from codescout_jax.engines.builtin.sampling import Draws
from codescout_jax.engines.builtin.states import Trail
from codescout_jax.engines.protocol import Generation, Request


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
        self.text = as_text(self.tokens)
        # One for each position, so that no draw depends on how many a step makes.
        random = np.random.default_rng(self.request.seed)
        self.uniforms = random.random(self.request.max_new_tokens, np.float32)

    @property
    def is_done(self) -> bool:
        """After a draw: whether it was a stop token, or the last that the limit allows."""
        return self.tokens[-1] in self.request.stop_ids or len(self.logprobs) == len(self.uniforms)

    def result(self) -> Generation | None:
        """None until it has drawn a stop token or reached its limit."""
        if not self.is_done:
            return None
        stopped = self.tokens[-1] in self.request.stop_ids
        sampled = np.array(self.tokens[len(self.request.prompt) :], np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        versions = np.array(self.versions, np.int32)
        return Generation(sampled, logprobs, versions, "stop" if stopped else "length")


class Row(NamedTuple):
    """Tokens that go through the model together: a page of a prompt, or one token of a reply."""

    twins: Sequence[Stream]
    """The streams that it serves. Each has a *seat*: its own copy of the keys, and its own draw."""
    start: int
    tokens: list[int]


def twins_among(streams: Sequence[Stream], page: int) -> list[list[Stream]]:
    """Grouped by their tokens and settings. A group's episodes often agree for many tokens."""
    groups: dict[Hashable, list[Stream]] = {}
    for stream in streams:
        rest = stream.text[len(stream.keys) * page :]
        key = (*stream.keys[-1:], rest, stream.request.sampling)
        groups.setdefault(key, []).append(stream)
    return list(groups.values())


@dataclass(frozen=True)
class BatchShape:
    """One of the two kinds of batch. Its row counts are the only ones that are ever compiled."""

    most_rows: int
    width: int
    page: int
    table_width: int
    seats: int | None = None
    """If rows may serve several streams."""

    @property
    def row_counts(self) -> list[int]:
        """The powers of two from 4, and the most."""
        powers = range(2, self.most_rows.bit_length() + 2)
        return sorted({min(2**power, self.most_rows) for power in powers})

    def arrays(self, rows: Sequence[Row]) -> tuple[np.ndarray, Slots, np.ndarray]:
        """Tokens, slots and page tables, padded."""
        count = next(count for count in self.row_counts if count >= len(rows))
        tokens = np.zeros((count, self.width), np.int32)
        positions = np.tile(np.arange(self.width, dtype=np.int32), (count, 1))
        tables = np.full((count, self.table_width), SCRATCH_PAGE, np.int32)
        for index, row in enumerate(rows):
            tokens[index, : len(row.tokens)] = row.tokens
            positions[index] += row.start
            tables[index, : len(row.twins[0].pages)] = row.twins[0].pages

        pages = np.full((self.seats or count, self.width), SCRATCH_PAGE, np.int32)
        sources = np.zeros(len(pages), np.int32)
        for seat, (index, stream) in enumerate(seats_of(rows)):
            pages[seat] = stream.pages[rows[index].start // self.page]
            sources[seat] = index
        offsets = positions[sources] % self.page
        return tokens, Slots(positions, pages, offsets, sources if self.seats else None), tables


def seats_of(rows: Sequence[Row]) -> list[tuple[int, Stream]]:
    """Each one's row and stream, in the order of a batch's arrays."""
    return [(index, stream) for index, row in enumerate(rows) for stream in row.twins]


def draws_for(rows: Sequence[Row], slots: Slots) -> Draws:
    """How to draw the token after each of these rows of one token."""
    settings = np.ones((3, len(slots.position)), np.float32)
    for index, row in enumerate(rows):
        own = row.twins[0].request.sampling
        settings[:, index] = (own.temperature, own.top_k or np.inf, own.top_p)
    uniform = np.zeros(len(slots.page), np.float32)
    for seat, (index, stream) in enumerate(seats_of(rows)):
        uniform[seat] = stream.uniforms[rows[index].start + 1 - len(stream.request.prompt)]
    temperature, top_k, top_p = settings
    return Draws(uniform, temperature, top_k, top_p, slots.row)

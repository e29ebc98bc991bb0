"""Attention over the paged KV cache: in plain XLA operations, or in a TPU's own kernel.

A batch is [rows, 1] when decoding and [rows, page] when reading prompts, and each row has its own
page table. The host knows every length, so it cuts the work into *passes* of one shape. The device
then never decides how long a loop is, and a GPU never has to stop and tell the host.

The functions of arrays see one device's heads.
"""

import logging
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.engines.builtin.pages import SCRATCH_PAGE
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.paths import UNSEEN

logger = logging.getLogger(__name__)

PAGES_A_BLOCK = 8
READERS = 8
"""The most rows that attend to one copy of a block."""

Cache = tuple[jax.Array, ...]
"""One layer's keys and values."""


class Slots(NamedTuple):
    """Where each token of a batch is, and where its key and value go."""

    position: Any  # [rows, width]
    page: Any  # [seats, width]
    offset: Any  # [seats, width]
    row: Any = None
    """[seats]: the row that fills each seat. Without it, each row is a seat."""


class Mixture(NamedTuple):
    """The softmax over the keys so far. Each array begins [rows, kv_heads, width × group]."""

    out: jax.Array
    """Not yet divided by `total`."""
    peak: jax.Array
    total: jax.Array


class PagedAttention(Protocol):
    """One way to lay out the cache, and to attend over it."""

    cache_axes: tuple[str | None, ...]
    """The logical axes of each of a cache's arrays."""
    shares_reads: bool
    """Whether rows that have the same pages read them once."""

    def cache_shapes(self, config: DecoderConfig, pages: int) -> list[tuple[int, ...]]:
        """Of one layer's arrays."""

    def passes(self, positions: np.ndarray, tables: np.ndarray) -> list[Any]:
        """The work of a batch, from positions [rows, width] and page tables [rows, pages]."""

    def write(self, cache: Cache, k: jax.Array, v: jax.Array, slots: Slots) -> Cache:
        """Store keys and values [seats, width, kv_heads, head_dim]."""

    def attend(
        self, q: jax.Array, cache: Cache, slots: Slots, work: Any, before: Mixture
    ) -> Mixture:
        """Add one pass to those before it. `q` is [rows, width, heads, head_dim]."""


def choose_attention(
    config: DecoderConfig, device: jax.Device, dtype: jnp.dtype, ways: int
) -> PagedAttention:
    """For a model whose heads are split among `ways` devices like this one."""
    if device.platform == "cpu":
        return BlockAttention(page_size(device), min_blocks=4)
    if device.platform == "tpu":
        own_heads = config.kv_heads // ways
        heads_tile = own_heads in (1, 2, 4) or own_heads % 8 == 0
        if dtype == jnp.bfloat16 and config.head_dim % 128 == 0 and heads_tile:
            return TpuAttention(page_size(device))
        logger.warning(
            "Sampling without the TPU's paged attention kernel. It needs bfloat16, heads of width "
            "128, and 1, 2, 4 or 8 key-value heads on a chip."
        )
    # A smaller pass would end before the host had sent the next.
    return BlockAttention(page_size(device), min_blocks=16)


def page_size(device: jax.Device) -> int:
    """The tokens in a page of the cache."""
    return 16 if device.platform == "cpu" else 128


def empty_mixture(q: jax.Array, kv_heads: int) -> Mixture:
    """That of queries which have seen no key yet."""
    out = jnp.zeros_like(_by_kv_head(q, kv_heads), jnp.float32)
    return Mixture(out, out[..., :1] + UNSEEN, out[..., :1])


def finish(mixture: Mixture, like: jax.Array) -> jax.Array:
    """Attention's output, in the shape and type of the queries."""
    rows, width, _, head_dim = like.shape
    out = mixture.out / jnp.where(mixture.total > 0, mixture.total, 1)  # Padding rows see nothing.
    by_token = out.reshape(rows, out.shape[1], width, -1, head_dim).swapaxes(1, 2)
    return by_token.reshape(like.shape).astype(like.dtype)


def _by_kv_head(q: jax.Array, kv_heads: int) -> jax.Array:
    """[rows, width, heads, head_dim] to [rows, kv_heads, width × group, head_dim]."""
    rows, width, _, head_dim = q.shape
    grouped = q.reshape(rows, width, kv_heads, -1, head_dim).swapaxes(1, 2)
    return grouped.reshape(rows, kv_heads, -1, head_dim)


class Blocks(NamedTuple):
    """One pass: runs of pages, each with the rows that attend to it."""

    rows: Any  # [blocks, 1 or READERS], padded with the number of rows
    start: Any  # [blocks]: the position of its first key
    pages: Any  # [blocks, PAGES_A_BLOCK]


class BlockAttention:
    """Lists the blocks of all the rows end to end, so a batch costs its tokens, not its longest.

    Decoding is bound by memory. So a block that several rows need is read once for all of them: a
    group's prompt, or the context of a stream's guesses.
    """

    cache_axes: tuple[str | None, ...] = ("heads",)
    shares_reads = True

    def __init__(self, page_size: int, min_blocks: int) -> None:
        self._page_size = page_size
        self._min_blocks = min_blocks

    def cache_shapes(self, config: DecoderConfig, pages: int) -> list[tuple[int, ...]]:
        """The keys, and the values."""
        return [(config.kv_heads, pages, self._page_size, config.head_dim)] * 2

    def passes(self, positions: np.ndarray, tables: np.ndarray) -> list[Any]:
        """A table's width is a multiple of PAGES_A_BLOCK."""
        span = PAGES_A_BLOCK * self._page_size
        by_block = tables.reshape(len(tables), -1, PAGES_A_BLOCK)
        starts = np.arange(by_block.shape[1], dtype=np.int32) * span
        is_needed = (starts <= positions[:, -1:]) & (by_block[..., 0] != SCRATCH_PAGE)
        row, column = np.nonzero(is_needed)
        each = Blocks(row.astype(np.int32)[:, None], starts[column], by_block[row, column])
        rows, width = positions.shape
        if width > 1:
            return self._cut(each, rows, size=rows)
        alone, shared = _share(each, rows)
        return self._cut(alone, rows, size=rows // 2) + self._cut(shared, rows, size=rows // 4)

    def _cut(self, blocks: Blocks, rows: int, size: int) -> list[Blocks]:
        size = max(size, self._min_blocks)
        spare = (0, -len(blocks.start) % size)
        padded = Blocks(
            np.pad(blocks.rows, (spare, (0, 0)), constant_values=rows),
            np.pad(blocks.start, spare),
            np.pad(blocks.pages, (spare, (0, 0)), constant_values=SCRATCH_PAGE),
        )
        firsts = range(0, len(padded.start), size)
        return [Blocks(*(part[first : first + size] for part in padded)) for first in firsts]

    def write(self, cache: Cache, k: jax.Array, v: jax.Array, slots: Slots) -> Cache:
        """See PagedAttention."""
        at = (jnp.arange(k.shape[2]), slots.page[..., None], slots.offset[..., None])
        return cache[0].at[at].set(k), cache[1].at[at].set(v)

    def attend(
        self, q: jax.Array, cache: Cache, slots: Slots, work: Blocks, before: Mixture
    ) -> Mixture:
        """See PagedAttention."""
        _, width, _, head_dim = q.shape
        kv_heads = len(cache[0])
        queries = _by_kv_head(q, kv_heads)
        blocks, readers = work.rows.shape

        def of_readers(x: jax.Array) -> jax.Array:  # To [blocks, heads, readers × queries, ...].
            own = x.at[work.rows].get(mode="clip").swapaxes(1, 2)
            return own.reshape(blocks, x.shape[1], -1, x.shape[-1])

        def by_reader(x: jax.Array) -> jax.Array:  # Back. A scatter then drops the padding.
            return x.reshape(blocks, kv_heads, readers, -1, x.shape[-1]).swapaxes(1, 2)

        at = (jnp.arange(kv_heads)[:, None], work.pages[:, None, :])
        k = cache[0][at].reshape(blocks, kv_heads, -1, head_dim)
        v = cache[1][at].reshape(k.shape)
        query_positions = jnp.repeat(slots.position, queries.shape[2] // width, axis=1)
        key_positions = work.start[:, None] + jnp.arange(k.shape[2])
        visible = key_positions[:, None, None] <= of_readers(query_positions[:, None, :, None])
        scores = _dot("bhqd,bhkd->bhqk", of_readers(queries), k) * head_dim**-0.5
        scores = jnp.where(visible, scores, UNSEEN)

        peak = before.peak.at[work.rows].max(by_reader(scores.max(-1, keepdims=True)))
        weights = jnp.exp(scores - of_readers(peak))
        fade = jnp.exp(before.peak - peak)
        mixed = _dot("bhqk,bhkd->bhqd", weights.astype(v.dtype), v)
        total = weights.sum(-1, keepdims=True)
        return Mixture(
            out=(before.out * fade).at[work.rows].add(by_reader(mixed)),
            peak=peak,
            total=(before.total * fade).at[work.rows].add(by_reader(total)),
        )


def _share(each: Blocks, rows: int) -> tuple[Blocks, Blocks]:
    """From blocks with a row each: those that no other row has, and the rest, grouped."""
    # By first use. Page numbers differ after a resume, and the order decides the sums' last bits.
    _, first_use, block = np.unique(each.pages, axis=0, return_index=True, return_inverse=True)
    order = np.argsort(first_use[block], kind="stable")
    each = Blocks(*(part[order] for part in each))
    firsts = np.flatnonzero(np.diff(each.pages, axis=0, prepend=-1).any(axis=1))
    counts = np.diff(firsts, append=len(order))
    rank = np.arange(len(order)) - np.repeat(firsts, counts)
    is_alone = np.repeat(counts == 1, counts)

    seat = rank[~is_alone] % READERS
    leaders = np.flatnonzero(~is_alone)[seat == 0]
    readers = np.full((len(leaders), READERS), rows, np.int32)
    readers[np.cumsum(seat == 0) - 1, seat] = each.rows[~is_alone, 0]
    alone = Blocks(*(part[is_alone] for part in each))
    return alone, Blocks(readers, each.start[leaders], each.pages[leaders])


def _dot(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(pattern, a, b, preferred_element_type=jnp.float32)


class TpuAttention:
    """JAX's ragged paged attention kernel, which reads the pages in place, in one pass."""

    cache_axes: tuple[str | None, ...] = (None, None, "heads")
    shares_reads = False

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size

    def cache_shapes(self, config: DecoderConfig, pages: int) -> list[tuple[int, ...]]:
        """One array, in which each head's key is followed by its value."""
        return [(pages, self._page_size, 2 * config.kv_heads, config.head_dim)]

    def passes(self, positions: np.ndarray, tables: np.ndarray) -> list[Any]:
        """The kernel takes the tables as they are."""
        return [tables]

    def write(self, cache: Cache, k: jax.Array, v: jax.Array, slots: Slots) -> Cache:
        """See PagedAttention."""
        pairs = jnp.stack([k, v], axis=3).reshape(*k.shape[:2], -1, k.shape[3])
        return (cache[0].at[slots.page, slots.offset].set(pairs),)

    def attend(
        self, q: jax.Array, cache: Cache, slots: Slots, work: jax.Array, before: Mixture
    ) -> Mixture:
        """To the kernel, each row is a sequence that ends with the row's queries."""
        from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

        rows, width, heads, head_dim = q.shape
        out = ragged_paged_attention(
            q.reshape(rows * width, heads, head_dim),
            cache[0],
            kv_lens=slots.position[:, -1] + 1,
            page_indices=work,
            cu_q_lens=jnp.arange(rows + 1) * width,
            num_seqs=jnp.array([rows]),
            sm_scale=head_dim**-0.5,
            # The kernel's own choice for shapes that it has no tuning for would not fit in VMEM.
            num_kv_pages_per_block=PAGES_A_BLOCK,
            num_queries_per_block=min(rows * width, 32),
        )
        out = _by_kv_head(out.reshape(q.shape), cache[0].shape[2] // 2).astype(jnp.float32)
        return Mixture(out, before.peak, jnp.ones_like(before.total))

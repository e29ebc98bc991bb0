"""An SFT run's rows: chosen, checked, encoded and spooled to disk in one pass, before it trains."""

import hashlib
import logging
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import grain
import numpy as np

from codescout_jax.chat.template import Chat
from codescout_jax.config.data import DataSettings
from codescout_jax.config.sft import SftSettings
from codescout_jax.data.cache import RowCache, content_key
from codescout_jax.data.conversations import ChosenRows, Ignored
from codescout_jax.data.encoding import Written
from codescout_jax.data.indices import read_indices
from codescout_jax.data.packed import trained_tokens
from codescout_jax.data.sources import HOLDOUT_SEED
from codescout_jax.data.spool import Spool
from codescout_jax.data.workers import Workers
from codescout_jax.episodes.records import Episode
from codescout_jax.errors import CodeScoutError

logger = logging.getLogger(__name__)

_ROWS_AHEAD = 8  # For each worker, so that one long row leaves none of them idle.


@dataclass
class _Counts:
    """What became of a source's rows. The tokens are the assistant's."""

    left_out: Counter[str] = field(default_factory=Counter)
    ignored: Ignored = field(default_factory=Ignored)
    rows: int = 0
    encoded_rows: int = 0
    cut_rows: int = 0
    empty_rows: int = 0
    kept_tokens: int = 0
    lost_tokens: int = 0

    def add(self, packed: bytes, max_tokens: int) -> None:
        kept, lost = trained_tokens(packed, max_tokens)
        self.rows += 1
        self.cut_rows += lost > 0
        self.empty_rows += kept == 0
        self.kept_tokens += kept
        self.lost_tokens += lost


def load_sft_rows(
    data: DataSettings,
    settings: SftSettings,
    chat: Chat,
    *,
    max_tokens: int,
    scratch: Path,
    cache: Path | None = None,
    unread: Collection[str] = (),
) -> tuple[Sequence[Episode], Sequence[Episode], str]:
    """The training rows, the validation rows, and a digest of the former's tokens and order.

    Encoded rows are kept in `cache`, or else in `scratch`. Fields named in `unread` are ignored.
    """
    if not isinstance(data.train, str) or not isinstance(data.validation, str | None):
        raise CodeScoutError(
            "`inject` makes tasks, not conversations. Set sft.source=scripted to train on them."
        )
    validation: Sequence[Episode] = ()
    with (
        closing(RowCache(cache or scratch / "conversations", chat)) as kept,
        closing(Workers(chat)) as workers,
    ):
        loader = _Loader(kept, workers, max_tokens, scratch, unread)
        spool, order = loader.spool(data.train, settings)
        if data.validation is not None:
            every_row = settings.model_copy(update={"rows": None})
            validation = _view(*loader.spool(data.validation, every_row))
    if data.holdout:
        order, held = _hold_out(order, data.holdout)
        validation = _view(spool, held)
    elif data.validation is None:
        logger.info(
            "There will be no validation loss: neither data.validation nor data.holdout is set."
        )
    fingerprint = hashlib.sha256(spool.digest.digest() + order.tobytes()).hexdigest()
    return _view(spool, order), validation, fingerprint


@dataclass(frozen=True)
class _Loader:
    """What the training rows and the validation rows share."""

    cache: RowCache
    workers: Workers
    max_tokens: int
    scratch: Path
    unread: Collection[str]

    def spool(self, source: str, settings: SftSettings) -> tuple[Spool, np.ndarray]:
        """The chosen rows as the file orders them, and their places in the order asked for."""
        indices = read_indices(settings.rows, settings.group) if settings.rows else []
        repeats = len(indices) - len(set(indices))
        if repeats:
            logger.warning(
                "%s repeats %d indices. Those rows are repeated too.", settings.rows, repeats
            )

        chosen = ChosenRows(source, indices)
        spool = Spool(self.scratch)
        counts = _Counts()
        place_in_spool: dict[int, int] = {}
        for index, name, packed in self._encoded(self._usable(chosen, settings, counts), counts):
            counts.add(packed, self.max_tokens)
            if indices:
                place_in_spool[index] = len(spool)
            spool.append(name, packed)
            if len(spool) % 5000 == 0:
                logger.info("%s: %d rows read so far.", source, len(spool))

        if chosen.missing is not None:
            raise CodeScoutError(
                f"{settings.rows} asks for row {chosen.missing}, "
                f"but {source} has {chosen.rows_read} rows, numbered from 0."
            )
        _report(source, chosen.rows_read, counts, self.max_tokens)
        if not indices:
            return spool, np.arange(len(spool), dtype=np.int64)
        order = [place_in_spool[index] for index in indices if index in place_in_spool]
        return spool, np.array(order, np.int64)

    def _usable(
        self, chosen: ChosenRows, settings: SftSettings, counts: _Counts
    ) -> Iterator[tuple[int, Written]]:
        for index, conversation in chosen:
            reading = conversation.read(settings, self.unread)
            counts.ignored.add(reading)
            if reading.left_out:
                counts.left_out[reading.left_out] += 1
            else:
                yield index, reading.written

    def _encoded(
        self, rows: Iterable[tuple[int, Written]], counts: _Counts
    ) -> Iterator[tuple[int, str, bytes]]:
        """Each row's index, name and packed ids, in order, from the cache or from the workers."""
        waiting: deque[tuple[int, str, bytes, bytes | Future[bytes]]] = deque()

        def oldest() -> tuple[int, str, bytes]:
            index, name, key, packed = waiting.popleft()
            if isinstance(packed, Future):
                packed = packed.result()
                self.cache.put(key, packed)
                counts.encoded_rows += 1
            return index, name, packed

        for index, written in rows:
            key = content_key(written)
            packed = self.cache.get(key) or self.workers.submit(written)
            waiting.append((index, written.name, key, packed))
            if len(waiting) > _ROWS_AHEAD * self.workers.count:
                yield oldest()
        while waiting:
            yield oldest()


def _report(source: str, rows_read: int, counts: _Counts, max_tokens: int) -> None:
    """Log what is used and what is lost. Raise if nothing is left to train on."""
    for line in counts.ignored.lines():
        logger.warning(line)
    left_out = counts.left_out.most_common()
    reasons = "".join(f" Left out {count}: {reason}." for reason, count in left_out)
    if not counts.rows:
        raise CodeScoutError(
            f"{source} gives no conversation to use, of {rows_read} rows.{reasons}"
        )
    if not counts.kept_tokens:
        raise CodeScoutError(
            f"No row of {source} has an assistant token in its first {max_tokens}. "
            "Raise sft.max_tokens."
        )
    logger.info(
        "%s: %d of %d rows, with %d assistant tokens.%s",
        source,
        counts.rows,
        rows_read,
        counts.kept_tokens,
        reasons,
    )
    cached = counts.rows - counts.encoded_rows
    logger.info("%d of them were encoded, and %d were in the cache.", counts.encoded_rows, cached)
    if counts.cut_rows:
        logger.warning(
            "%d of them are cut at %d tokens (sft.max_tokens), "
            "which loses %d assistant tokens; %d keep none.",
            counts.cut_rows,
            max_tokens,
            counts.lost_tokens,
            counts.empty_rows,
        )


def _hold_out(order: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split into training rows, in their order, and held-out rows. Repeats stay on one side."""
    distinct = np.unique(order)
    if count >= len(distinct):
        raise CodeScoutError(
            f"data.holdout is {count}, but data.train gives only {len(distinct)} rows. Lower it."
        )
    held = np.random.RandomState(HOLDOUT_SEED).permutation(distinct)[-count:]
    return order[~np.isin(order, held)], held


def _view(spool: Spool, order: np.ndarray) -> Sequence[Episode]:
    return grain.MapDataset.source(order).map(spool.__getitem__)

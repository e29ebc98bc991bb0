"""An SFT run's rows: chosen, checked, encoded and spooled to disk in one pass, before it trains."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grain
import numpy as np

from codescout_jax.chat.template import Chat
from codescout_jax.config.data import DataSettings
from codescout_jax.config.sft import SftSettings
from codescout_jax.data.conversations import ChosenRows
from codescout_jax.data.indices import read_indices
from codescout_jax.data.sources import HOLDOUT_SEED
from codescout_jax.data.spool import Spool
from codescout_jax.episodes.records import Episode
from codescout_jax.errors import CodeScoutError

logger = logging.getLogger(__name__)


@dataclass
class _Counts:
    """What became of a source's rows. The tokens are the assistant's."""

    left_out: Counter[str] = field(default_factory=Counter)
    rows: int = 0
    cut_rows: int = 0
    empty_rows: int = 0
    kept_tokens: int = 0
    lost_tokens: int = 0

    def add(self, row: Episode, max_tokens: int) -> None:
        kept = row.cut(max_tokens).sampled_tokens
        lost = row.sampled_tokens - kept
        self.rows += 1
        self.cut_rows += lost > 0
        self.empty_rows += kept == 0
        self.kept_tokens += kept
        self.lost_tokens += lost


def load_sft_rows(
    data: DataSettings, settings: SftSettings, chat: Chat, *, max_tokens: int, scratch: Path
) -> tuple[Sequence[Episode], Sequence[Episode], str]:
    """The training rows, the validation rows, and a digest of the former's tokens and order."""
    if not isinstance(data.train, str) or not isinstance(data.validation, str | None):
        raise CodeScoutError(
            "`inject` makes tasks, not conversations. Set sft.source=scripted to train on them."
        )
    spool, order = _spool(data.train, settings, chat, max_tokens, scratch)
    validation: Sequence[Episode] = ()
    if data.holdout:
        order, held = _hold_out(order, data.holdout)
        validation = _view(spool, held)
    elif data.validation is not None:
        every_row = settings.model_copy(update={"rows": None})
        held_spool, held = _spool(data.validation, every_row, chat, max_tokens, scratch)
        validation = _view(held_spool, held)
    else:
        logger.info(
            "There will be no validation loss: neither data.validation nor data.holdout is set."
        )
    fingerprint = hashlib.sha256(spool.digest.digest() + order.tobytes()).hexdigest()
    return _view(spool, order), validation, fingerprint


def _spool(
    source: str, settings: SftSettings, chat: Chat, max_tokens: int, scratch: Path
) -> tuple[Spool, np.ndarray]:
    """The chosen rows as the file orders them, and their places in the order asked for."""
    indices = read_indices(settings.rows) if settings.rows else []
    repeats = len(indices) - len(set(indices))
    if repeats:
        logger.warning(
            "%s repeats %d indices. Those rows are repeated too.", settings.rows, repeats
        )

    chosen = ChosenRows(source, indices)
    spool = Spool(scratch)
    counts = _Counts()
    place_in_spool: dict[int, int] = {}
    for index, conversation in chosen:
        row = conversation.encode(chat, settings)
        if row.untrained:
            counts.left_out[row.untrained] += 1
            continue
        counts.add(row, max_tokens)
        if indices:
            place_in_spool[index] = len(spool)
        spool.append(row)
        if len(spool) % 5000 == 0:
            logger.info("%s: %d rows encoded so far.", source, len(spool))

    if chosen.missing is not None:
        raise CodeScoutError(
            f"{settings.rows} asks for row {chosen.missing}, "
            f"but {source} has {chosen.rows_read} rows, numbered from 0."
        )
    _report(source, chosen.rows_read, counts, max_tokens)
    if not indices:
        return spool, np.arange(len(spool), dtype=np.int64)
    order = [place_in_spool[index] for index in indices if index in place_in_spool]
    return spool, np.array(order, np.int64)


def _report(source: str, rows_read: int, counts: _Counts, max_tokens: int) -> None:
    """Log what is used and what is lost. Raise if nothing is left to train on."""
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

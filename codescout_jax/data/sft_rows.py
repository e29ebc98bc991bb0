"""One pass over a run's conversations, before it trains: choose the rows, check and encode each, and spool them."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import grain
import numpy as np

from codescout_jax.chat.template import Chat
from codescout_jax.config.data import DataSettings
from codescout_jax.config.sft import SftSettings
from codescout_jax.data.conversations import Conversation, read_conversations
from codescout_jax.data.encoding import demonstration
from codescout_jax.data.indices import read_indices
from codescout_jax.data.sources import HOLDOUT_SEED
from codescout_jax.data.spool import Spool
from codescout_jax.episodes.records import Episode
from codescout_jax.errors import CodeScoutError

logger = logging.getLogger(__name__)

_ROUNDING = 1e-9  # A reward is a sum of floats.


def load_sft_rows(
    data: DataSettings, settings: SftSettings, chat: Chat, *, max_tokens: int, scratch: Path
) -> tuple[Sequence[Episode], Sequence[Episode], str]:
    """The training rows, the validation rows, and a fingerprint of the training rows' tokens and order."""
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
        validation = _view(
            *_spool(
                data.validation,
                settings.model_copy(update={"rows": None}),
                chat,
                max_tokens,
                scratch,
            )
        )
    else:
        logger.info(
            "There will be no validation loss: neither data.validation nor data.holdout is set."
        )
    return (
        _view(spool, order),
        validation,
        hashlib.sha256(spool.digest.digest() + order.tobytes()).hexdigest(),
    )


def _spool(
    source: str, settings: SftSettings, chat: Chat, max_tokens: int, scratch: Path
) -> tuple[Spool, np.ndarray]:
    """The chosen rows as the file orders them, and their places in the order asked for."""
    indices = read_indices(settings.rows) if settings.rows else []
    places: dict[int, int | None] = dict.fromkeys(indices)
    if len(places) < len(indices):
        logger.warning(
            "%s repeats %d indices. Those rows are repeated too.",
            settings.rows,
            len(indices) - len(places),
        )
    spool, left_out, counts = Spool(scratch), Counter[str](), Counter[str]()
    for index, conversation in enumerate(read_conversations(source)):
        counts["read"] += 1
        if indices and index not in places:
            continue
        if reason := _reason_to_skip(conversation, settings):
            left_out[reason] += 1
            continue
        row = demonstration(chat, conversation.row.place, *conversation.parse(), settings.history)
        kept = row.cut(max_tokens).sampled_tokens
        counts.update(
            written=row.sampled_tokens,
            kept=kept,
            cut=int(kept < row.sampled_tokens),
            empty=int(not kept),
        )
        if indices:
            places[index] = len(spool)
        spool.append(row)
        if len(spool) % 5000 == 0:
            logger.info("%s: %d rows encoded so far.", source, len(spool))

    if indices and max(indices) >= counts["read"]:
        raise CodeScoutError(
            f"{settings.rows} asks for row {max(indices)}, but {source} has {counts['read']} rows, numbered from 0."
        )
    _report(source, len(spool), counts, left_out, max_tokens)
    chosen = [places[index] for index in indices if places[index] is not None]
    return spool, np.array(chosen, np.int64) if indices else np.arange(len(spool), dtype=np.int64)


def _reason_to_skip(conversation: Conversation, settings: SftSettings) -> str | None:
    if conversation.flaw or settings.min_reward is None:
        return conversation.flaw
    is_low = conversation.reward(settings.reward_part) < settings.min_reward - _ROUNDING
    return "reward under sft.min_reward" if is_low else None


def _report(
    source: str | Path, rows: int, counts: Counter[str], left_out: Counter[str], max_tokens: int
) -> None:
    reasons = "".join(f" Left out {count}: {reason}." for reason, count in left_out.most_common())
    if not rows:
        raise CodeScoutError(
            f"{source} gives no conversation to use, of {counts['read']} rows.{reasons}"
        )
    if not counts["kept"]:
        raise CodeScoutError(
            f"No row of {source} has an assistant token in its first {max_tokens}. Raise sft.max_tokens."
        )
    logger.info(
        "%s: %d of %d rows, with %d assistant tokens.%s",
        source,
        rows,
        counts["read"],
        counts["kept"],
        reasons,
    )
    if counts["cut"]:
        logger.warning(
            "%d of them are cut at %d tokens (sft.max_tokens), which loses %d assistant tokens; %d keep none.",
            *(counts["cut"], max_tokens, counts["written"] - counts["kept"], counts["empty"]),
        )


def _hold_out(order: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """As for tasks, but the training rows keep their order, and a repeated row stays on one side."""
    distinct = np.unique(order)
    if count >= len(distinct):
        raise CodeScoutError(
            f"data.holdout is {count}, but data.train gives only {len(distinct)} rows. Lower it."
        )
    held = np.random.RandomState(HOLDOUT_SEED).permutation(distinct)[-count:]
    return order[~np.isin(order, held)], held


def _view(spool: Spool, order: np.ndarray) -> Sequence[Episode]:
    return grain.MapDataset.source(order).map(spool.__getitem__)

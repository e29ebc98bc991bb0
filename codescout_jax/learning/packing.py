"""From an update to the arrays of the train step. NumPy only: no model runs here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from codescout_jax.config.training import TrainerSettings
from codescout_jax.episodes.forest import Forest, RowBudget, pack
from codescout_jax.learning.losses import Terms
from codescout_jax.learning.updates import Update

# A recurrent layer keeps two spare chunks for each leaf. In a wide row, that is a quarter more.
_TOKENS_A_LEAF = 512
_MIN_LEAVES = 16


@dataclass(frozen=True)
class RowLayout:
    """The shapes that the step is compiled for."""

    budgets: list[RowBudget]
    """The widths that a row can have, narrowest first."""
    rows: int
    """In one micro-batch."""


@dataclass(frozen=True)
class Packed:
    """An update, as rows."""

    update: Update
    forest: Forest
    terms: Terms
    tokens: int
    """In the rows, padding aside."""
    probe: Forest | None = None
    """The rows of `update.probe`."""


def row_layout(
    trainer: TrainerSettings, context: int, unit: int, row_shards: int, *, recurrent: bool = False
) -> RowLayout:
    """Evenly spaced widths, each a whole number of `unit` tokens."""
    widest = trainer.row_tokens or context
    count = trainer.row_widths
    widths = {math.ceil(widest * share / count / unit) * unit for share in range(1, count + 1)}
    budgets = [
        RowBudget(
            tokens,
            targets=tokens * trainer.targets_per_token,
            leaves=max(_MIN_LEAVES, tokens // _TOKENS_A_LEAF) if recurrent else None,
        )
        for tokens in sorted(widths)
    ]
    return RowLayout(budgets, trainer.rows_per_device * row_shards)


def pack_update(update: Update, layout: RowLayout) -> Packed:
    """Each sampled token becomes one target, with its episode's weight and advantage."""
    forest, tokens = pack(update.episodes, layout.budgets, layout.rows)
    advantages = [
        np.broadcast_to(own, episode.sampled_tokens)
        for episode, own in zip(update.episodes, update.advantages, strict=True)
    ]
    weights = np.array(update.weights, np.float32)[forest.targets.episode]
    terms = Terms(
        np.where(forest.targets.place >= 0, weights, 0), for_each_target(forest, advantages)
    )
    probe = pack([update.probe], layout.budgets, layout.rows)[0] if update.probe else None
    return Packed(update, forest, terms, tokens, probe)


def for_each_target(forest: Forest, of_tokens: Sequence[np.ndarray]) -> np.ndarray:
    """[rows, targets], from a value for each sampled token of each episode that was packed."""
    targets = forest.targets
    places = np.flatnonzero(targets.place >= 0)
    # A call's targets lie together and in order, which this stable sort keeps.
    order = np.lexsort((targets.turn.flat[places], targets.episode.flat[places]))
    values = np.zeros(targets.place.shape, np.float32)
    values.flat[places[order]] = np.concatenate([np.zeros(0), *of_tokens])
    return values

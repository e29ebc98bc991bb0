"""The supervised stage. Which rows an update sees is settled here, before anything is packed."""

import math
from collections import Counter
from collections.abc import Sequence

import grain
import numpy as np

from codescout_jax.config.root import Config
from codescout_jax.data.encoding import cut
from codescout_jax.episodes.records import Episode
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.losses import Objective, imitation
from codescout_jax.learning.updates import Update, imitation_update
from codescout_jax.training.stages import Batch


class SftStage:
    name, temperature = "sft", 1.0

    def __init__(self, config: Config, rows: Sequence[Episode]) -> None:
        assert config.sft is not None
        self._settings, self._max_tokens, self._rows = config.sft, config.sft_tokens, len(rows)
        self._per_epoch = math.ceil(len(rows) / config.sft.batch_size)
        self.steps = self._per_epoch * config.sft.epochs
        self.optimizer = config.sft.optimizer
        self.objective: Objective = imitation
        order = grain.MapDataset.source(rows)
        mixed_seed = int(np.random.SeedSequence(config.seed).generate_state(1)[0])
        self._order = (order.shuffle(seed=mixed_seed) if config.sft.shuffle else order).repeat()

    def batch(self, done: int) -> Batch:
        epoch, index = divmod(done, self._per_epoch)
        within = range(self._rows)[index * self._settings.batch_size :][: self._settings.batch_size]
        return Batch(
            [
                cut_update(
                    [self._order[epoch * self._rows + row] for row in within], self._max_tokens
                )
            ]
        )


def cut_update(rows: Sequence[Episode], max_tokens: int) -> Update:
    """An SFT update on the first `max_tokens` of each row. What is cut off is counted."""
    kept = [cut(row, max_tokens) for row in rows]
    lost = [
        row.sampled_tokens - short.sampled_tokens for row, short in zip(rows, kept, strict=True)
    ]
    update = imitation_update(kept)
    update.sampled += sum(lost)
    update.dropped = Counter(length_limit=sum(lost))
    update.metrics = {"rows/count": len(rows), "rows/cut": sum(map(bool, lost))}
    return update


def validation_loss(config: Config, learner: Learner, rows: Sequence[Episode]) -> dict[str, float]:
    """The mean over all the supervised tokens, however they are batched."""
    assert config.sft is not None
    total, tokens, shortened = 0.0, 0, 0.0
    for start in range(0, len(rows), config.sft.batch_size):
        batch = [rows[index] for index in range(len(rows))[start : start + config.sft.batch_size]]
        update = cut_update(batch, config.sft_tokens)
        forest = learner.pack(update).forest
        total -= learner.logprobs(forest).sum(dtype=np.float64)
        tokens += int((forest.targets.place >= 0).sum())
        shortened += update.metrics["rows/cut"]
    loss = total / tokens if tokens else math.nan
    return {
        "validation/loss": float(loss),
        "validation/tokens": tokens,
        "rows/count": len(rows),
        "rows/cut": shortened,
    }

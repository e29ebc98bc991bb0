"""The two kinds of stage. To the loop, each is a source of updates with an objective and an optimizer."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import grain
import numpy as np

from codescout_jax.config.run import Config
from codescout_jax.config.training import OptimizerSettings
from codescout_jax.episodes.records import Episode, Group
from codescout_jax.training.learner import Learner
from codescout_jax.training.losses import Objective, imitation, policy_objective
from codescout_jax.training.updates import Update, imitation_update, policy_update

Position = dict[str, Any] | None


@dataclass
class Batch:
    """The updates between two points at which a run can be saved."""

    updates: list[Update]
    position: Position = None
    """Where the data stands after them, if the step alone does not say."""
    groups: list[list[Group]] = field(default_factory=list)
    """For each update, the episodes to store."""


class Stage(Protocol):
    name: str
    steps: int
    optimizer: OptimizerSettings
    objective: Objective
    temperature: float

    def batch(self, done: int) -> Batch:
        """What follows `done` updates of this stage."""


class SftStage:
    name, temperature = "sft", 1.0

    def __init__(self, config: Config, rows: Sequence[Episode]) -> None:
        assert config.sft is not None
        self._settings, self._max_tokens, self._rows = config.sft, config.sft_tokens, len(rows)
        self._per_epoch = math.ceil(len(rows) / config.sft.batch_size)
        self.steps = self._per_epoch * config.sft.epochs
        self.optimizer, self.objective = config.sft.optimizer, imitation
        order = grain.MapDataset.source(rows)
        mixed_seed = int(np.random.SeedSequence(config.seed).generate_state(1)[0])
        self._order = (order.shuffle(seed=mixed_seed) if config.sft.shuffle else order).repeat()

    def batch(self, done: int) -> Batch:
        epoch, index = divmod(done, self._per_epoch)
        within = range(self._rows)[index * self._settings.batch_size :][: self._settings.batch_size]
        return Batch([cut_update([self._order[epoch * self._rows + row] for row in within], self._max_tokens)])


def cut_update(rows: Sequence[Episode], max_tokens: int) -> Update:
    """An SFT update on the first `max_tokens` of each row. What is cut off is counted."""
    kept = [_cut(row, max_tokens) for row in rows]
    lost = [row.sampled_tokens - short.sampled_tokens for row, short in zip(rows, kept, strict=True)]
    update = imitation_update(kept)
    update.sampled += sum(lost)
    update.dropped = Counter(length_limit=sum(lost))
    update.metrics = {"rows/count": len(rows), "rows/cut": sum(map(bool, lost))}
    return update


def validation_loss(config: Config, learner: Learner, rows: Sequence[Episode]) -> dict[str, float]:
    """The mean over all the supervised tokens, however they are batched."""
    assert config.sft is not None
    total, tokens, cut = 0.0, 0, 0.0
    for start in range(0, len(rows), config.sft.batch_size):
        batch = [rows[index] for index in range(len(rows))[start : start + config.sft.batch_size]]
        update = cut_update(batch, config.sft_tokens)
        forest = learner.pack(update).forest
        total -= learner.logprobs(forest).sum(dtype=np.float64)
        tokens, cut = tokens + int((forest.targets.place >= 0).sum()), cut + update.metrics["rows/cut"]
    loss = total / tokens if tokens else math.nan
    return {"validation/loss": float(loss), "validation/tokens": tokens, "rows/count": len(rows), "rows/cut": cut}


def _cut(row: Episode, max_tokens: int) -> Episode:
    calls = [
        replace(call, sampled=call.sampled[:room], logprobs=call.logprobs[:room], versions=call.versions[:room])
        for call in row.calls
        if (room := max_tokens - len(call.prompt)) > 0
    ]
    return replace(row, calls=calls)


class RlStage:
    name = "rl"

    def __init__(
        self, config: Config, first_step: int, take: Callable[[int], tuple[list[Group], Position, dict[str, float]]]
    ) -> None:
        self._config, self._first_step, self._take = config, first_step, take
        self.steps, self.optimizer, self.temperature = config.steps, config.optimizer, config.rollout.temperature
        self.objective = policy_objective(config.loss)

    def batch(self, done: int) -> Batch:
        config, parts = self._config, self._config.loss.updates_per_batch
        groups, position, engine_counts = self._take(done // parts)
        shares = [groups[part::parts] for part in range(parts)]
        updates = [policy_update(share, config.loss, config.rollout.max_new_tokens) for share in shares]
        updates[0].metrics |= engine_counts
        for update, share in zip(updates, shares, strict=True):
            # A version is the step of its weights, and the engine gets new ones once a batch.
            versions = [call.versions for group in share for episode in group.episodes for call in episode.calls]
            ages = (self._first_step + done - np.concatenate([np.zeros(0, np.int32), *versions])) // parts
            update.metrics["policy/staleness_max"] = int(ages.max(initial=0))
            update.metrics["policy/staleness_mean"] = float(ages.sum() / max(len(ages), 1))
        return Batch(updates, position, shares)

"""Hold the weights, and carry an update through the train step one micro-batch at a time."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from codescout_jax.config.root import Config
from codescout_jax.config.training import OptimizerSettings
from codescout_jax.episodes.forest import (
    Forest,
    RowBudget,
    batch_widths,
    computed_places,
    empty_forest,
    pack,
)
from codescout_jax.learning.losses import Objective, Terms
from codescout_jax.learning.step import TrainState, TrainStep
from codescout_jax.learning.updates import Update
from codescout_jax.models.decoder import Decoder, Weights
from codescout_jax.models.kernels.choose import choose_kernel
from codescout_jax.models.load import compute_dtype, is_trained
from codescout_jax.models.sharding import sharding, shards
from codescout_jax.runs.checkpoints import Checkpoints

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    update: Update
    forest: Forest
    terms: Terms
    tokens: int
    """In the rows, padding aside."""


def row_budgets(config: Config, unit: int) -> list[RowBudget]:
    """Narrowest first, in whole units."""
    trainer = config.trainer
    widest, count = trainer.row_tokens or config.context, trainer.row_widths
    widths = {math.ceil(widest * share / count / unit) * unit for share in range(1, count + 1)}
    return [RowBudget(tokens, tokens * trainer.targets_per_token) for tokens in sorted(widths)]


def _shape_of_deleted(array: jax.Array) -> jax.ShapeDtypeStruct:
    like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    array.delete()
    return like


class Learner:
    def __init__(self, settings: Config, model: Decoder, mesh: Mesh) -> None:
        self._settings, self._mesh, self._shapes = settings, mesh, Decoder(model.config, model.lora)
        self.config = model.config
        self.dtype = compute_dtype(settings.model, mesh.devices.flat[0].platform)
        self.kernels = choose_kernel(
            settings.trainer.kernels, mesh.devices.flat[0], self.dtype, model.config
        )
        self.budgets = row_budgets(
            settings, math.lcm(self.kernels.tile, shards("tokens_alone", mesh))
        )
        self.rows = settings.trainer.rows_per_device * shards("rows", mesh)
        weights = model.weights()
        self.trained = {
            name: weight for name, weight in weights.items() if is_trained(name, settings.model)
        }
        self.frozen = {name: weight for name, weight in weights.items() if name not in self.trained}
        self._compiled: set[Any] = set()
        self.moments: Any = None
        self.reference: Weights | None = None
        """In place of the trained weights, these give the KL reference."""

    @property
    def model(self) -> Decoder:
        """Valid until the next update, which reuses its memory."""
        return self._shapes.with_weights(self.trained | self.frozen)

    def use(
        self, optimizer: OptimizerSettings, objective: Objective, temperature: float = 1.0
    ) -> None:
        self.step = TrainStep(
            self._shapes,
            self.trained,
            self._mesh,
            dtype=self.dtype,
            trainer=self._settings.trainer,
            optimizer=optimizer,
            objective=objective,
            temperature=temperature,
            kernels=self.kernels,
        )

    def reset_moments(self) -> None:
        self.moments = None  # first, so that two sets never share the memory
        self.moments = self.step.new_moments(self.trained)

    def fix_reference(self) -> None:
        """Adapters of zeros leave the base model."""
        copy = jnp.zeros_like if self._settings.model.lora else jnp.copy
        self.reference = {
            name: copy(weight.astype(self.dtype)) for name, weight in self.trained.items()
        }

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds. Frozen weights are not in it: they come from the model's own files."""
        items = {"weights": self.trained, "moments": self.moments and self.moments._asdict()}
        items["reference"] = None if self._settings.model.lora else self.reference
        return {name: arrays for name, arrays in items.items() if arrays}

    def restore(self, checkpoints: Checkpoints, step: int, names: Iterable[str]) -> None:
        for name in sorted(names):
            like = jax.tree.map(_shape_of_deleted, self.state()[name])  # or memory would hold both
            arrays = checkpoints.restore(step, name, like)
            if name == "weights":
                self.trained = arrays
            elif name == "moments":
                self.moments = optax.ScaleByAdamState(**arrays)
            else:
                self.reference = arrays

    def pack(self, update: Update, *, keep_old: bool = False) -> Packed:
        """With `keep_old`, the present log-probabilities are noted, for an update that will follow others."""
        if update.probe:
            sample, _ = pack([update.probe], self.budgets, self.rows)
            gaps = np.abs(self.logprobs(sample) - sample.targets.sampler_logprob)
            update.metrics["policy/logprob_gap"] = float(gaps[sample.targets.place >= 0].mean())
        forest, tokens = pack(update.episodes, self.budgets, self.rows)
        real, episode = forest.targets.place >= 0, forest.targets.episode
        weight, advantage = (
            np.where(real, np.array(x, np.float32)[episode], 0)
            for x in (update.weights, update.advantages)
        )
        old = self.logprobs(forest) if keep_old else None
        reference = self.logprobs(forest, self.reference) if self.reference else None
        return Packed(update, forest, Terms(weight, advantage, old, None, reference), tokens)

    def logprobs(self, forest: Forest, trained: Weights | None = None) -> np.ndarray:
        """[rows, targets], from a pass without gradients."""
        weights = (trained or self.trained) | self.frozen
        with jax.set_mesh(self._mesh):
            self._compile_every_width(self.step.score, [weights])
            parts = [self.step.score(weights, *part) for part in self._micro_batches(forest)]
        logprobs = np.zeros(forest.targets.place.shape, np.float32)
        for index, part in enumerate(jax.device_get(parts)):
            logprobs[index * self.rows : (index + 1) * self.rows, : part.shape[1]] = part
        return logprobs

    def gradient(self, packed: Packed) -> tuple[Weights, Counter[str]]:
        """The gradient of the whole update, and its diagnostics summed over the targets."""
        terms = packed.terms
        if terms.old_logprob is not None:
            real, episode = packed.forest.targets.place >= 0, packed.forest.targets.episode
            change = (self.logprobs(packed.forest) - terms.old_logprob)[real]
            mean_change = np.bincount(episode[real], change) / np.maximum(
                np.bincount(episode[real]), 1
            )
            terms = terms._replace(episode_ratio=np.exp(mean_change, dtype=np.float32)[episode])
        parts = []
        with jax.set_mesh(self._mesh):
            gradient = self.step.new_gradient(self.trained)
            self._compile_every_width(
                self.step.accumulate, [gradient, self.trained, self.frozen], terms
            )
            for part in self._micro_batches(packed.forest, terms):
                gradient, sums = self.step.accumulate(gradient, self.trained, self.frozen, *part)
                parts.append(sums)
        totals: Counter[str] = Counter()
        for sums in jax.device_get(parts):
            totals.update({name: value.item() for name, value in sums.items()})
        return gradient, totals

    def train(self, packed: Packed, rate: float) -> dict[str, float]:
        update, dropped = packed.update, Counter(packed.update.dropped)
        metrics = {"train/lr": rate, "train/loss": 0.0, "train/grad_norm": 0.0, "train/skipped": 1}
        trained = 0
        if packed.tokens:
            gradient, totals = self.gradient(packed)
            norm, trained = float(self.step.norm(gradient)), totals.pop("targets")
            metrics |= {"train/loss": totals.pop("loss"), "train/grad_norm": norm}
            metrics |= {name: total / trained for name, total in totals.items()}
            if math.isfinite(norm):
                with jax.set_mesh(self._mesh):
                    state = self.step.apply(TrainState(self.trained, self.moments), gradient, rate)
                self.trained, self.moments = jax.block_until_ready(state)
                metrics["train/skipped"] = 0
            else:
                logger.warning("The gradient is not finite, so this update was skipped.")
                dropped["nonfinite_gradient"], trained = trained, 0

        # `trained` was counted on the devices, so this holds only if every token that we did not drop got there.
        if trained + dropped.total() != update.sampled:
            raise RuntimeError(
                f"{update.sampled} tokens were sampled, but {trained} trained and {dropped} dropped."
            )
        counts = {"sampled": update.sampled, "trained": trained, "computed": packed.tokens}
        counts["padding"] = computed_places(packed.forest, self.budgets, self.rows) - packed.tokens
        counts |= {f"dropped/{reason}": count for reason, count in sorted(dropped.items()) if count}
        return (
            update.metrics | metrics | {f"tokens/{name}": count for name, count in counts.items()}
        )

    def _compile_every_width(
        self, program: jax.stages.Wrapped, weights: list[Weights], *terms: Terms
    ) -> None:
        """Now, so that no later step stalls on a width that it is the first to use."""
        variant = (
            program,
            jax.tree.structure(terms),
            tuple(array.dtype for array in jax.tree.leaves(weights)),
        )
        if len(self.budgets) == 1 or variant in self._compiled:
            return
        self._compiled.add(variant)
        forest = empty_forest(self.rows, self.budgets[-1])
        blank = jax.tree.map(lambda _: forest.targets.sampler_logprob, terms)
        for width in self.budgets:
            program.lower(*weights, *self._on_devices(forest, blank, 0, width)).compile()

    def _micro_batches(self, forest: Forest, *terms: Terms) -> Iterator[tuple[Any, ...]]:
        for index, width in enumerate(batch_widths(forest, self.budgets, self.rows)):
            yield self._on_devices(forest, terms, index * self.rows, width)

    def _on_devices(
        self, forest: Forest, terms: tuple[Terms, ...], start: int, width: RowBudget
    ) -> tuple[Any, ...]:
        def place(array: np.ndarray, columns: int) -> jax.Array:
            part = array[start : start + self.rows, :columns]
            return jax.make_array_from_callback(
                part.shape, sharding(self._mesh, "rows"), part.__getitem__
            )

        tokens, depths, ends = (place(array, width.tokens) for array in forest[:3])
        targets, *rest = jax.tree.map(
            partial(place, columns=width.targets), (forest.targets, *terms)
        )
        return Forest(tokens, depths, ends, targets), *rest

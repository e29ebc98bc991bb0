"""Hold the weights, and carry updates through the train step one micro-batch at a time."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.episodes.forest import (
    Forest,
    RowBudget,
    Targets,
    batch_widths,
    computed_places,
    empty_forest,
)
from codescout_jax.learning.losses import Terms
from codescout_jax.learning.packing import Packed
from codescout_jax.learning.step import Compute, Method, TrainState, TrainStep
from codescout_jax.models.decoder import Decoder, Weights
from codescout_jax.models.names import kept_dtype
from codescout_jax.models.sharding import sharding
from codescout_jax.runtime.heap import trim_heap

logger = logging.getLogger(__name__)

Restore = Callable[[str, Any], Any]
"""From an item's name in `Learner.state`, and its arrays, to the saved ones."""


class Scorer:
    """A model that gives the targets of a forest their log-probabilities."""

    def __init__(self, compute: Compute, model: Decoder, method: Method) -> None:
        self.compute = compute
        self.programs = TrainStep(compute, model, method)
        self.trained, self.frozen = compute.split(model)
        self._compiled: set[Any] = set()

    def logprobs(self, forest: Forest, trained: Weights | None = None) -> np.ndarray:
        """[rows, targets], from a pass without gradients."""
        weights = (trained or self.trained) | self.frozen
        with jax.set_mesh(self.compute.mesh):
            self._compile_every_width(self.programs.score, [weights], forest)
            parts = [self.programs.score(weights, *part) for part in self._micro_batches(forest)]
        rows = self.compute.layout.rows
        logprobs = np.zeros(forest.targets.place.shape, np.float32)
        for index, part in enumerate(jax.device_get(parts)):
            logprobs[index * rows : (index + 1) * rows, : part.shape[1]] = part
        return logprobs

    def _compile_every_width(
        self, program: jax.stages.Wrapped, weights: list[Weights], like: Forest, *terms: Terms
    ) -> None:
        """Now, so that no later step stalls on a width that it is the first to use."""
        layout = self.compute.layout
        dtypes = tuple(array.dtype for array in jax.tree.leaves(weights))
        variant = (program, jax.tree.structure((like, terms)), dtypes)
        if len(layout.budgets) == 1 or variant in self._compiled:
            return
        self._compiled.add(variant)
        forest = empty_forest(layout.rows, layout.budgets[-1])._replace(routes=like.routes)
        blank = jax.tree.map(lambda _: forest.targets.sampler_logprob, terms)
        for width in layout.budgets:
            program.lower(*weights, *self._on_devices(forest, blank, 0, width)).compile()
        trim_heap()  # Of the compiler's leavings.

    def _micro_batches(self, forest: Forest, *terms: Terms) -> Iterator[tuple[Any, ...]]:
        layout = self.compute.layout
        for index, width in enumerate(batch_widths(forest, layout.budgets, layout.rows)):
            yield self._on_devices(forest, terms, index * layout.rows, width)

    def _on_devices(
        self, forest: Forest, terms: tuple[Terms, ...], start: int, width: RowBudget
    ) -> tuple[Any, ...]:
        """The micro-batch that begins at row `start`, cut to `width`."""
        by_rows = sharding(self.compute.mesh, "rows")

        def to_devices(array: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(array.shape, by_rows, array.__getitem__)

        rows = slice(start, start + self.compute.layout.rows)
        own_terms = jax.tree.map(lambda array: array[rows, : width.targets], terms)
        return jax.tree.map(
            to_devices, (self.programs.micro_batch(forest, rows, width), *own_terms)
        )


class Learner(Scorer):
    """One stage's weights, optimizer state and KL reference. It is ready as soon as it is made.

    It takes over the model's arrays, which its first update destroys. `restore` is for a stage that
    goes on from a checkpoint.
    """

    def __init__(
        self, compute: Compute, model: Decoder, method: Method, restore: Restore | None = None
    ) -> None:
        super().__init__(compute, model, method)
        self._method = method
        self._shapes = Decoder(model.config, model.lora)
        self.moments = self.programs.new_moments(self.trained)

        self.reference: Weights | None = None
        """In place of the trained weights, these give the KL reference."""
        if method.needs_reference:
            copy = jnp.zeros_like if model.lora else jnp.copy  # Zero adapters leave the base model.
            self.reference = {
                name: copy(own.astype(kept_dtype(name, compute.dtype)))
                for name, own in self.trained.items()
            }

        if restore and "moments" in self.state():
            self.moments = restore("moments", self.moments)
        if restore and "reference" in self.state():
            self.reference = restore("reference", self.reference)

    @property
    def model(self) -> Decoder:
        """Valid until the next update, which reuses its memory."""
        return self._shapes.with_weights(self.trained | self.frozen)

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds. Frozen weights come from the model's own files."""
        reference = None if self._shapes.lora else self.reference
        items = {"weights": self.trained, "moments": self.moments, "reference": reference}
        return {name: arrays for name, arrays in items.items() if jax.tree.leaves(arrays)}

    def train(self, batch: Sequence[Packed], rates: Sequence[float]) -> Iterator[dict[str, float]]:
        """Make updates that were all sampled from the present weights, and yield their metrics."""
        gaps = [self._probe_gap(packed) for packed in batch]
        # The first update needs no pass for its old log-probabilities: they are its current ones.
        ready = [batch[0], *map(self.with_old_logprobs, batch[1:])]
        for packed, rate, gap in zip(ready, rates, gaps, strict=True):
            yield packed.update.metrics | gap | self._update(packed, rate)

    def with_old_logprobs(self, packed: Packed) -> Packed:
        """With the present log-probabilities as the old ones, for an update that follows others."""
        terms = packed.terms._replace(old_logprob=self.logprobs(packed.forest))
        return replace(packed, terms=terms)

    def gradient(self, packed: Packed) -> tuple[Weights, Counter[str]]:
        """The gradient of the whole update, and its diagnostics summed over the targets."""
        terms = self._all_terms(packed)
        parts = []
        with jax.set_mesh(self.compute.mesh):
            gradient = self.programs.new_gradient(self.trained)
            weights = [self.trained, self.frozen]
            program = self.programs.accumulate
            self._compile_every_width(program, [gradient, *weights], packed.forest, terms)
            for part in self._micro_batches(packed.forest, terms):
                gradient, sums = program(gradient, *weights, *part)
                parts.append(sums)
        totals: Counter[str] = Counter()
        for sums in jax.device_get(parts):
            totals.update({name: value.item() for name, value in sums.items()})
        return gradient, totals

    def _update(self, packed: Packed, rate: float) -> dict[str, float]:
        metrics = {"train/lr": rate, "train/loss": 0.0, "train/grad_norm": 0.0, "train/skipped": 1}
        if not packed.tokens:
            return metrics | self._token_counts(packed, Counter(), trained=0)

        gradient, totals = self.gradient(packed)
        norm = float(self.programs.norm(gradient))
        targets = totals.pop("targets")
        metrics |= {"train/loss": totals.pop("loss"), "train/grad_norm": norm}
        metrics |= {name: total / targets for name, total in totals.items()}
        if not math.isfinite(norm):
            logger.warning("The gradient is not finite, so this update was skipped.")
            lost = Counter(nonfinite_gradient=targets)
            return metrics | self._token_counts(packed, lost, trained=0)

        with jax.set_mesh(self.compute.mesh):
            state = self.programs.apply(TrainState(self.trained, self.moments), gradient, rate)
        self.trained, self.moments = jax.block_until_ready(state)
        return metrics | {"train/skipped": 0} | self._token_counts(packed, Counter(), targets)

    def _token_counts(self, packed: Packed, lost: Counter[str], trained: int) -> dict[str, float]:
        """`trained` was counted on the devices, so this proves that no token went missing."""
        sampled = packed.update.sampled
        dropped = packed.update.dropped + lost
        if trained + dropped.total() != sampled:
            raise RuntimeError(
                f"{sampled} tokens were sampled, but {trained} trained and {dropped} dropped."
            )
        layout = self.compute.layout
        padding = computed_places(packed.forest, layout.budgets, layout.rows) - packed.tokens
        return {
            "tokens/sampled": sampled,
            "tokens/trained": trained,
            "tokens/computed": packed.tokens,
            "tokens/padding": padding,
            **{f"tokens/dropped/{reason}": count for reason, count in dropped.items()},
        }

    def _probe_gap(self, packed: Packed) -> dict[str, float]:
        if packed.probe is None:
            return {}
        targets = packed.probe.targets
        gaps = np.abs(self.logprobs(packed.probe) - targets.sampler_logprob)
        return {"policy/logprob_gap": float(gaps[targets.place >= 0].mean())}

    def _all_terms(self, packed: Packed) -> Terms:
        """Adds those that take a pass without gradients."""
        terms = packed.terms
        if self.reference:
            own_routing = packed.forest._replace(routes=None)
            terms = terms._replace(reference_logprob=self.logprobs(own_routing, self.reference))
        if self._method.teacher:
            terms = terms._replace(teacher_logprob=self._method.teacher(packed))
        if terms.old_logprob is None and not self._method.needs_sampler_ratio:
            return terms
        targets = packed.forest.targets
        current = self.logprobs(packed.forest)
        old = current if terms.old_logprob is None else terms.old_logprob
        if terms.old_logprob is not None:
            terms = terms._replace(episode_ratio=_episode_ratios(targets, current - old))
        if self._method.needs_sampler_ratio:
            ratios = _episode_ratios(targets, old - targets.sampler_logprob)
            terms = terms._replace(sampler_ratio=ratios)
        return terms


def _episode_ratios(targets: Targets, log_ratios: np.ndarray) -> np.ndarray:
    """For each target, the geometric mean of its episode's ratios."""
    is_target = targets.place >= 0
    episode = targets.episode[is_target]
    means = np.bincount(episode, log_ratios[is_target]) / np.maximum(np.bincount(episode), 1)
    return np.exp(means, dtype=np.float32)[targets.episode]

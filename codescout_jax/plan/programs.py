"""The programs of a run, traced by its own TrainStep on shapes in place of arrays."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from codescout_jax.config.root import Config
from codescout_jax.episodes.forest import empty_forest
from codescout_jax.learning.losses import Terms
from codescout_jax.learning.step import Compute, Method, TrainState, TrainStep
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.sharding import sharding


@dataclass(frozen=True)
class Program:
    """One jitted function of a stage, traced and ready to compile."""

    stage: str
    name: str
    lowered: jax.stages.Lowered
    resident: dict[str, int]
    """The bytes of the trainer's arrays on a device while it runs, its arguments or not."""
    resident_arguments: int
    """The part of those that the compiler counts too."""


def device_bytes(arrays: Any) -> int:
    """The bytes that one device holds of a tree of sharded arrays, or of their shapes."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
    )


def programs(config: Config, compute: Compute, model: Decoder) -> Iterator[Program]:
    """Those of each stage, in the order in which they first run."""
    if config.sft:
        method = Method.sft(config.sft.optimizer)
        holds_out = bool(config.data.validation or config.data.holdout)
        scores = holds_out and not config.plays_episodes
        yield from _stage("sft", compute, model, method, reuses_batch=False, validates=scores)
    if config.steps:
        method = Method.rl(config.effective_loss, config.optimizer, config.rollout.temperature)
        reuses = config.loss.updates_per_batch > 1
        yield from _stage("rl", compute, model, method, reuses_batch=reuses, validates=False)


def _stage(
    stage: str,
    compute: Compute,
    model: Decoder,
    method: Method,
    *,
    reuses_batch: bool,
    validates: bool,
) -> Iterator[Program]:
    mesh = compute.mesh
    kl = method.needs_reference

    def rows(array: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding(mesh, "rows"))

    def program(name: str, function: Any, *arguments: Any, gradient: Any = None) -> Program:
        held = {
            "weights": (trained, frozen),
            "optimizer": moments,
            "gradient": gradient,
            "reference": reference,
        }
        with jax.set_mesh(mesh):
            lowered = function.lower(*arguments)
        passed = [argument for argument in arguments if isinstance(argument, dict | TrainState)]
        resident = {part: device_bytes(arrays) for part, arrays in held.items()}
        return Program(stage, name, lowered, resident, device_bytes(passed))

    step = TrainStep(compute, model, method)
    trained, frozen = compute.split(model)
    moments = step.new_moments.eval_shape(trained)
    reference = None
    if kl:
        reference = jax.tree.map(lambda weight: weight.update(dtype=compute.dtype), trained)
    widest = compute.layout.budgets[-1]
    empty = empty_forest(compute.layout.rows, widest)
    forest = jax.tree.map(rows, step.micro_batch(empty, slice(None), widest))
    per_target = forest.targets.sampler_logprob
    terms = Terms(per_target, per_target, reference_logprob=per_target if kl else None)
    if method.needs_sampler_ratio:
        terms = terms._replace(sampler_ratio=per_target)

    if reference:
        yield program("score reference", step.score, reference | frozen, forest)
    if reuses_batch or validates:
        yield program("score", step.score, trained | frozen, forest)
    # The gradient, which comes first, has the shapes of the trained weights.
    inputs = (trained, trained, frozen, forest)
    yield program("accumulate", step.accumulate, *inputs, terms, gradient=trained)
    if reuses_batch:
        terms = terms._replace(old_logprob=per_target, episode_ratio=per_target)
        yield program("accumulate again", step.accumulate, *inputs, terms, gradient=trained)
    yield program("apply", step.apply, TrainState(trained, moments), trained, 0.0, gradient=trained)

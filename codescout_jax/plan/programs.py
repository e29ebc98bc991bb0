"""The programs that a run executes, traced by the run's own Learner, on shapes in place of arrays."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from codescout_jax.config.root import Config
from codescout_jax.episodes.forest import empty_forest
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.losses import Terms, imitation, policy_objective
from codescout_jax.learning.step import TrainState
from codescout_jax.models.sharding import sharding


@dataclass(frozen=True)
class Program:
    stage: str
    name: str
    lowered: jax.stages.Lowered
    resident: dict[str, int]
    """The bytes of the trainer's arrays on a device while it runs, whether they are its arguments or not."""
    resident_arguments: int
    """The part of those that the compiler counts too."""


def device_bytes(arrays: Any) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
    )


def programs(config: Config, learner: Learner, mesh: Mesh) -> Iterator[Program]:
    if config.sft:
        learner.use(config.sft.optimizer, imitation)
        validates = not config.plays_episodes and bool(
            config.data.validation or config.data.holdout
        )
        yield from _stage("sft", learner, mesh, kl=False, reuses_batch=False, validates=validates)
    if config.steps:
        learner.use(config.optimizer, policy_objective(config.loss), config.rollout.temperature)
        reuses_batch = config.loss.updates_per_batch > 1
        yield from _stage(
            "rl", learner, mesh, kl=bool(config.loss.kl), reuses_batch=reuses_batch, validates=False
        )


def _stage(
    stage: str, learner: Learner, mesh: Mesh, *, kl: bool, reuses_batch: bool, validates: bool
) -> Iterator[Program]:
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
        passed = device_bytes(
            [argument for argument in arguments if isinstance(argument, dict | TrainState)]
        )
        return Program(
            stage,
            name,
            lowered,
            {part: device_bytes(arrays) for part, arrays in held.items()},
            passed,
        )

    step, trained, frozen = learner.step, learner.trained, learner.frozen
    moments = step.new_moments.eval_shape(trained)
    reference = (
        jax.tree.map(lambda weight: weight.update(dtype=learner.dtype), trained) if kl else None
    )
    forest = jax.tree.map(rows, empty_forest(learner.rows, learner.budgets[-1]))
    number = forest.targets.sampler_logprob
    terms = Terms(number, number, reference_logprob=number if kl else None)

    if reference:
        yield program("score reference", step.score, reference | frozen, forest)
    if reuses_batch or validates:
        yield program("score", step.score, trained | frozen, forest)
    yield program(
        "accumulate", step.accumulate, trained, trained, frozen, forest, terms, gradient=trained
    )
    if reuses_batch:
        terms = terms._replace(old_logprob=number, episode_ratio=number)
        yield program(
            "accumulate again",
            step.accumulate,
            trained,
            trained,
            frozen,
            forest,
            terms,
            gradient=trained,
        )
    yield program("apply", step.apply, TrainState(trained, moments), trained, 0.0, gradient=trained)

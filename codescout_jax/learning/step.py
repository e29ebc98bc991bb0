"""The jitted train step, for SFT and RL alike: accumulate a gradient, then apply it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import checkpoint_policies as policies
from jax.sharding import Mesh

from codescout_jax.config.model import ModelSettings
from codescout_jax.config.training import LossSettings, OptimizerSettings, TrainerSettings
from codescout_jax.episodes.forest import Forest, RowBudget
from codescout_jax.learning.losses import Objective, Terms, imitation, policy_objective
from codescout_jax.learning.optimizers import make_optimizer
from codescout_jax.learning.packing import Packed, RowLayout, row_layout
from codescout_jax.models.attention import forest_attention
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder, Weights
from codescout_jax.models.head import target_logprobs
from codescout_jax.models.kernels.check import self_check
from codescout_jax.models.kernels.choose import Kernels, kernel_routes
from codescout_jax.models.kernels.timing import fastest_route
from codescout_jax.models.load import compute_dtype, is_trained
from codescout_jax.models.products import compiler_options
from codescout_jax.models.recurrence import cut_into_chunks, forest_recurrence
from codescout_jax.models.sharding import sharding, shards
from codescout_jax.runtime import hosts

logger = logging.getLogger(__name__)

Sums = dict[str, jax.Array]

_ATTENTION = policies.save_only_these_names("attention")
_MATMULS = policies.dots_with_no_batch_dims_saveable
_SAVED = {
    "full": None,
    "keep_attention": _ATTENTION,
    "keep_matmuls": policies.save_from_both_policies(_ATTENTION, _MATMULS),
}


@dataclass(frozen=True)
class Method:
    """What a stage minimizes, and with which optimizer."""

    objective: Objective
    optimizer: OptimizerSettings
    temperature: float = 1.0
    """The sampler's, so that both give a token the same probability."""
    needs_reference: bool = False
    """Whether the objective reads `Terms.reference_logprob`."""
    needs_sampler_ratio: bool = False
    """Whether it reads `Terms.sampler_ratio`."""
    teacher: Callable[[Packed], np.ndarray] | None = None
    """Gives `Terms.teacher_logprob`."""

    @classmethod
    def sft(cls, optimizer: OptimizerSettings) -> Self:
        """Imitate the targets."""
        return cls(imitation, optimizer)

    @classmethod
    def rl(
        cls,
        loss: LossSettings,
        optimizer: OptimizerSettings,
        temperature: float,
        teacher: Callable[[Packed], np.ndarray] | None = None,
        teacher_weight: float = 0.0,
    ) -> Self:
        """Make the targets with an advantage likelier."""
        return cls(
            policy_objective(loss, teacher_weight),
            optimizer,
            temperature,
            needs_reference=bool(loss.kl),
            needs_sampler_ratio=bool(loss.sequence_range),
            teacher=teacher,
        )


@dataclass(frozen=True)
class Compute:
    """How a model is computed on the devices at hand. It is the same in every stage."""

    mesh: Mesh
    model: ModelSettings
    dtype: jnp.dtype
    routes: tuple[Kernels, ...]
    """Those that the device can run."""
    layout: RowLayout
    remat: str

    @classmethod
    def choose(
        cls,
        mesh: Mesh,
        shape: DecoderConfig,
        model: ModelSettings,
        trainer: TrainerSettings,
        context: int,
    ) -> Self:
        """For sequences of up to `context` tokens."""
        device = mesh.devices.flat[0]
        dtype = compute_dtype(model, device)
        routes = kernel_routes(trainer.kernels, device, dtype, shape)
        unit = math.lcm(routes[0].tile, shards("tokens_alone", mesh))
        recurrent = shape.recurrence is not None
        layout = row_layout(trainer, context, unit, shards("rows", mesh), recurrent=recurrent)
        return cls(mesh, model, dtype, routes, layout, trainer.remat)

    @property
    def kernels(self) -> Kernels:
        """The route in use."""
        return self.routes[0]

    def tried(self, shape: DecoderConfig) -> Self:
        """With the fastest of its routes, checked on the devices. Every host must call it."""
        route = self.kernels
        if len(self.routes) > 1:
            tokens = self.layout.budgets[-1].tokens
            ways = shards("heads_alone", self.mesh)
            own_heads = replace(shape, heads=shape.heads // ways, kv_heads=shape.kv_heads // ways)
            # The hosts must all compile the same program, so one of them measures.
            name = hosts.from_leader(
                lambda: fastest_route(self.routes, own_heads, self.dtype, tokens).name
            )
            route = next(own for own in self.routes if own.name == name)
        if route.name != "xla":
            kind = self.mesh.devices.flat[0].device_kind
            logger.info("Using the fused %s kernels on %s.", route.name, kind)
        self_check(route, shape, self.dtype)
        return replace(self, routes=(route,))

    def split(self, model: Decoder) -> tuple[Weights, Weights]:
        """The weights that are trained, and those that are frozen."""
        weights = model.weights()
        trained = {name: weights[name] for name in weights if is_trained(name, self.model)}
        frozen = {name: weights[name] for name in weights if name not in trained}
        return trained, frozen


class TrainState(NamedTuple):
    """What an update changes."""

    weights: Weights
    """Those that are trained, in float32."""
    moments: Any
    """The optimizer's state."""


class TrainStep:
    """A stage's compiled programs. Call them under `jax.set_mesh`.

    They hold no arrays, and take arrays or only shapes, so `plan` compiles the very same programs.
    """

    def __init__(self, compute: Compute, model: Decoder, method: Method) -> None:
        self._compute = compute
        self._model = Decoder(model.config, model.lora, compute.kernels)
        self._method = method
        self._optimizer = make_optimizer(method.optimizer)

        trained, _ = compute.split(model)
        everywhere = sharding(compute.mesh)
        weights: Any = {name: weight.sharding for name, weight in trained.items()}
        init = self._optimizer(method.optimizer.lr).init
        moments = _like_weights(jax.eval_shape(init, trained), trained, everywhere)

        self.new_moments = jax.jit(init, out_shardings=moments)
        self.new_gradient = jax.jit(optax.tree.zeros_like, out_shardings=weights)
        self.norm = jax.jit(optax.tree.norm)
        jit = partial(jax.jit, compiler_options=compiler_options(compute.mesh))
        self.score = jit(self._score, out_shardings=everywhere)
        self.accumulate = jit(
            self._accumulate, donate_argnums=0, out_shardings=(weights, everywhere)
        )
        self.apply = jax.jit(
            self._apply, donate_argnums=0, out_shardings=TrainState(weights, moments)
        )

    def micro_batch(self, forest: Forest, rows: slice, width: RowBudget) -> Forest:
        """These rows, cut to `width`, as the programs take them."""
        per_token = (rows, slice(width.tokens))
        batch = Forest(
            tokens=forest.tokens[per_token],
            depths=forest.depths[per_token],
            ends=forest.ends[per_token],
            targets=jax.tree.map(lambda array: array[rows, : width.targets], forest.targets),
            routes=None if forest.routes is None else forest.routes[per_token],
        )
        sizes = self._model.config.recurrence
        if not sizes:
            return batch
        assert width.leaves is not None
        chunks = cut_into_chunks(batch.ends, batch.used, width.leaves, sizes.taps)
        return batch._replace(chunks=chunks)

    def _logprobs(self, weights: Weights, forest: Forest) -> tuple[jax.Array, jax.Array]:
        """Each target's log-probability and entropy, both [rows, targets]."""
        compute = self._compute
        model = self._model.with_weights(weights)
        attend = partial(forest_attention, kernels=compute.kernels, ends=forest.ends)
        sizes = model.config.recurrence
        recur = partial(forest_recurrence, chunks=forest.chunks, sizes=sizes) if sizes else None
        hidden = model(
            forest.tokens,
            forest.depths,
            attend,
            compute.dtype,
            _SAVED[compute.remat],
            recur=recur,
            routes=forest.routes,
        )
        targets = forest.targets
        temperature = self._method.temperature
        return target_logprobs(hidden, model.head, targets.place, targets.token, temperature)

    def _score(self, weights: Weights, forest: Forest) -> jax.Array:
        logprobs, _ = self._logprobs(weights, forest)
        return logprobs

    def _accumulate(
        self, gradient: Weights, trained: Weights, frozen: Weights, forest: Forest, terms: Terms
    ) -> tuple[Weights, Sums]:
        """Add one micro-batch to `gradient`."""
        is_target = forest.targets.place >= 0

        def loss(trained: Weights) -> tuple[jax.Array, Sums]:
            logprobs, entropy = self._logprobs(trained | frozen, forest)
            losses, diagnostics = self._method.objective(logprobs, forest.targets, terms)
            values = {"loss": terms.weight * losses, "targets": 1, "policy/entropy": entropy}
            sums = {
                name: jnp.where(is_target, value, 0).sum()
                for name, value in (values | diagnostics).items()
            }
            return sums["loss"], sums

        # The backward pass adds each layer's gradient in place, so no second gradient is held.
        total = jax.tree.map(jax.new_ref, gradient)
        value, backward, sums = jax.vjp(loss, trained, has_aux=True)
        backward.with_refs(total)(jnp.ones_like(value))  # type: ignore[attr-defined]
        return {name: jax.freeze(ref) for name, ref in total.items()}, sums

    def _apply(self, state: TrainState, gradient: Weights, rate: Any) -> TrainState:
        clip_norm = self._method.optimizer.clip_norm
        if clip_norm:
            gradient, _ = optax.clip_by_global_norm(clip_norm).update(gradient, optax.EmptyState())
        change, moments = self._optimizer(rate).update(gradient, state.moments, state.weights)
        return TrainState(optax.apply_updates(state.weights, change), moments)


def _like_weights(moments: Any, weights: Weights, otherwise: jax.sharding.Sharding) -> Any:
    """Shard each array of an optimizer's state as the weight of its name and shape, if any."""

    def of_array(path: Any, array: jax.ShapeDtypeStruct) -> jax.sharding.Sharding:
        weight = weights.get(getattr(path[-1], "key", "")) if path else None
        return weight.sharding if weight is not None and weight.shape == array.shape else otherwise

    return jax.tree.map_with_path(of_array, moments)

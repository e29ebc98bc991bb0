"""The jitted train step, for SFT and RL alike: accumulate a gradient over micro-batches, then apply it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import checkpoint_policies as policies
from jax.sharding import Mesh

from codescout_jax.config.training import OptimizerSettings, TrainerSettings
from codescout_jax.episodes.forest import Forest
from codescout_jax.learning.losses import Objective, Terms
from codescout_jax.models.attention import forest_attention
from codescout_jax.models.decoder import Decoder, Weights
from codescout_jax.models.head import target_logprobs
from codescout_jax.models.kernels.choose import XLA, Kernels
from codescout_jax.models.sharding import sharding

Sums = dict[str, jax.Array]

_ATTENTION = policies.save_only_these_names("attention")
_SAVED = {
    "full": None,
    "keep_attention": _ATTENTION,
    "keep_matmuls": policies.save_from_both_policies(
        _ATTENTION, policies.dots_with_no_batch_dims_saveable
    ),
}


class TrainState(NamedTuple):
    weights: Weights
    """Those that are trained, in float32."""
    moments: optax.ScaleByAdamState


class TrainStep:
    """Call these under `jax.set_mesh`. They take arrays or only shapes, so `plan` compiles the very same programs."""

    def __init__(
        self,
        model: Decoder,
        trained: Weights,
        mesh: Mesh,
        *,
        dtype: jnp.dtype,
        trainer: TrainerSettings,
        optimizer: OptimizerSettings,
        objective: Objective,
        temperature: float = 1.0,
        kernels: Kernels = XLA,
    ) -> None:
        self._model, self._dtype, self._trainer = (
            Decoder(model.config, model.lora, kernels),
            dtype,
            trainer,
        )
        self._attend = partial(forest_attention, kernels=kernels)
        self._optimizer, self._objective, self._temperature = optimizer, objective, temperature
        self._adam = optax.scale_by_adam(optimizer.beta1, optimizer.beta2, optimizer.eps)

        everywhere, like_weights = (
            sharding(mesh),
            jax.tree.map(lambda weight: weight.sharding, trained),
        )
        moments = optax.ScaleByAdamState(everywhere, like_weights, like_weights)
        self.new_moments = jax.jit(self._adam.init, out_shardings=moments)
        self.new_gradient = jax.jit(optax.tree.zeros_like, out_shardings=like_weights)
        self.norm = jax.jit(optax.tree.norm)
        self.score = jax.jit(
            lambda weights, forest: self._logprobs(weights, forest)[0], out_shardings=everywhere
        )
        self.accumulate = jax.jit(
            self._accumulate, donate_argnums=0, out_shardings=(like_weights, everywhere)
        )
        self.apply = jax.jit(
            self._apply, donate_argnums=0, out_shardings=TrainState(like_weights, moments)
        )

    def _logprobs(self, weights: Weights, forest: Forest) -> tuple[jax.Array, jax.Array]:
        model, attend = self._model.with_weights(weights), partial(self._attend, ends=forest.ends)
        hidden = model(
            forest.tokens, forest.depths, attend, self._dtype, _SAVED[self._trainer.remat]
        )
        return target_logprobs(
            hidden, model.head, forest.targets.place, forest.targets.token, self._temperature
        )

    def _accumulate(
        self, gradient: Weights, trained: Weights, frozen: Weights, forest: Forest, terms: Terms
    ) -> tuple[Weights, Sums]:
        def loss(trained: Weights) -> tuple[jax.Array, Sums]:
            logprobs, entropy = self._logprobs(trained | frozen, forest)
            losses, diagnostics = self._objective(logprobs, forest.targets, terms)
            per_target = {
                "loss": terms.weight * losses,
                "targets": 1,
                "policy/entropy": entropy,
                **diagnostics,
            }
            sums = {
                name: jnp.where(forest.targets.place >= 0, value, 0).sum()
                for name, value in per_target.items()
            }
            return sums["loss"], sums

        # Each layer's gradient is added in place as the backward pass reaches it, so no second gradient is held.
        total = jax.tree.map(jax.new_ref, gradient)
        value, backward, sums = jax.vjp(loss, trained, has_aux=True)
        backward.with_refs(total)(jnp.ones_like(value))  # type: ignore[attr-defined]
        return {name: jax.freeze(ref) for name, ref in total.items()}, sums

    def _apply(self, state: TrainState, gradient: Weights, rate: Any) -> TrainState:
        settings = self._optimizer
        if settings.clip_norm:
            gradient, _ = optax.clip_by_global_norm(settings.clip_norm).update(
                gradient, optax.EmptyState()
            )
        direction, moments = self._adam.update(gradient, state.moments)
        decay = optax.add_decayed_weights(
            settings.weight_decay, {name: "norm" not in name for name in gradient}
        )
        direction, _ = decay.update(direction, decay.init(state.weights), state.weights)
        return TrainState(optax.tree.add_scale(state.weights, -rate, direction), moments)

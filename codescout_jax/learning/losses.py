"""The loss of each target. Nothing is averaged here: each target comes with its weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from codescout_jax.config.plugins import resolve
from codescout_jax.config.training import LossSettings
from codescout_jax.episodes.forest import Array, Targets


class Terms(NamedTuple):
    """What is known of each target before the step. Each array is [rows, targets]."""

    weight: Array
    """Its share of the whole update's loss; 0 for padding."""
    advantage: Array
    old_logprob: Array | None = None
    """From before the batch's first update. None in that update, where it is the current one."""
    episode_ratio: Array | None = None
    """exp of its episode's mean (current − old). Episodes span rows, so it takes a pass."""
    reference_logprob: Array | None = None
    teacher_logprob: Array | None = None
    sampler_ratio: Array | None = None
    """exp of its episode's mean (old − sampler). That too takes a pass."""


class LossInputs(NamedTuple):
    """What a policy loss sees. Each array is [rows, targets]. Only `logprob` has a gradient."""

    logprob: jax.Array
    old_logprob: jax.Array
    episode_ratio: jax.Array
    advantage: jax.Array
    turn: jax.Array
    clip_low: float
    clip_high: float
    sampler_logprob: Array = None


PolicyLoss = Callable[[LossInputs], jax.Array]
Objective = Callable[[jax.Array, Targets, Terms], tuple[jax.Array, dict[str, jax.Array]]]
"""From current log-probabilities to each target's loss, and diagnostics to average."""


def _pessimistic(ratio: jax.Array, x: LossInputs) -> jax.Array:
    # Not `minimum`, which halves the gradient on a tie. With a clip of 0, on-policy tokens all tie.
    clipped = stop_gradient(jnp.clip(ratio, 1 - x.clip_low, 1 + x.clip_high))
    return -jnp.where(clipped * x.advantage < ratio * x.advantage, clipped, ratio) * x.advantage


def grpo(x: LossInputs) -> jax.Array:
    """PPO's clipped ratio for each token (Shao et al., 2024), with DAPO's separate bounds."""
    return _pessimistic(jnp.exp(x.logprob - x.old_logprob), x)


def gspo(x: LossInputs) -> jax.Array:
    """One ratio an episode (Zheng et al., 2025).

    Averaged over the episode's tokens, this has that ratio's value and gradient.
    """
    return _pessimistic(x.episode_ratio * jnp.exp(x.logprob - stop_gradient(x.logprob)), x)


def cispo(x: LossInputs) -> jax.Array:
    """Clip the weight, not the update, so that every token keeps a gradient (MiniMax, 2025)."""
    ratio = jnp.clip(jnp.exp(x.logprob - x.old_logprob), 1 - x.clip_low, 1 + x.clip_high)
    return -stop_gradient(ratio) * x.advantage * x.logprob


def dppo(x: LossInputs) -> jax.Array:
    """The ratio to the sampler, unless the probability has moved too far the advantage's way.

    From arXiv 2602.04879, with prime-rl's small penalty on the squared log-ratio.
    """
    log_ratio = x.logprob - x.sampler_logprob
    is_kept = ~_has_moved_too_far(x)
    return -x.advantage * jnp.exp(log_ratio) * is_kept + 1e-3 * log_ratio**2


def _has_moved_too_far(x: LossInputs) -> jax.Array:
    moved = jnp.exp(x.logprob) - jnp.exp(x.sampler_logprob)
    return jnp.where(x.advantage > 0, moved > x.clip_high, moved < -x.clip_low)


@dataclass(frozen=True)
class _Recipe:
    loss: PolicyLoss
    average: str = "episodes"
    clip_low: float = 0.2
    clip_high: float = 0.2


_RECIPES = {
    "gspo": _Recipe(gspo, clip_low=3e-4, clip_high=4e-4),
    "grpo": _Recipe(grpo),
    "dr_grpo": _Recipe(grpo, average="constant"),  # Liu et al., 2025
    "cispo": _Recipe(cispo, average="tokens", clip_low=1.0),
    "dppo": _Recipe(dppo, average="tokens"),
}


def _recipe(settings: LossSettings) -> _Recipe:
    found = resolve(settings.kind, _RECIPES, "loss")
    return found if isinstance(found, _Recipe) else _Recipe(found)


def averaging(settings: LossSettings) -> str:
    """`loss.average`, or else the loss's own."""
    return settings.average or _recipe(settings).average


def imitation(
    logprob: jax.Array, targets: Targets, terms: Terms
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """SFT's objective: the cross-entropy of each target."""
    return -logprob, {}


def policy_objective(settings: LossSettings, teacher_weight: float = 0.0) -> Objective:
    """RL's objective: the policy loss, with a teacher, corrections and the KL term if set."""
    recipe = _recipe(settings)
    low = recipe.clip_low if settings.clip_low is None else settings.clip_low
    high = recipe.clip_high if settings.clip_high is None else settings.clip_high

    def objective(
        logprob: jax.Array, targets: Targets, terms: Terms
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        old = stop_gradient(logprob) if terms.old_logprob is None else terms.old_logprob
        episode_ratio = jnp.ones_like(old) if terms.episode_ratio is None else terms.episode_ratio
        diagnostics = {"policy/logprob_gap": jnp.abs(old - targets.sampler_logprob)}
        advantage = terms.advantage
        if teacher_weight:
            assert terms.teacher_logprob is not None
            # Its mean over the student's samples estimates the KL from student to teacher.
            diagnostics["distill/kl"] = old - terms.teacher_logprob
            advantage = advantage - teacher_weight * diagnostics["distill/kl"]
        inputs = LossInputs(
            logprob, old, episode_ratio, advantage, targets.turn, low, high, targets.sampler_logprob
        )
        loss = recipe.loss(inputs)

        ratio = episode_ratio if recipe.loss is gspo else jnp.exp(logprob - old)
        is_outside = (ratio < 1 - low) | (ratio > 1 + high)
        is_dppo = recipe.loss is dppo
        diagnostics["policy/outside_clip"] = _has_moved_too_far(inputs) if is_dppo else is_outside

        importance = jnp.exp(old - targets.sampler_logprob)
        is_masked = jnp.zeros_like(old, bool)
        if settings.importance_cap:
            importance = jnp.minimum(importance, settings.importance_cap)
        if settings.importance_range:
            is_masked |= _is_outside(importance, settings.importance_range)
            importance = jnp.where(is_masked, 0, importance)
        if settings.importance_cap or settings.importance_range:
            diagnostics["policy/importance_weight"] = importance
            loss *= importance
        if settings.sequence_range:
            is_masked |= _is_outside(terms.sampler_ratio, settings.sequence_range)
        if settings.importance_range or settings.sequence_range:
            diagnostics["policy/masked"] = is_masked
            loss = jnp.where(is_masked, 0, loss)
        if settings.kl:
            assert terms.reference_logprob is not None
            gap = terms.reference_logprob - logprob
            # Schulman's k3 estimate: unbiased, and never negative.
            diagnostics["policy/kl"] = jnp.expm1(gap) - gap
            loss += settings.kl * diagnostics["policy/kl"]
        return loss, diagnostics

    return objective


def _is_outside(values: Array, bounds: tuple[float, float]) -> jax.Array:
    return (values < bounds[0]) | (values > bounds[1])

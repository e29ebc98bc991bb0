"""The optimizers. Each is a function from a learning rate to an Optax transformation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optax
from optax.contrib import MuonDimensionNumbers

from codescout_jax.config.plugins import resolve
from codescout_jax.config.training import OptimizerSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.decoder import Weights
from codescout_jax.models.names import is_vector

Optimizer = Callable[[Any], optax.GradientTransformation]
"""It is called inside the compiled step, so the rate may be a traced array."""


def adamw(settings: OptimizerSettings, rate: Any) -> optax.GradientTransformation:
    """AdamW (Loshchilov and Hutter, 2019). Its state is a dict: `count`, `mu` and `nu`."""
    adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)
    decay = optax.add_decayed_weights(settings.weight_decay, _is_decayed)

    def update(gradient: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        direction, moments = adam.update(gradient, optax.ScaleByAdamState(**state))
        direction, _ = decay.update(direction, decay.init(weights), weights)
        return optax.tree.scale(-rate, direction), moments._asdict()

    return optax.GradientTransformation(lambda weights: adam.init(weights)._asdict(), update)


def muon(settings: OptimizerSettings, rate: Any) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) on the layers' matrices, and Adam on embeddings and norms."""
    return optax.contrib.muon(
        rate,
        beta=settings.beta1,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        adam_b1=settings.beta1,
        adam_b2=settings.beta2,
        muon_weight_dimension_numbers=_matrix_axes,
        consistent_rms=0.2,  # The size of AdamW's updates, so its rates serve (Liu et al., 2025).
    )


def make_optimizer(settings: OptimizerSettings) -> Optimizer:
    """The one that the settings name. A user's own is called as Optax's are."""
    function = resolve(settings.kind, {"adamw": adamw, "muon": muon}, "optimizer")
    if function in (adamw, muon):
        return partial(function, settings)

    def own(rate: Any) -> optax.GradientTransformation:
        return function(learning_rate=rate, **settings.args)

    what = f"The optimizer '{settings.kind}'"
    try:
        made = own(settings.lr)
    except TypeError as error:
        raise CodeScoutError(
            f"{what} can't be called with `learning_rate` and optimizer.args: {error}."
        ) from error
    if not isinstance(made, optax.GradientTransformation):
        raise CodeScoutError(f"{what} must return an optax.GradientTransformation.")
    return own


def _is_decayed(weights: Weights) -> dict[str, bool]:
    return {name: not is_vector(name) for name in weights}


def _matrix_axes(weights: Weights) -> dict[str, MuonDimensionNumbers | None]:
    """A layer's matrices are stacked as [layers, ..., out, in]. Each is orthogonalized alone."""
    axes = MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    return {
        name: axes if "layers." in name and "conv1d" not in name and not is_vector(name) else None
        for name in weights
    }

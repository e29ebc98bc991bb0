"""The learning rate. It follows the stage's steps, whether or not an update was skipped."""

import math

import optax

from codescout_jax.config.training import OptimizerSettings


def learning_rate(
    settings: OptimizerSettings, update: int, updates: int, planned: int | None = None
) -> float:
    """For update number `update`, counted from 0, as in Hugging Face's trainer.

    `planned` is the number of updates that the stage began with. The warm-up stays a share of that.
    """
    warmup = math.ceil(settings.warmup * (planned or updates))
    if update < warmup:
        return settings.lr * update / warmup
    if settings.schedule == "constant":
        return settings.lr
    return float(optax.cosine_decay_schedule(settings.lr, updates - warmup)(update - warmup))

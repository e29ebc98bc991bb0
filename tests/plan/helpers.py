import numpy as np

from codescout_jax.config.load import load_config
from codescout_jax.episodes.records import Call, Episode
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.step import Method
from codescout_jax.learning.updates import imitation_update
from codescout_jax.models.load import abstract_model, load_model
from codescout_jax.models.source import ModelSource
from codescout_jax.plan.programs import programs
from tests.models.helpers import mesh_of
from tests.training.helpers import compute_of

MESH = {"fsdp": 2, "sequence": 2}


def tiny_config(*overrides):
    return load_config("smoke", ["rollout.context=128", "rollout.max_new_tokens=32", *overrides])


def learner_of(config, method=None, **sizes):
    mesh = mesh_of(**sizes)
    model = load_model(ModelSource.open(config.model), mesh)
    return Learner(compute_of(config, model, mesh), model, method or Method.sft(config.optimizer))


def programs_of(config, mesh):
    model = abstract_model(ModelSource.open(config.model, weights=False), mesh)
    return programs(config, compute_of(config, model, mesh), model)


def update_of(sequences, length):
    """Random sequences, with every token but the first a target."""
    rows = np.random.default_rng(0).integers(0, 256, (sequences, length), dtype=np.int32)
    zeros = np.zeros(length - 1, np.float32)
    return imitation_update(
        [Episode("task", [Call(row[:1], row[1:], zeros, zeros.astype(np.int32))]) for row in rows]
    )

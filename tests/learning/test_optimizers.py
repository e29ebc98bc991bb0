"""Muon against torch's, a user's own optimizer, and the state of each in a checkpoint."""

from contextlib import closing
from functools import partial

import jax
import numpy as np
import pytest
import torch

from codescout_jax.config.load import load_config
from codescout_jax.config.training import OptimizerSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.optimizers import make_optimizer
from codescout_jax.learning.step import Method
from codescout_jax.plan.checks import check_settings
from codescout_jax.runs.checkpoints import Checkpoints
from tests.plan.helpers import learner_of, tiny_config


def test_muon_orthogonalizes_each_layer_as_torch_does_and_leaves_the_rest_to_adam():
    random = np.random.default_rng(0)
    shapes = {
        "layers.q.weight": (3, 24, 16),
        "layers.norm.weight": (3, 16),
        "embed.weight": (9, 16),
    }
    weights = {name: random.normal(size=shape).astype("f") for name, shape in shapes.items()}
    gradient = {name: random.normal(size=shape).astype("f") for name, shape in shapes.items()}
    optimizer = make_optimizer(OptimizerSettings(kind="muon", weight_decay=0.1))(0.5)
    change, _ = jax.jit(optimizer.update)(gradient, optimizer.init(weights), weights)

    for layer, before in enumerate(weights["layers.q.weight"]):
        matrix = torch.nn.Parameter(torch.tensor(before))
        matrix.grad = torch.tensor(gradient["layers.q.weight"][layer])
        torch.optim.Muon([matrix], 0.5, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw").step()
        expected = matrix.detach().numpy() - before
        # torch orthogonalizes in bfloat16.
        np.testing.assert_allclose(change["layers.q.weight"][layer], expected, atol=0.02)
    for name in (
        "layers.norm.weight",
        "embed.weight",
    ):  # Adam's first step is the same size for all.
        steps = np.asarray(change[name]) * np.sign(gradient[name])
        assert steps.max() < 0 and np.ptp(steps) < 1e-3


@pytest.mark.parametrize("kind", ["muon", "optax:lion", "optax:sgd"])
def test_the_state_is_sharded_as_the_weights_and_comes_back_from_a_checkpoint(kind, tmp_path):
    method = Method.sft(OptimizerSettings(kind=kind))
    learner = learner_of(tiny_config(), method, fsdp=2)
    large = [array for array in jax.tree.leaves(learner.moments) if array.size > 1024]
    assert bool(large) == (kind != "optax:sgd")
    assert not any(array.is_fully_replicated for array in large)

    learner.moments = jax.tree.map(lambda array: array + 1, learner.moments)
    with closing(Checkpoints(tmp_path)) as checkpoints:
        checkpoints.save(1, learner.state(), {})
    with closing(Checkpoints(tmp_path)) as checkpoints:
        resumed = Learner(learner.compute, learner.model, method, partial(checkpoints.restore, 1))
    jax.tree.map(np.testing.assert_array_equal, resumed.moments, learner.moments)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.kind=adam"], "did you mean 'adamw'"),
        (["sft.optimizer.kind=optax:sgd", "sft.optimizer.args={momentun: 1}"], "momentun"),
        (["optimizer.kind=optax:lion", "optimizer.weight_decay=0.1"], "put your optimizer's in"),
        (["optimizer.args={b1: 1}"], "adamw takes none"),
        (["optimizer.kind=builtins:dict"], "must return an optax"),
    ],
)
def test_a_setting_that_would_go_unused_is_refused_before_the_run(overrides, message):
    with pytest.raises(CodeScoutError, match=message):
        check_settings(load_config("smoke", overrides))

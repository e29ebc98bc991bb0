"""What saves memory in the train step leaves its gradient alone."""

import json
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codescout_jax.models import tiny
from codescout_jax.models.decoder import rotation_at
from codescout_jax.models.kernels.choose import XLA
from codescout_jax.models.source import ModelSource
from codescout_jax.plan.planner import make_plan
from codescout_jax.training.train import _room_for_training
from tests.models.helpers import mesh_of
from tests.models.kernels.helpers import kernels_of
from tests.models.kernels.test_choice import LogBaseTwo
from tests.plan.helpers import MESH, learner_of, programs_of, tiny_config, update_of
from tests.training.helpers import packed_for


@cache
def plain_gradient():
    """No scan, remat, sharded look-up, chunked head or accumulation."""
    model, update = learner_of(tiny_config()).model, update_of(sequences=10, length=100)
    tokens = np.array(
        [[*episode.calls[0].prompt, *episode.calls[0].sampled] for episode in update.episodes]
    )
    padded = np.pad(tokens, ((0, 0), (0, 28)))

    def loss(weights, row):
        own = model.with_weights(weights)
        x, rotation = (
            own.embed_tokens.weight[...][row[None]],
            rotation_at(own.config, jnp.arange(128)[None]),
        )
        attend = partial(jax.nn.dot_product_attention, is_causal=True)
        for index in range(own.config.layers):
            layer = jax.tree.map(lambda stack, index=index: stack[index], own.layers)
            inputs, gate = layer.self_attn.inputs(layer.input_layernorm(x), rotation)
            x = layer.finish(x, layer.self_attn.output(attend(*inputs), gate))
        logprobs = jax.nn.log_softmax(own.norm(x[0]) @ own.head.T)
        return -logprobs[jnp.arange(99), row[1:100]].sum() / update.sampled

    with jax.set_mesh(mesh_of()):
        parts = list(map(partial(jax.jit(jax.grad(loss)), model.weights()), padded))
    return update, jax.tree.map(lambda *arrays: np.sum(arrays, axis=0), *parts)


@pytest.mark.parametrize(
    ("remat", "sizes"),
    [("full", MESH), ("keep_attention", {"data": 2, "fsdp": 2, "tensor": 2}), ("keep_matmuls", {})],
)
def test_the_accumulated_gradient_is_the_plain_one(remat, sizes):
    update, expected = plain_gradient()
    learner = learner_of(tiny_config(f"trainer.remat={remat}"), **sizes)
    packed = packed_for(learner, update)
    assert len(packed.forest.tokens) >= 2 * learner.compute.layout.rows
    for name, gradient in learner.gradient(packed)[0].items():
        np.testing.assert_allclose(
            gradient, expected[name], atol=1e-4 * np.abs(expected[name]).max(), err_msg=name
        )


def test_keep_attention_spares_the_second_pass_of_attention():
    def loops(remat):
        config = tiny_config(f"trainer.remat={remat}")
        return next(programs_of(config, mesh_of())).lowered.as_text().count("stablehlo.while")

    assert loops("keep_attention") < loops("full")


def test_accumulating_holds_no_second_gradient(tmp_path):
    deep = json.loads((tiny.cached_folder() / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(deep | {"num_hidden_layers": 64, "intermediate_size": 1024})
    )
    config, mesh = tiny_config(f"model.path={tmp_path}"), mesh_of()
    program = next(programs_of(config, mesh))
    assert (
        program.lowered.compile().memory_analysis().temp_size_in_bytes
        < program.resident["gradient"] / 4
    )


def test_of_two_routes_the_one_that_is_right_is_trained_with():
    config = tiny_config()
    learner = learner_of(config)
    right = replace(XLA, name="right", tile=64)
    routes = (kernels_of(LogBaseTwo(), 64), right)
    assert replace(learner.compute, routes=routes).tried(learner.model.config).kernels == right


def test_a_run_on_an_accelerator_reserves_what_the_plan_counts(monkeypatch):
    config = tiny_config("sft=null", "hardware.count=1")
    plan = make_plan(config, jax.devices()[:1])
    engine = sum(size for part, size in plan.phases[0].memory.items() if "engine" in part)
    compute = learner_of(config).compute
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    reserved = _room_for_training(config, compute, ModelSource.open(config.model))
    assert reserved == plan.peak_bytes - engine

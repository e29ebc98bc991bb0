"""`codescout_jax.train` and `.evaluate`, as a notebook calls them."""

import asyncio
import os
import signal
from functools import partial
from unittest import mock

import optax
import pytest

import codescout_jax
from codescout_jax.config.load import load_config
from codescout_jax.config.plugins import resolve
from codescout_jax.envs.build import build_env
from codescout_jax.errors import CodeScoutError
from tests.rollout.helpers import EchoEnv


@pytest.fixture(autouse=True)
def own_environment():
    """`train` sets variables for the rest of its process, which the other tests share."""
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.integration
def test_objects_train_resume_and_evaluate_inside_a_running_event_loop(tmp_path):
    lengths = []

    def brevity(attempt):
        lengths.append(len(attempt.messages[-1]["content"]))
        if len(lengths) == 6 + 8 + 1:  # After two demonstrations, two validations and one step.
            signal.raise_signal(signal.SIGINT)
        return -lengths[-1]

    config = {
        "extends": "smoke",
        "run_dir": tmp_path,
        "steps": 4,
        "data": {"validation": {"count": 2}},
        "rewards": [brevity],
        "loss": lambda x: -x.advantage * x.logprob,
        "optimizer": {"kind": optax.lion, "args": {"b1": 0.8}},
        "sft": {
            "source": "labels",
            "scripted_tasks": 2,
            "epochs": 1,
            "optimizer": {"kind": "muon"},
        },
        "rollout": {"groups_per_step": 1, "max_turns": 3, "max_new_tokens": 8},
    }

    async def cell():
        with pytest.raises(KeyboardInterrupt, match="The same call resumes"):
            codescout_jax.train(config)
        return codescout_jax.train(config), codescout_jax.evaluate(config, {"eval.limit": 1})

    run, scores = asyncio.run(cell())
    assert run.curve("train/loss").index.tolist() == [2, 3, 4, 5]
    assert run.curve("train/grad_norm").max() > 0
    assert run.curve("reward/brevity").equals(run.curve("reward/mean").rename("reward/brevity"))
    assert (scores["step"], scores["metrics"]["reward/brevity"]["mean"]) == (5, -lengths[-1])


@pytest.mark.parametrize("given", [EchoEnv, EchoEnv(), partial(EchoEnv), lambda: EchoEnv()])
def test_an_environment_is_a_class_a_function_or_the_object_itself(given):
    config = load_config("smoke", {"env": given, "rewards": []})
    env = build_env(config.env, config.rewards, config.repos, config.sandbox)
    assert env is given if isinstance(given, EchoEnv) else isinstance(env, EchoEnv)


def test_two_lambdas_keep_apart():
    rewards = [lambda attempt: 1, {"fn": lambda attempt: 2, "weight": 3}]
    first, second = load_config("smoke", {"rewards": rewards}).rewards
    assert (resolve(first.fn, {}, "")(None), resolve(second.fn, {}, "")(None)) == (1, 2)


def test_one_override_in_place_of_a_list_is_explained():
    with pytest.raises(CodeScoutError, match="is a list"):
        codescout_jax.train("smoke", "steps=1")

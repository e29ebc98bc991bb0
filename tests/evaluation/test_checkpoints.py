"""Evaluations with real engines. The stored log-probabilities show which weights played."""

import asyncio
import os
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import psutil
import pytest

from codescout_jax.config.load import load_config
from codescout_jax.config.model import MeshSettings
from codescout_jax.config.rollout import Sampling
from codescout_jax.engines.sglang.client import KEY_VARIABLE
from codescout_jax.engines.sglang.process import Launch
from codescout_jax.episodes.store import read_groups
from codescout_jax.evaluation import subjects
from codescout_jax.models import tiny
from codescout_jax.models.load import load_model
from codescout_jax.models.sharding import make_mesh
from codescout_jax.models.source import ModelSource
from codescout_jax.runs.checkpoints import Checkpoints
from codescout_jax.runs.claim import claim
from codescout_jax.runs.exporter import Exporter
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runs.restore import run_config
from tests.engines.sglang.helpers import changed, expected_logprobs, make_engine, sglang_python
from tests.evaluation.helpers import cli, cli_json, stamps, task_rows, write_config


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run in progress, with checkpoints of steps 2 and 4."""
    monkeypatch.setattr(jax, "local_devices", lambda *_, **__: jax.devices()[:1])
    tasks = str(tmp_path / "tasks.jsonl")
    settings = {
        "model": {"path": "tiny-random"},
        "data": {"train": tasks, "validation": tasks},
        "rollout": {"context": 240, "max_new_tokens": 4},
        "validation": {"sampling": {"temperature": 1}},
    }
    config = load_config(write_config(tmp_path, task_rows(2), **settings))
    source = ModelSource.open(config.model)
    models = {0: load_model(source, make_mesh(MeshSettings(), jax.devices()[:1]))}
    with claim(config), mock.patch.dict(os.environ):
        with closing(Checkpoints(config.run_dir / "checkpoints")) as checkpoints:
            for step in (2, 4):
                models[step] = changed(models[0], step)
                checkpoints.save(step, {"weights": models[step].weights()}, {})
        yield SimpleNamespace(config=config, source=source, models=models, folder=config.run_dir)


def assert_played_by(model, result, atol=1e-4):
    paths = list(Path(result["folder"]).glob("episodes/*.parquet"))
    assert len(paths) == 2
    for path in paths:
        (call,) = read_groups(path)[0].episodes[0].calls
        asked = SimpleNamespace(prompt=call.prompt, sampling=Sampling())
        drawn = SimpleNamespace(tokens=call.sampled, versions=np.zeros(len(call.sampled), int))
        np.testing.assert_allclose(
            call.logprobs, expected_logprobs([model], asked, drawn), atol=atol
        )
        assert result["metrics"]["tokens/prompt"]["mean"] == len(call.prompt)


def test_each_checkpoint_plays_with_its_own_weights_and_the_run_is_untouched(run, tmp_path):
    before = stamps(run.folder, "eval")
    command = ["eval", "--config", run.folder / "config.yaml"]
    results = cli_json(*command, "eval.checkpoint=all")
    assert [result["step"] for result in results] == [2, 4]
    for result in results:
        assert_played_by(run.models[result["step"]], result)
    assert "2 of 2 held-out tasks are also training tasks" in results[0]["warnings"][0]
    assert cli_json(*command) == results[1], "by default, the latest"
    by_model_path = cli_json("eval", "--config", tmp_path / "c.yaml", f"model.path={run.folder}")
    assert by_model_path == results[1]
    _, (start,), _ = subjects.find_subjects(
        load_config("smoke", [f"model.path={run.folder}", "eval.checkpoint=0"])
    )
    assert (start.label, start.restore) == ("run-step-0", None)
    assert start.files == (run.source.folder / "model.safetensors",)
    assert "step   tasks" in cli(*command, "eval.checkpoint=all").stdout
    assert "It has 2, 4" in cli(*command, "eval.checkpoint=3").stderr
    assert "needs a run" in cli(*command, "eval.checkpoint=2", f"run_dir={tmp_path}").stderr
    assert stamps(run.folder, "eval") == before


def test_a_run_that_was_moved_is_still_the_one_evaluated(run, tmp_path):
    moved = run.folder.rename(tmp_path / "moved")
    assert cli_json("eval", "--config", moved / "config.yaml")["step"] == 4


def test_a_run_remembers_which_base_model_it_began_from(tmp_path, monkeypatch):
    shutil.copytree(tiny.cached_folder(), tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    for name, path, commit in (("local", "base", None), ("hub", "owner/name", "0" * 40)):
        config = load_config("smoke", [f"run_dir={tmp_path / name}", f"model.path={path}"])
        with claim(config), closing(Checkpoints(config.run_dir / "checkpoints")) as checkpoints:
            checkpoints.save(1, {}, {"model": commit})
    monkeypatch.chdir(tmp_path / "hub")
    assert run_config(RunFolder(tmp_path / "local")).model.path == str(tmp_path / "base")
    assert run_config(RunFolder(tmp_path / "hub")).model.revision == "0" * 40


def test_an_export_brings_its_settings_and_new_weights_are_noticed(run, tmp_path):
    export = tmp_path / "export"
    config = load_config(tmp_path / "c.yaml", ["export.dtype=float32"])
    exporter = Exporter(config.export, run.source, config.agent_settings())
    exporter.write(run.models[2], 2, export)
    command = [
        "eval",
        "--config",
        tmp_path / "c.yaml",
        f"model.path={export}",
        "env={}",
        "rollout={}",
    ]
    result = cli_json(*command)
    assert result["settings"]["env.prompts"] == "brief"
    assert result["settings"]["rollout.context"] == 240
    assert_played_by(run.models[2], result)

    (tmp_path / "issue").write_text("It breaks.")
    locate = [
        "locate",
        "--model",
        export,
        "--repo",
        tmp_path / "repos/o/r",
        "--issue",
        tmp_path / "issue",
    ]
    assert cli_json(*locate) == {"locations": [], "ending": "no_tool_call", "turns": 1}
    assert "does not fit in the context of 240" in cli(*locate, "env.prompts=full").stderr

    exporter.write(run.models[4], 4, export)
    assert "\n  weights: " in cli(*command).stderr


def test_the_servers_of_a_run_are_not_given_other_weights(run):
    path = run.folder / "config.yaml"
    path.write_text(
        path.read_text()
        .replace("urls: []", "urls: [http://127.0.0.1:1]")
        .replace("kind: jax", "kind: sglang")
    )
    assert "would replace its weights" in cli("eval", "--config", path).stderr


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    """A real server's URL. Unlike the trainer's servers, it has a tokenizer for the chat route."""
    engine = make_engine(
        tmp_path_factory.mktemp("sglang"), training=False, servers=1, python=sglang_python()
    )
    tokenizer, command = f"--tokenizer-path={tiny.cached_folder()}", Launch.command

    def with_tokenizer(*arguments):
        return [
            tokenizer if part == "--skip-tokenizer-init" else part for part in command(*arguments)
        ]

    with asyncio.Runner() as runner:
        with mock.patch.object(Launch, "command", with_tokenizer):
            runner.run(engine.start())
        try:
            key = psutil.Process(engine.servers[0].process.pid).environ()[KEY_VARIABLE]
            with mock.patch.dict(os.environ, {KEY_VARIABLE: key}):
                yield engine.servers[0].client.url
        finally:
            runner.run(engine.close())


@pytest.mark.integration
@pytest.mark.xdist_group("sglang-eval")
def test_sglang_as_an_endpoint(sglang, tmp_path):
    config = write_config(tmp_path, task_rows(1), rollout={"max_new_tokens": 4096, "attempts": 1})
    command = ["eval", "--config", config, f"eval.endpoint={sglang}/v1"]
    # The prompt fits the server's context, though max_tokens does not.
    metrics = cli_json(*command)["metrics"]
    special_tokens = 5
    text = "system\nFind the bug.\nuser\nissue 0\nassistant\n"  # A token a byte.
    assert metrics["tokens/prompt"]["mean"] == len(text) + special_tokens
    assert metrics["tokens/sampled"]["mean"] > 0
    metrics = cli_json(*command, "env.prompts=full", f"eval.dir={tmp_path / 'long'}")["metrics"]
    assert metrics["endings/context_limit"]["mean"] == 1


@pytest.mark.integration
@pytest.mark.xdist_group("sglang-eval")
def test_sglang_plays_its_own_weights_and_then_each_checkpoint(sglang, run, tmp_path):
    command = ["eval", "--config", tmp_path / "c.yaml", "engine.kind=sglang", "engine.device=cpu"]
    command += [f"engine.urls=['{sglang}']", f"engine.weights_dir={tmp_path}"]
    results = [cli_json(*command, "eval.checkpoint=0"), *cli_json(*command, "eval.checkpoint=all")]
    assert [result["step"] for result in results] == [0, 2, 4]
    for result in results:
        assert_played_by(run.models[result["step"]], result)

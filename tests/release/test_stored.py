"""Today's code opens what the release wrote, and goes on from it as the release did."""

import json
import shutil

import numpy as np
import pytest
import yaml
from safetensors import deserialize
from safetensors.numpy import load_file

from codescout_jax import analysis
from codescout_jax.evaluation.results import compare
from tests.release import helpers
from tests.release.helpers import HERE, SAVED_STEP, STORED, codescout, read_json
from tests.release.surface import describe_routes, lost

EXPECTED = read_json(STORED / "expected.json")

# These depend on the machine, or on how the work is batched and packed.
NOT_RESULTS = ("time/", "speed/", "engine/", "tokens/computed", "tokens/padding")


def assert_same_results(today, release, ignored=()):
    names = [name for name in release if not name.startswith(("stage", *NOT_RESULTS, *ignored))]
    expected = {name: release[name] for name in names}
    assert {name: today[name] for name in names} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def rl_line(run, step):
    lines = helpers.metrics(run)
    return next(line for line in lines if line["stage"] == "rl" and line["step"] == step)


def test_a_run_loads(folder):
    run = analysis.load_run(folder / "run")
    lines = helpers.metrics(STORED / "run")
    assert run.name == "run"
    assert run.checkpoints == (SAVED_STEP,)
    assert len(run.metrics) == len(lines)
    assert run.curve("train/loss")[SAVED_STEP] == rl_line(STORED / "run", SAVED_STEP)["train/loss"]

    settings = yaml.safe_load((STORED / "run/config.yaml").read_text())
    del settings["provenance"]
    del settings["run_dir"]
    assert lost(settings, run.config.model_dump(mode="json")) == {}


def test_a_runs_episodes_load(folder):
    run = analysis.load_run(folder / "run")
    table = run.episodes()
    assert {"ending", "reward", "reward/multiturn_reward", "advantage"} <= set(table.columns)
    assert table.groupby("stage").size().to_dict() == {"eval": 12, "rl": 16}

    rows = table[(table["stage"] == "rl") & (table["step"] == SAVED_STEP)]
    groups = run.groups(SAVED_STEP)
    for row in rows.itertuples():
        assert row.task_id == groups[row.group].episodes[0].task_id
    episodes = [episode for group in groups for episode in group.episodes]
    calls = [call for episode in episodes for call in episode.calls]
    logged = rl_line(STORED / "run", SAVED_STEP)
    assert np.mean([episode.reward for episode in episodes]) == logged["reward/mean"]
    assert sum(len(call.sampled) for call in calls) == logged["tokens/sampled"]
    assert all(episode.messages for episode in episodes)
    assert all(call.text for call in calls)


def test_tensorboards_files_load_alone(folder):
    from_events = analysis.load_run(folder / "run/tensorboard").curve("train/loss", "sft")
    logged = analysis.load_run(folder / "run").curve("train/loss", "sft")
    assert from_events.to_dict() == pytest.approx(logged.to_dict())


def test_report(folder):
    findings = json.loads(codescout(folder, "report", "run", "--json"))
    assert lost(EXPECTED["commands"]["report"], findings) == {}
    analysis.write_report(analysis.load_runs([folder / "run", folder / "proxy_run"]), folder / "a")
    assert "is wrong." in (folder / "a").read_text()


def test_inspect(folder):
    shown = json.loads(codescout(folder, *helpers.INSPECT, "--row", "0", "--json"))
    (release,) = EXPECTED["commands"]["inspect"]
    # The release called this row "episode 1", which is not the number that --row takes.
    source = release["source"].replace("episode 1", "row 0")
    assert lost([release | {"source": source}], shown) == {}


def test_export_gives_the_releases_files(folder):
    shutil.rmtree(folder / "run/export")
    codescout(folder, "export", "run", "--out", "model")
    release = STORED / "run/export/final"

    def weights(export):
        return dict(deserialize((export / "model.safetensors").read_bytes()))

    assert weights(folder / "model") == weights(release)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert lost(read_json(release / name), read_json(folder / "model" / name)) == {}
    settings = yaml.safe_load((folder / "model/codescout.yaml").read_text())
    assert lost(yaml.safe_load((release / "codescout.yaml").read_text()), settings) == {}


def test_a_run_resumes_with_the_releases_next_step(folder):
    codescout(folder, *helpers.RESUME_RUN)
    run = folder / "run"
    before = helpers.metrics(STORED / "run")
    assert helpers.metrics(run)[: len(before)] == before

    expected = EXPECTED["next step"]
    assert helpers.sampled_ids(analysis.load_run(run), SAVED_STEP + 1) == expected["sampled"]
    assert_same_results(rl_line(run, SAVED_STEP + 1), expected["metrics"])

    # The learning rate is 3e-4. Without the stored moments, weights would be off by about as much.
    weights = load_file(run / "export/final/model.safetensors")
    for name, array in load_file(STORED / "next_weights.safetensors").items():
        np.testing.assert_allclose(weights[name], array, rtol=0, atol=3e-6, err_msg=name)


def test_an_evaluation_resumes_and_compares(folder):
    """It was stopped at two tasks of four. Other digests or fingerprints would be refused."""
    result = json.loads(codescout(folder, *helpers.RESUME_EVALUATION))
    expected = EXPECTED["evaluation"]
    exact = ("folder", "step", "tasks", "episodes", "failures", "settings", "digests")
    assert lost({key: expected[key] for key in exact}, result) == {}
    for task, scores in expected["scores"].items():
        assert_same_results(result["scores"][task], scores)

    before = STORED / expected["folder"]
    after = folder / expected["folder"]
    for episode in before.glob("episodes/*"):
        assert (after / "episodes" / episode.name).read_bytes() == episode.read_bytes()

    comparison = json.loads(codescout(folder, "eval", "--compare", before, after, "--json"))
    assert comparison["tasks"] == 2
    assert comparison["settings"] == {}
    assert compare(before, after) == comparison


def test_a_proxy_resumes_with_its_store_and_answers_on_every_route(folder):
    expected = EXPECTED["proxy"]
    with helpers.serving_proxy(folder) as proxy:
        proxy.wait_for_step(1)
        assert lost(expected["accounts"], proxy.accounts()) == {}
        assert lost(read_json(HERE / "surface.json")["routes"], describe_routes(proxy)) == {}
        proxy.finish_second_group(expected["receipt"])

    # Step 2 trains two stored calls. The counts left out include those just made.
    ignored = ("tokens/sampled", "tokens/dropped/")
    assert_same_results(rl_line(folder / "proxy_run", 2), expected["metrics"], ignored)

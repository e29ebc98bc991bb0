"""Whole runs of the toy game, each in a process of its own, as users start them."""

import signal
import socket
from collections import Counter

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from codescout_jax.config.load import load_config
from codescout_jax.episodes.store import read_groups
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.claim import claim
from codescout_jax.training.train import train
from tests.training import toy
from tests.training.helpers import Training, read_metrics, saved_weights, without_timings

# The hardest case to resume: a reference to restore, and two updates in a batch.
SETTINGS = {"steps": 8, "loss": {"kind": "gspo", "kl": 0.01, "updates_per_batch": 2}}


def start(config, *overrides, **variables):
    return Training(config, *overrides, environment=toy.environment(**variables))


def logged(run_dir, step):
    return lambda: any(line["step"] >= step for line in read_metrics(run_dir))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    config = toy.write_config(tmp_path_factory.mktemp("whole"), **SETTINGS)
    start(config, "trainer.profile_steps=[2]").finish()
    return config.parent / "run"


def test_a_run_folder_holds_what_the_docs_say(whole):
    lines = read_metrics(whole)
    assert [line["step"] for line in lines if line["stage"] == "eval"] == [0, 4, 6, 8]
    updates = [line for line in lines if line["stage"] == "rl"]
    assert [line["step"] for line in updates] == list(range(1, 9))
    for line in updates:
        episodes = [
            e
            for group in read_groups(whole / f"episodes/rl-{line['step']:06}.parquet")
            for e in group.episodes
        ]
        assert (
            line["tokens/sampled"]
            == line["tokens/trained"]
            == sum(episode.sampled_tokens for episode in episodes)
        )
        assert line["reward/mean"] == pytest.approx(
            np.mean([episode.reward for episode in episodes])
        )
        assert line["policy/logprob_gap"] < 1e-3  # at temperature 0.6
        assert line["policy/staleness_max"] == 0
        assert line["time/update"] > 0
    assert updates[0]["policy/kl"] < 1e-8 < updates[-1]["policy/kl"]

    board = EventAccumulator(str(whole / "tensorboard" / "rl")).Reload()
    assert set(board.Tags()["scalars"]) == {name for line in updates for name in line} - {
        "stage",
        "step",
    }
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(
        [u["train/loss"] for u in updates]
    )
    assert b"Now capitals!" in board.Tensors("episode")[0].tensor_proto.string_val[0]
    assert len(list(whole.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1
    assert {"6", "8"} <= {path.name for path in (whole / "checkpoints").iterdir()}
    assert len(list((whole / "checkpoints").iterdir())) < 4
    assert load_config(whole / "config.yaml").loss.kl == 0.01


def test_after_kills_and_signals_a_run_ends_exactly_as_if_never_interrupted(whole, tmp_path):
    config, run = toy.write_config(tmp_path, **SETTINGS), tmp_path / "run"
    moments = [
        (signal.SIGKILL, logged(run, 1)),  # in the middle of a batch, before any checkpoint
        (signal.SIGKILL, lambda: any(run.glob("checkpoints/2*"))),  # while one is being written
        (signal.SIGINT, logged(run, 3)),
        (signal.SIGKILL, logged(run, 7)),
    ]
    for number, moment in moments:
        process = start(config)
        process.wait_for(moment)
        process.send_signal(number)
        output = process.finish(-number if number == signal.SIGKILL else 128 + number)
        assert number == signal.SIGKILL or "The same command resumes" in output
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "rl", "st')
    assert "Resuming from step" in start(config).finish()

    assert without_timings(read_metrics(run)) == without_timings(read_metrics(whole))
    np.testing.assert_equal(saved_weights(run, 8), saved_weights(whole, 8))
    assert sorted(path.name for path in run.glob("episodes/*")) == sorted(
        path.name for path in whole.glob("episodes/*")
    )
    board = EventAccumulator(str(run / "tensorboard" / "rl")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 9))


def test_an_asynchronous_run_stopped_with_slow_groups_in_flight_trains_each_task_once(tmp_path):
    config, run = toy.write_config(tmp_path), tmp_path / "run"
    overrides = [
        "steps=20",
        "rollout.max_staleness=2",
        "env.args.delay=0.05",
        "checkpoint.every=99",
        "optimizer.lr=3e-4",
    ]
    process = start(config, *overrides)
    process.wait_for(logged(run, 3))
    with pytest.raises(CodeScoutError, match="Another process is training"):
        train(load_config(config, overrides))
    process.terminate()
    process.finish(128 + signal.SIGTERM)
    assert [path.name for path in run.glob("checkpoints/*")] == [str(read_metrics(run)[-1]["step"])]
    start(config, *overrides).finish()

    trained = Counter(
        group.key for path in run.glob("episodes/rl-*") for group in read_groups(path)
    )
    assert trained == {f"train-{n}": 1 for n in range(40)}
    updates = [line for line in read_metrics(run) if line["stage"] == "rl"]
    assert 0 < max(line["policy/staleness_max"] for line in updates) <= 2


def test_resuming_with_other_settings_or_data_is_refused(whole):
    config, before = whole.parent / "toy.yaml", read_metrics(whole)
    with pytest.raises(CodeScoutError, match="optimizer.lr: 0.003 -> 0.1"):
        train(load_config(config, ["optimizer.lr=0.1"]))
    tasks = whole.parent / "train.jsonl"
    tasks.write_text(tasks.read_text().replace("Go 39", "Stop"))
    with pytest.raises(CodeScoutError, match="training data has changed"):
        train(load_config(config, ["mesh.data=4"]))
    assert read_metrics(whole) == before


@pytest.mark.integration
@pytest.mark.slow
def test_two_hosts_train_save_and_resume_on_another_mesh_and_agree_with_one(
    whole, tmp_path, monkeypatch
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    config, run = toy.write_config(tmp_path, **SETTINGS), tmp_path / "run"
    caches = {
        "XDG_CACHE_HOME": tmp_path / "cache",
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "cache" / "own",
    }
    for overrides, devices, cache in zip(
        (["steps=2"], ["steps=4", "mesh.tensor=2"]), (1, 2), caches, strict=True
    ):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = {
                "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}",
                "JAX_NUM_PROCESSES": "2",
            }
        cluster |= {cache: str(caches[cache]), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        processes = [
            start(config, *overrides, devices=devices, JAX_PROCESS_ID=str(n), **cluster)
            for n in range(2)
        ]
        try:
            for process in processes:
                process.finish()
        finally:
            for process in processes:
                process.kill()
        assert not list(tmp_path.glob("cache/**/jit_*")), (
            "the next run would hang on a program that one host cached"
        )
    assert "JAX_COMPILATION_CACHE_DIR is not used" in processes[0].output
    start(config, "steps=6").finish()

    for name in ("reward/mean", "train/loss", "train/grad_norm"):
        ours, alone = (
            [line[name] for line in read_metrics(one) if line["stage"] == "rl"]
            for one in (run, whole)
        )
        assert ours == pytest.approx(alone[:6], rel=1e-3, abs=1e-5)
    for name, weight in saved_weights(whole, 6).items():
        np.testing.assert_allclose(saved_weights(run, 6)[name], weight, atol=2e-4)


def test_a_bug_in_a_users_environment_loses_no_update(tmp_path):
    config = toy.write_config(
        tmp_path, env={"kind": "tests.training.toy:Game", "args": {"sessions": 16}}
    )
    with pytest.raises(KeyError, match="odd"):
        train(load_config(config, ["data.validation=null"]))
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["1"]


def test_a_run_that_made_no_update_can_start_again_with_other_settings(tmp_path):
    config, metrics = toy.write_config(tmp_path), tmp_path / "run" / "metrics.jsonl"
    with claim(load_config(config)):
        metrics.write_text('{"stage": "eval", "step": 0}\n')
    with claim(load_config(config)):
        assert metrics.exists()
    with claim(load_config(config, ["rollout.context=64"])):
        assert not metrics.exists()


def test_lost_episodes_are_counted_and_too_many_stop_the_run(tmp_path):
    broken = [f"train-{n}" for n in range(40)]
    config = toy.write_config(
        tmp_path, env={"kind": "tests.training.toy:Game", "args": {"broken": broken}}
    )
    overrides = ["rollout.attempts=1", "data.validation=null", "steps=1"]
    with pytest.raises(CodeScoutError, match="16 of the last 16 episodes.*The clone failed"):
        train(load_config(config, overrides))
    (line,) = train(load_config(config, [*overrides, "rollout.max_failure_rate=1"])).lines
    assert (line["episodes/failed"], line["train/skipped"]) == (16, 1)
    assert "reward/mean" not in line

"""Whole runs that meet a closed pipe, a full disk, or a change of plan."""

import os
import signal
import subprocess
import sys

import pytest

from codescout_jax.config.load import load_config
from codescout_jax.training.train import train
from tests.training import toy
from tests.training.helpers import read_metrics

pytestmark = pytest.mark.integration

TRAIN = [sys.executable, "-m", "codescout_jax", "train", "--config"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_that_also_ends_tee_still_saves(tmp_path, number):
    config = toy.write_config(tmp_path, steps=999, checkpoint={"every": 999})
    # The two share a process group, as a shell's pipeline does.
    tee = subprocess.Popen(
        ["env", "--default-signal", "tee", tmp_path / "log"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,
    )
    run = subprocess.Popen(
        ["env", "--default-signal", *TRAIN, config, "data.validation=null"],
        stdout=tee.stdin,
        stderr=subprocess.STDOUT,
        env=toy.environment(),
        process_group=tee.pid,
    )
    tee.stdin.close()
    assert any(b"rl step 1/" in line for line in tee.stdout), (tmp_path / "log").read_text()
    os.killpg(tee.pid, number)
    assert tee.wait() == -number
    assert run.wait() == 128 + number
    saved = [path.name for path in tmp_path.glob("run/checkpoints/*")]
    assert saved == [str(read_metrics(tmp_path / "run")[-1]["step"])]


def test_a_checkpoint_that_does_not_fit_stops_the_run_at_once_in_one_message(tmp_path):
    config = toy.write_config(tmp_path, steps=999, checkpoint={"every": 20})
    command = ["prlimit", "--fsize=100000", *TRAIN, config, "data.validation=null"]
    environment = toy.environment(JAX_ENABLE_COMPILATION_CACHE="false")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert done.stderr.count("File too large") == 1
    assert f"could not be written to {tmp_path}/run/checkpoints" in done.stderr.splitlines()[-1]
    assert 20 <= read_metrics(tmp_path / "run")[-1]["step"] < 40


def test_more_steps_for_a_finished_run_do_not_warm_up_again(tmp_path):
    config = toy.write_config(tmp_path, optimizer={"lr": 1e-3, "warmup": 0.5})
    for steps in (4, 12):
        train(load_config(config, [f"steps={steps}", "data.validation=null"]))
    rates = [line["train/lr"] for line in read_metrics(tmp_path / "run")]
    assert rates == pytest.approx([0, 5e-4] + [1e-3] * 10)

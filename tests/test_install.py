"""The product as users get it: installed, and run from another folder."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.integration
@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_smoke_runs_from_an_installed_package(tmp_path, route):
    source = tmp_path / "source"
    venv = tmp_path / "venv"
    run("git", "clone", "--quiet", ROOT, source)
    requirement = f"git+{source.as_uri()}"
    if route == "wheel":
        options = ("--quiet", "--wheel", "--python", sys.executable, "--out-dir", tmp_path)
        run(UV, "build", *options, source)
        (requirement,) = tmp_path.glob("*.whl")
    run(UV, "venv", "--quiet", "--python", sys.executable, venv)
    # This installs neither torch nor the test tools.
    run(UV, "pip", "install", "--quiet", "--python", venv / "bin/python", requirement)

    installed = Path(sysconfig.get_path("purelib", vars={"base": str(venv)}))
    shipped = run("git", "ls-files", "codescout_jax", "sandboxes", cwd=source).split()
    assert [name for name in shipped if not (installed / name).exists()] == []
    shutil.rmtree(source)

    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "JAX_NUM_CPU_DEVICES")
    }
    output = run(
        venv / "bin/codescout", "train", "--config", "smoke", cwd=tmp_path, env=environment
    )
    assert "tensorboard --logdir runs/smoke/tensorboard" in output
    lines = [
        json.loads(line)
        for line in (tmp_path / "runs/smoke/metrics.jsonl").read_text().splitlines()
    ]
    for stage in ("sft", "rl"):
        assert min(line["train/grad_norm"] for line in lines if line["stage"] == stage) > 0
    assert max(line.get("policy/logprob_gap", 0) for line in lines) < 1e-3

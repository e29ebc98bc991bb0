import json
import os
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks import gpu
from codescout_jax.cli import bench
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.choose import XLA
from codescout_jax.plan.bench import cases, models, runner, worker
from codescout_jax.plan.bench.kernels import route_attention

# A rented image with JAX on it is unlikely to have these, and may have no network.
NOT_NEEDED = ("grain", "tantivy", "tree_sitter", "tensorboard", "matplotlib")


def test_every_case_runs_on_a_cpu_with_no_network_and_few_packages(tmp_path):
    for name in NOT_NEEDED:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    offline = ["bwrap", "--dev-bind", "/", "/", "--unshare-net"]
    out = tmp_path / "results" / "bench.json"
    done = subprocess.run(
        [*offline, sys.executable, "-m", "codescout_jax", "bench", "--json", "--out", out],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results == json.loads(out.read_text())
    assert (results["device"], results["jax"]) == ("cpu", jax.__version__)
    by_name = {case["name"]: case for case in results["cases"]}
    assert {name.split("/")[0] for name in by_name} == {"attention", "experts", "update", "sample"}
    assert all(case["ok"] and case["tokens_per_second"] > 0 for case in by_name.values())
    assert 0 < by_name["attention/xla/forest"]["kernel_error"] < 1e-4
    # Two rows, each with the prompt and four branches. A branch's last token predicts nothing.
    assert by_name["update/toy-lora/rl-forest"]["computed_tokens"] == 2 * (128 + 4 * 127)


def test_a_case_that_raises_crashes_or_hangs_costs_only_itself(tmp_path, monkeypatch):
    (tmp_path / "faulty_cases.py").write_text(
        f"""
import json, os, pathlib, time

def describe():
    names = ["first", "raises", "crashes", "hangs", "last"]
    return dict(device="GPU", dtype="float32", jax="0", names=names, skipped={{"big": "No room."}})

def measure(name):
    print("noise from a library")
    if name == "raises":
        raise MemoryError("too big")
    if name == "crashes":
        os.abort()
    if name == "hangs":
        time.sleep(600)
    written = json.loads(pathlib.Path("{tmp_path}/out.json").read_text())["cases"]
    return dict(
        tokens_per_second=12500, share_of_peak=0.4, published_tokens_per_second=6229,
        saw=len(written),
    )
"""
    )
    monkeypatch.syspath_prepend(tmp_path)
    real = runner.Worker
    monkeypatch.setattr(runner, "Worker", lambda: real("faulty_cases", seconds=8))
    result = CliRunner().invoke(bench.command, ["--out", str(tmp_path / "out.json")])
    assert "These cases failed: raises, crashes, hangs" in str(result.exception)
    found = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert [case.get("saw", case.get("error")) for case in found] == [
        0,
        "MemoryError: too big",
        "Its process ended with status -6.",
        "It did not end in 8 s.",
        4,
    ]
    assert "12,500 tokens/s, 40.0% of peak, prime-rl publishes 6,229" in result.stdout
    assert "skipped. No room." in result.stdout


def test_closing_ends_a_worker_that_is_busy(tmp_path):
    with closing(runner.Worker("time", seconds=0.1)) as busy, pytest.raises(CodeScoutError):
        start = time.monotonic()
        busy.call("sleep", 600)
    assert time.monotonic() - start < 30


def test_a_wrong_kernel_gets_no_time():
    def sees_everything(q, k, v, ends, tile):
        return XLA.attend_row(q, k, v, jnp.full_like(ends, len(ends)), tile)

    wrong = replace(XLA, tile=16, attend_row=sees_everything)
    with pytest.raises(CodeScoutError, match="differ from the reference"):
        route_attention(wrong, models.TOY, jnp.dtype("float32"), np.full(64, 64, np.int32))


@pytest.mark.parametrize(
    ("kind", "capability", "gib", "routes", "runs_4b"),
    [
        ("NVIDIA A100-SXM4-80GB", "8.0", 73, {"cudnn", "plain-cudnn"}, True),
        ("Tesla T4", "7.5", 13, {"xla"}, False),
    ],
)
def test_a_gpu_gets_its_own_routes_and_the_cases_that_fit(
    monkeypatch, kind, capability, gib, routes, runs_4b
):
    device = SimpleNamespace(
        platform="gpu",
        device_kind=kind,
        compute_capability=capability,
        memory_stats=lambda: {"bytes_limit": gib * 1024**3},
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(worker, "_cases", worker._cases.__wrapped__)
    found = worker.describe()
    assert {name.split("/")[1] for name in found["names"] if "attention" in name} == routes
    assert ("update/Qwen3-4B-lora/rl-chains" in found["names"]) == runs_4b
    assert len(found["names"]) + len(found["skipped"]) == len(cases.cases_for(device))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Qwen3-0.6B", models.QWEN3_0_6B),
        ("Qwen3-4B", models.QWEN3_4B),
        ("Qwen3-Coder-30B-A3B-Instruct", models.QWEN3_CODER_30B),
    ],
)
def test_its_models_have_the_published_shapes(shared_data, name, config):
    published = json.loads((shared_data / "models" / name / "config.json").read_text())
    assert config == DecoderConfig.from_hf(published)


def test_the_released_script_still_runs():
    run = CliRunner().invoke(gpu.main, ["--tiny", "--json"], catch_exceptions=False)
    (result,) = json.loads(run.stdout)
    assert result["tokens"] == 4 * 128
    assert 0 < result["kernel_error"] < 1e-4
    assert "sees no GPU" in CliRunner().invoke(gpu.main, []).output

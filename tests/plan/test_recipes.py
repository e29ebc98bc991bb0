"""Each big recipe, compiled for its hardware by the command that users run."""

import json
import shutil
import subprocess
import sys
from functools import partial

import pytest

pytestmark = [pytest.mark.accel, pytest.mark.timeout(1200)]  # the TPU compiler takes minutes

slow = partial(pytest.param, marks=pytest.mark.slow)

RECIPES = {
    "4b": ("codescout_4b", "Qwen3-4B-Instruct-2507", 8, 4, 40_960),
    "14b": slow("codescout_14b", "Qwen3-14B", 8, 4, 50_000),
    "1_7b": slow("codescout_1_7b", "Qwen3-1.7B", 8, 4, 32_768),
    "tpu": pytest.param(
        "codescout_4b_tpu", "Qwen3-4B-Instruct-2507", 8, 8, 40_960, marks=pytest.mark.tpu
    ),
    "sft_2": slow("openthoughts_sft_4b", "Qwen3-4B", 2, 2, 32_768),
    "sft_4": slow("openthoughts_sft_4b", "Qwen3-4B", 4, 4, 32_768),
    "sft_8": slow("openthoughts_sft_4b", "Qwen3-4B", 8, 8, 32_768),
    "hybrid": ("codescout_qwen3_5_4b", "Qwen3.5-4B-text", 8, 4, 40_960),
    "32b": slow("swe_repair_32b", "Qwen3-32B", 8, 4, 32_768),
    "30b": ("external_agent_coder_30b", "Qwen3-Coder-30B-A3B-Instruct", 8, 4, 131_072),
}


@pytest.mark.parametrize(
    ("recipe", "model", "count", "devices", "context"), RECIPES.values(), ids=RECIPES
)
def test_the_recipe_fits_at_full_context(
    shared_data, tmp_path, recipe, model, count, devices, context
):
    shutil.copy(shared_data / "models" / model / "config.json", tmp_path)
    command = [sys.executable, "-m", "codescout_jax", "plan", "--config", recipe, "--json"]
    done = subprocess.run(
        [*command, f"model.path={tmp_path}", f"hardware.count={count}"],
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    plan = json.loads(done.stdout)

    assert (plan["devices"], plan["context"], plan["fused_kernel"], plan["fits"]) == (
        devices,
        context,
        True,
        True,
    )
    assert plan["peak_bytes"] < 0.9 * plan["capacity_bytes"]
    assert plan["server_cache_tokens"] is None or plan["server_cache_tokens"] >= 4 * context
    assert "involuntary full rematerialization" not in done.stderr.lower()

    # Nothing larger is gathered than the output head in bfloat16, as a stack of layers or a
    # float32 table would be.
    shape = json.loads((tmp_path / "config.json").read_text())
    accumulate = next(phase for phase in plan["phases"] if phase["name"] == "accumulate")
    gathers = next(own for own in accumulate["collectives"] if own["kind"] == "all-gather")
    assert gathers["largest_bytes"] <= 2 * shape["vocab_size"] * shape["hidden_size"]


@pytest.mark.parametrize(
    ("recipe", "model", "device", "kernels", "dtype"),
    [
        ("codescout_4b_one_gpu", "Qwen3-4B-Instruct-2507", None, "mosaic-gpu", "bfloat16"),
        slow("codescout_qwen3_5_4b_one_gpu", "Qwen3.5-4B-text", None, "mosaic-gpu", "bfloat16"),
        slow("quickstart_gpu", "Qwen3-0.6B", None, "xla", "float32"),
        ("codescout_4b_one_gpu", "Qwen3-4B-Instruct-2507", "a100", "cudnn", "bfloat16"),
    ],
)
def test_one_gpu_is_enough(shared_data, recipe, model, device, kernels, dtype):
    command = [sys.executable, "-m", "codescout_jax", "plan", "--config", recipe, "--json"]
    command += ["--price=2", f"model.path={shared_data}/models/{model}"]
    done = subprocess.run(
        [*command, *([f"hardware.device={device}"] if device else [])],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    assert (plan["devices"], plan["fits"], plan["kernels"], plan["dtype"]) == (
        1,
        True,
        kernels,
        dtype,
    )
    assert plan["engine_cache_tokens"] >= 6 * plan["context"]
    assert 0 < plan["hours"]["low"] < plan["hours"]["high"]
    assert plan["cost"] == {end: 2 * hours for end, hours in plan["hours"].items()}

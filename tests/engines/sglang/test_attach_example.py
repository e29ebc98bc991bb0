"""The example under "Servers of your own" in docs/sglang.md."""

import asyncio
import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from codescout_jax.config.load import load_config
from codescout_jax.engines.sglang import process
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.packing import pack_update
from codescout_jax.learning.step import Compute
from codescout_jax.learning.teachers import find_teacher
from codescout_jax.learning.updates import imitation_update
from codescout_jax.models import tiny
from codescout_jax.models.source import ModelSource
from tests.engines.sglang.helpers import sglang_python, until
from tests.episodes.helpers import random_episodes
from tests.models.helpers import mesh_of
from tests.training.helpers import ROOT, read_metrics

PAGE = (ROOT / "docs" / "sglang.md").read_text().partition("## Servers of your own")[2]
EXAMPLE = PAGE.split("```")[1].removeprefix("bash\n").replace("\\\n", "")
EXPORT, SERVER, TRAINER = (shlex.split(line, comments=True) for line in EXAMPLE.splitlines())


def after(words, flag):
    return words[words.index(flag) + 1]


def gpus(words):
    return set(dict(word.split("=") for word in words[:1])["CUDA_VISIBLE_DEVICES"].split(","))


def test_the_server_suits_the_recipe_and_has_a_gpu_of_its_own():
    config = load_config(after(TRAINER, "--config"), TRAINER[-1:])
    assert after(SERVER, "--model-path") == config.model.path
    assert int(after(SERVER, "--context-length")) >= config.rollout.context + 6
    assert config.engine.urls == (f"http://127.0.0.1:{after(SERVER, '--port')}",)
    assert not gpus(SERVER) & gpus(TRAINER)
    assert len(gpus(TRAINER)) == config.engine.first_gpu  # As many as the recipe was planned for.


def check_as_teacher(url, tmp_path):
    """Before it is trained, the server scores forked and chained calls as a local teacher does."""
    config = load_config("smoke")
    student = ModelSource.open(config.model)
    compute = Compute.choose(mesh_of(), student.config, config.model, config.trainer, 128)
    local = find_teacher("tiny-random", student, 128)
    local.load(compute, config.trainer, 128)
    episodes = random_episodes(np.random.default_rng(0), 12)
    packed = pack_update(imitation_update(episodes), compute.layout)
    is_target = packed.forest.targets.place >= 0
    served = find_teacher(url, student, 128)(packed)
    np.testing.assert_allclose(served[is_target], local(packed)[is_target], atol=1e-4)

    other = shutil.copytree(student.folder, tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace("<tool_call>", "<call>"))
    with pytest.raises(CodeScoutError, match="another vocabulary"):
        find_teacher(url, ModelSource(config.model, other.parent), 128)


@pytest.mark.integration
@pytest.mark.timeout(900)
@pytest.mark.slow
def test_it_trains_adapters_with_the_model_and_the_device_swapped(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = str(placeholder.getsockname()[1])
    for_lora = PAGE.split("With `model.lora`, add `")[1].partition("`")[0].replace("RANK", "4")
    swaps = {
        after(SERVER, "--model-path"): str(tiny.cached_folder()),
        after(SERVER, "--context-length"): "2048",
        after(SERVER, "--port"): port,
    }
    flags = [swaps.get(word, word) for word in SERVER[SERVER.index("-m") : -1]]
    on_a_cpu = [*process._CPU_FLAGS, "--device=cpu", "--dtype=float32", "--max-total-tokens=16384"]
    environment = os.environ | dict([EXPORT[1].split("=")]) | {
        "TORCHDYNAMO_DISABLE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/rendezvous",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "JAX_NUM_CPU_DEVICES": "1",
    }  # fmt: skip
    log = Path(tmp_path, "server.log")
    command = [sglang_python(), *flags, *for_lora.split(), *on_a_cpu, "--grammar-backend=none"]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, process_group=0
        )
    try:
        asyncio.run(until(lambda: server.poll() is not None or "ready to roll" in log.read_text()))
        assert server.poll() is None, log.read_text()
        check_as_teacher(f"http://127.0.0.1:{port}", tmp_path)
        overrides = [
            TRAINER[-1].replace(after(SERVER, "--port"), port),
            "engine.kind=sglang",
            f"engine.weights_dir={tmp_path}",
            f"run_dir={tmp_path}/run",
            "model.lora={rank: 4, targets: [q_proj, v_proj, up_proj, down_proj]}",
            "rollout.max_staleness=1",
            "data.validation=null",
            "steps=3",
        ]
        done = subprocess.run(
            [sys.executable, "-m", "codescout_jax", "train", "--config", "smoke", *overrides],
            env=environment,
            capture_output=True,
            text=True,
        )
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert done.returncode == 0, done.stderr
    assert "merged" not in done.stderr
    steps = [line for line in read_metrics(tmp_path / "run") if line["stage"] == "rl"]
    assert len(steps) == 3
    assert steps[0]["policy/logprob_gap"] < 1e-4  # After SFT, so the adapter is not zero.
    assert max(step["policy/staleness_max"] for step in steps) == 1

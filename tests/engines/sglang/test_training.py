"""One `codescout train` run on two real servers. A server is killed, and later the trainer."""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from codescout_jax.engines.sglang.client import KEY_VARIABLE
from codescout_jax.episodes.records import Ending
from codescout_jax.episodes.store import read_groups
from codescout_jax.runs.folder import RunFolder
from tests.engines.sglang.helpers import alive, sglang_python, until

pytestmark = [
    pytest.mark.integration,
    pytest.mark.xdist_group("sglang-training"),
    pytest.mark.timeout(900),
]

TASKS, GROUPS, GROUP_SIZE = 16, 2, 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, shared_memory = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("weights")
    log = tmp_path_factory.mktemp("output") / "train.log"
    overrides = {
        "run_dir": folder,
        "steps": 1000,
        "data.train.count": TASKS,
        "data.validation": "null",
        "model.compute_dtype": "float32",
        "rollout.temperature": 0.7,
        "rollout.max_staleness": 0,
        "rollout.groups_per_step": GROUPS,
        "rollout.group_size": GROUP_SIZE,
        "rollout.attempts": 1,  # The engine alone must hide the death.
        "optimizer.lr": 1e-3,  # Large enough that weights one step old would show in the gap.
        "engine.kind": "sglang",
        "engine.device": "cpu",
        "engine.servers": 2,
        "engine.python": sglang_python(),
        "engine.weights_dir": shared_memory,
    }
    command = [sys.executable, "-m", "codescout_jax", "train", "--config", "smoke"]
    with log.open("w") as output:
        trainer = psutil.Popen(
            command + [f"{key}={value}" for key, value in overrides.items()],
            env={**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )

    def steps():
        metrics = folder / "metrics.jsonl"
        lines = map(json.loads, metrics.read_text().split("\n")[:-1]) if metrics.exists() else ()
        return [line for line in lines if line["stage"] == "rl"]

    def wait_for(condition):
        asyncio.run(until(lambda: trainer.poll() is not None or condition(), 600, every=0.2))
        assert trainer.poll() is None, log.read_text()

    try:
        wait_for(lambda: len(steps()) >= 2)
        servers = [
            child
            for child in alive(trainer.children())
            if "sglang.launch_server" in child.cmdline()
        ]
        key, family = servers[0].environ()[KEY_VARIABLE], trainer.children(recursive=True)
        scratch = [Path(server.environ()["TMPDIR"]) for server in servers]
        servers[0].kill()
        wait_for(lambda: any(step["engine/server_recoveries"] for step in steps()[:-2]))
        family += trainer.children(recursive=True)
        assert list(shared_memory.iterdir())
    finally:
        if trainer.poll() is None:
            trainer.kill()
        trainer.wait()
    return SimpleNamespace(
        folder=folder,
        steps=steps(),
        log=log,
        key=key,
        family=family,
        shared_memory=shared_memory,
        scratch=scratch,
    )


def test_trainer_and_servers_agree_at_every_step_of_multi_turn_grpo(run):
    assert len(run.steps) >= 5
    assert max(step["policy/logprob_gap"] for step in run.steps) < 1e-3
    assert max(step["policy/staleness_max"] for step in run.steps) == 0
    assert sum(step["train/grad_norm"] > 0 for step in run.steps) >= 3
    assert max(step["turns/mean"] for step in run.steps) > 1


def test_the_death_of_a_server_costs_no_task(run):
    assert sum(step["engine/server_failures"] for step in run.steps) == 1
    assert run.steps[-1]["engine/servers_up"] == 2
    groups = [
        group
        for step in run.steps
        for group in read_groups(RunFolder(run.folder).episode_file("rl", step["step"]))
    ]
    assert [len(group.episodes) for group in groups] == [GROUP_SIZE] * GROUPS * len(run.steps)
    assert all(episode.ending != Ending.FAILED for group in groups for episode in group.episodes)
    for start in range(0, len(groups), TASKS):
        assert set(
            Counter(group.episodes[0].task_id for group in groups[start : start + TASKS]).values()
        ) == {1}


def test_a_killed_trainer_leaves_no_process_and_no_weights(run):
    assert len(run.family) > 6
    asyncio.run(until(lambda: not alive(run.family), 60))
    assert not list(run.shared_memory.iterdir())
    assert not any(folder.exists() for folder in run.scratch)


def test_the_admin_key_is_written_nowhere(run):
    files = [run.log, *(path for path in run.folder.rglob("*") if path.is_file())]
    assert run.folder / "servers" / "sglang-0.log" in files
    assert not [path for path in files if run.key.encode() in path.read_bytes()]

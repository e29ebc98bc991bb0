import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement
from packaging.version import Version
from pydantic import ValidationError

from codescout_jax.cli import doctor
from codescout_jax.config.engine import EngineSettings
from codescout_jax.engines.sglang.compilers import check_compilers
from codescout_jax.engines.sglang.devices import check_gpus
from codescout_jax.engines.sglang.process import Launch
from codescout_jax.errors import CodeScoutError
from tests.engines.sglang.helpers import alive, make_engine, until


def program(folder, name, body):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_each_server_has_its_own_gpus(tmp_path):
    assert EngineSettings(kind="sglang").server_gpus == (4, 5, 6, 7)
    for others in ({"kind": "jax"}, {"urls": ["http://127.0.0.1:1"]}, {"device": "cpu"}):
        assert EngineSettings(**{"kind": "sglang", **others}).server_gpus == ()
    settings = EngineSettings(kind="sglang", servers=2, tensor_parallel=2, first_gpu=2)
    launch = Launch(settings, tmp_path, (), {}, 64, "bfloat16", tmp_path, "secret")
    assert [launch.environment(index, tmp_path)["CUDA_VISIBLE_DEVICES"] for index in range(2)] == [
        "2,3",
        "4,5",
    ]
    assert "secret" not in repr(launch)


def test_the_launcher_can_ask_for_them_before_jax_starts():
    code = "import sys, codescout_jax.engines.sglang.devices; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_gpus_that_the_machine_lacks_are_refused(tmp_path, monkeypatch):
    program(
        tmp_path,
        "nvidia-smi",
        "echo 'GPU 0: NVIDIA H100 (UUID: GPU-a)'; echo 'GPU 1: NVIDIA H100 (UUID: GPU-b)'",
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    check_gpus(EngineSettings(kind="sglang", servers=1, first_gpu=1))
    with pytest.raises(CodeScoutError, match="GPUs 1 to 2, but nvidia-smi finds 2"):
        check_gpus(EngineSettings(kind="sglang", servers=2, first_gpu=1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"urls": ["127.0.0.1:30000"]}, "http://HOST:PORT"),
        ({"urls": ["http://127.0.0.1:port"]}, "Port"),
        ({"urls": ["http://me:key@127.0.0.1"]}, "no credentials"),
        ({"urls": ["http://127.0.0.1:1", "http://127.0.0.1:1/"]}, "listed twice"),
        ({"server_args": ["--context-length", "9"]}, "set by rollout.context"),
        ({"server_args": ["--admin-api-key=k"]}, "keeps its servers private"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        EngineSettings(**settings)


def test_a_missing_interpreter_and_too_long_a_context_are_named(tmp_path):
    with pytest.raises(CodeScoutError, match=r"engine\.python"):
        make_engine(tmp_path, python=str(tmp_path / "absent"))
    with pytest.raises(CodeScoutError, match=r"model\.yarn"):
        make_engine(tmp_path, context=40_000)


def test_a_server_that_fails_to_start_is_quoted(tmp_path):
    # The trainer's own interpreter has no SGLang.
    engine = make_engine(tmp_path, servers=2, python=sys.executable)
    with pytest.raises(
        CodeScoutError,
        match=r"(?s)exited with status 1.*sglang-\d.log ends.*No module named 'sglang'",
    ):
        asyncio.run(engine.start())
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]


def test_a_server_that_never_starts_is_ended_with_its_children(tmp_path):
    python = program(tmp_path, "python", "trap '' TERM; sleep 600 & wait")
    engine = make_engine(tmp_path, servers=1, python=python, start_timeout_seconds=2)

    async def scenario():
        start = asyncio.create_task(engine.start())
        await until(lambda: engine.servers[0].process)
        server = psutil.Process(engine.servers[0].process.pid)
        await until(server.children)
        family = [server, *server.children()]
        with pytest.raises(CodeScoutError, match="start_timeout_seconds"):
            await start
        await until(lambda: not alive(family), 30)

    asyncio.run(scenario())


def test_doctor_checks_what_a_config_needs(tmp_path, monkeypatch):
    def findings(*overrides):
        result = CliRunner().invoke(
            doctor.command, ["--json", "--config", "smoke", "engine.kind=sglang", *overrides]
        )
        return result.exit_code, {
            finding["name"]: finding["detail"] for finding in json.loads(result.stdout)
        }

    monkeypatch.setattr(doctor, "_checks", lambda config: [])
    python = program(tmp_path, "python", "echo 1.0.1")
    status, found = findings(
        "engine.device=cpu", f"engine.python={python}", f"engine.weights_dir={tmp_path}"
    )
    assert (status, list(found)) == (0, ["SGLang", "shared memory"])

    status, found = findings(
        "engine.device=cpu", f"engine.python={python}", f"model.path={tmp_path}/absent"
    )
    assert status == 1
    assert "the model can't be read" in found["shared memory"]
    assert f"{tmp_path}/absent" in found["shared memory"]

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    status, found = findings(f"engine.python={sys.executable}", f"engine.weights_dir={tmp_path}")
    assert status == 1
    assert "has no SGLang" in found["SGLang"]
    assert "nvidia-smi finds 0" in found["server GPUs"]
    assert "--shm-size" in found["shared memory"]
    assert "g++ is missing" in found["nvcc and g++"]


def test_the_compilers_are_tried_as_sglang_would_find_them(tmp_path, monkeypatch):
    python = tmp_path / "venv" / "bin" / "python"
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "system"))
    program(tmp_path, "g++", "echo '/usr/bin/ld: cannot find -lcuda: No such file' >&2; exit 1")
    with pytest.raises(CodeScoutError, match="system/bin/nvcc is missing"):
        check_compilers(python)

    own = tmp_path / "venv" / "cuda"
    (own / "bin").mkdir(parents=True)
    program(own / "bin", "nvcc", "echo 'error: unsupported GNU version!' >&2; exit 1")
    with pytest.raises(CodeScoutError, match=r"unsupported GNU version!\nInstall a g\+\+"):
        check_compilers(python)
    program(own / "bin", "nvcc", "echo 'Cuda compilation tools, release 13.0, V13.0.88'")
    with pytest.raises(CodeScoutError, match="Install NVIDIA's driver"):
        check_compilers(python)
    program(tmp_path, "g++", "")
    assert "release 13.0" in check_compilers(python)

    launch = Launch(EngineSettings(kind="sglang"), python, (), {}, 64, "bfloat16", tmp_path, "key")
    assert launch.environment(0, tmp_path)["CUDA_HOME"] == str(own)


def test_the_gpu_install_is_pinned_to_releases_with_a_matching_compiler():
    lines = (Path(__file__).parents[3] / "launch" / "sglang-gpu.txt").read_text().splitlines()
    pins = {pin.name: str(pin.specifier) for pin in map(Requirement, lines)}
    assert all(pin.startswith("==") for pin in pins.values())
    versions = {name: Version(pin[2:]) for name, pin in pins.items()}
    assert [name for name, own in versions.items() if own.is_prerelease] == ["flash-attn-4"]
    toolkit = ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-runtime")
    assert len({versions[name].release[:2] for name in toolkit}) == 1

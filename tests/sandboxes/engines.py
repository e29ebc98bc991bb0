"""Real container engines, each with a store of its own. One that can't start here is named."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.sandboxes.helpers import eventually

ENGINES = ("docker", "podman", "apptainer")


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@contextmanager
def running_engine(name):
    """The variables that select it."""
    program = "dockerd" if name == "docker" else name
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    with ExitStack() as stack:
        # A socket's path must be short.
        top = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        start = {"docker": _docker, "podman": _podman, "apptainer": _apptainer}[name]
        variables, probe = start(stack, top)
        done = subprocess.run(probe, env=os.environ | variables, capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"{name} itself does not start on this machine: {done.stderr[-300:]}")
        yield variables


def _docker(stack, top):
    if os.geteuid():
        pytest.skip("dockerd needs root")
    command = ["dockerd", f"--host=unix://{top}/socket", f"--pidfile={top}/pid", "--bridge=none"]
    command += [f"--data-root={top}/data", f"--exec-root={top}/exec"]
    command += [f"--{name}=false" for name in ("iptables", "ip6tables", "ip-forward", "ip-masq")]
    log = stack.enter_context((top / "log").open("w"))
    daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
    stack.callback(daemon.terminate)
    eventually(lambda: daemon.poll() is not None or "API listen" in (top / "log").read_text())
    return {"DOCKER_HOST": f"unix://{top}/socket"}, ["docker", "info"]


def _podman(stack, top):
    # crun refuses machines that have both versions of cgroups.
    (top / "containers.conf").write_text(f'[engine]\nruntime = "runc"\ntmp_dir = "{top}/tmp"\n')
    (top / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{top}/data"\nrunroot = "{top}/run"\n'
    )
    variables = {
        "CONTAINERS_CONF": f"{top}/containers.conf",
        "CONTAINERS_STORAGE_CONF": f"{top}/storage.conf",
    }
    return variables, ["podman", "info"]


def _apptainer(stack, top):
    return {}, ["unshare", "--user", "--map-root-user", "--net", "true"]

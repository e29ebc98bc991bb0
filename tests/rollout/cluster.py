"""A real Ray cluster on loopback, whose nodes are processes of ours."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.sandboxes.helpers import eventually

# Without the second, Ray binds to the machine's outside address.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def kill_node(node):
    """As a power cut would: all its processes at once."""
    with suppress(psutil.NoSuchProcess):
        top = psutil.Process(node.pid)
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    node.wait()


@contextmanager
def ray_cluster():
    """Yields a driver's variables, and a function that adds a node. The head has one CPU."""
    with ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        # Even with its reports off, a head asks cloud metadata addresses unless it finds this file.
        (top / "ray_bootstrap_config.yaml").write_text("{}")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def start(*options):
            command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
            command += ["--node-ip-address=127.0.0.1", "--object-store-memory=80000000"]
            command += ["--min-worker-port=0", "--max-worker-port=0"]
            command += ["--dashboard-agent-listen-port=0", f"--plasma-directory={top}", *options]
            log = Path(tempfile.mkstemp(dir=top)[1])
            variables = os.environ | QUIET | {"HOME": str(top), "PYTHONUNBUFFERED": "1"}
            with log.open("w") as file:
                node = subprocess.Popen(command, env=variables, stdout=file, stderr=file)
            stack.callback(kill_node, node)
            eventually(lambda: node.poll() is not None or "runtime started" in log.read_text(), 90)
            assert node.poll() is None, log.read_text()
            return node

        start("--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={top}/ray")
        address = f"127.0.0.1:{port}"
        yield QUIET | {"RAY_ADDRESS": address}, lambda: start(f"--address={address}")

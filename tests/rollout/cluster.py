"""A real Ray cluster of two nodes on loopback, in a process of ours."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Without the second, Ray binds to the machine's outside address.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
small = {"num_cpus": 1, "object_store_memory": 80_000_000, "node_ip_address": "127.0.0.1"}
cluster.add_node(include_dashboard=False, **small)
second = cluster.add_node(**small)
print("ready", cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
"""


def kill_tree(top):
    """As a power cut would: all its processes at once."""
    with suppress(psutil.NoSuchProcess):
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def ray_cluster():
    """Yields a driver's variables, and the second node's first process."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as top:
        # Even with its reports off, a head asks cloud metadata addresses unless it finds this file.
        Path(top, "ray_bootstrap_config.yaml").write_text("{}")
        shared = QUIET | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        variables = os.environ | shared | {"HOME": top, "RAY_TMPDIR": top}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", NODES], env=variables, **pipes) as nodes:
            try:
                _, address, pid = next(line for line in nodes.stdout if "ready" in line).split()
                assert address.startswith("127.0.0.1:")
                yield shared | {"RAY_ADDRESS": address}, psutil.Process(int(pid))
            finally:
                kill_tree(psutil.Process(nodes.pid))

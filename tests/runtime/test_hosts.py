import os
import socket
import subprocess
import sys

import pytest

SCRIPT = """
import sys, jax
from codescout_jax.runtime import hosts
address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)
hosts._LARGEST_PIECE = 1024
for size in (0, 1000, 5000):
    sent = bytes(index % 251 for index in range(size))
    assert hosts.from_leader(lambda: sent if jax.process_index() == 0 else None) == sent
"""


@pytest.mark.integration
def test_a_result_of_several_pieces_reaches_the_other_host_whole():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-c", SCRIPT, address]
    processes = [subprocess.Popen([*command, own], env=environment) for own in "01"]
    assert [process.wait(120) for process in processes] == [0, 0]

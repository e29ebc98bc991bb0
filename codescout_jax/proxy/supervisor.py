"""Run as a script: `supervisor.py LIFELINE_FD COMMAND...`. Nothing that the command starts outlives it.

The lifeline is a pipe that only the trainer holds open, so it closes however the trainer ends, `kill -9` included.
"""

import contextlib
import ctypes
import os
import select
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36
CANNOT_START = 127


def supervise(lifeline: int, command: list[str]) -> int:
    if (
        sys.platform == "linux"
    ):  # orphans become our children, even those that left the process group
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        process = subprocess.Popen(command, process_group=0)  # its `kill 0` must not reach us
    except OSError as error:
        print(f"Can't start {command[0]}: {error.strerror}", file=sys.stderr)
        return CANNOT_START
    while process.poll() is None and not select.select([lifeline], [], [], 0.05)[0]:
        continue
    status = process.returncode
    while descendants := psutil.Process().children(recursive=True):
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        os.wait()
    return 137 if status is None else status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2:]))

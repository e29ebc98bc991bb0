"""Run a command so that nothing it starts outlives it: `supervisor.py LIFELINE_FD COMMAND...`.

The lifeline is a pipe that only the trainer holds open, so it closes however the trainer ends,
`kill -9` included.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36
CANNOT_START = 127


def supervise(lifeline: int, command: list[str]) -> int:
    """Wait until the command ends or the lifeline closes, then kill all that is left.

    Returns the command's status as a shell would give it.
    """
    if sys.platform == "linux":
        # Orphans become our children, even those that left the process group.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        process = subprocess.Popen(command, process_group=0)  # Its `kill 0` must not reach us.
    except OSError as error:
        print(f"Can't start {command[0]}: {error.strerror}", file=sys.stderr)
        return CANNOT_START
    while process.poll() is None and not select.select([lifeline], [], [], 0.05)[0]:
        continue
    status = process.returncode
    _kill_descendants()
    if status is None:
        return 128 + signal.SIGKILL
    return status if status >= 0 else 128 - status


def _kill_descendants() -> None:
    while True:
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        os.wait()


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2:]))

"""Cleaning up after a trainer that gets no chance to, as after `kill -9`."""

import subprocess
from pathlib import Path

# `read` returns when the other end of the pipe closes, which the kernel sees to however the trainer ends.
_SCRIPT = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0'


class Watchdog:
    """A shell that leads a process group. When this process ends, it removes a folder and kills the group."""

    def __init__(self, folder: Path) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "codescout-watchdog", str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self.group = self._shell.pid

    def release(self) -> None:
        """Has it do its job now, and waits for that."""
        self._shell.communicate()

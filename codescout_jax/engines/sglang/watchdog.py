"""Cleaning up after a trainer that gets no chance to, as after `kill -9`."""

import subprocess
from pathlib import Path

# `read` returns when the other end of the pipe closes. The kernel closes it however the trainer
# ends.
_SCRIPT = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0'


class Watchdog:
    """A shell that removes a folder and kills its own process group when this process ends."""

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
        """Remove the folder and kill the group now, and wait for that."""
        self._shell.communicate()

"""Clean-up that happens even if this process is killed."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

# A folder that its owner has closed can't be emptied. The pause lets the sandboxes die first.
_REMOVE = 'sleep 0.5; find "$0" -type d ! -perm -700 -exec chmod u+rwx {} ";"; rm -rf -- "$0"'


class Undertaker:
    """Runs a command once `run` is called or this process ends, however it ends."""

    def __init__(self, *command: str) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" HUP INT TERM; read -r _; exec "$@"', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def run(self) -> None:
        """Now, and wait for it."""
        self._process.communicate(b"\n")

    def dismiss(self) -> None:
        """Never run it."""
        self._process.kill()
        self._process.communicate()


def scratch() -> Path:
    """A folder that only we can enter, and that ends with this process."""
    return _scratch(os.getpid())[0]


@functools.cache
def _scratch(_process: int) -> tuple[Path, Undertaker]:
    folder = Path(tempfile.mkdtemp(prefix="codescout-sandboxes-")).resolve()
    return folder, Undertaker("/bin/sh", "-c", _REMOVE, str(folder))


def remove_tree(path: Path) -> None:
    """Delete whatever a sandbox left there, however deep it is and whatever its modes are."""
    command = ["/bin/sh", "-c", _REMOVE.partition("; ")[2], str(path)]
    quick = subprocess.run(["/bin/rm", "-rf", "--", path], stderr=subprocess.DEVNULL)
    if quick.returncode:
        subprocess.run(command, check=True, capture_output=True, env={"PATH": os.defpath})

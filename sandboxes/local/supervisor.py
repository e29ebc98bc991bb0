"""The process that runs a sandbox's commands: supervisor.sh, in one jail or another.

Everything here blocks.
"""

import os
import re
import resource
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from signal import Signals
from typing import Protocol

from sandboxes.changes import read_entry, write_changes
from sandboxes.errors import SandboxError
from sandboxes.identity import NOBODY
from sandboxes.limits import Limits
from sandboxes.protocol import Spec
from sandboxes.roots import Root
from sandboxes.shell import SESSION

STATE = "/run/shell"
START_SECONDS = 60
_SCRIPT = files("sandboxes.local").joinpath("supervisor.sh").read_text()


class Supervisor:
    """A supervisor that has been spawned. Each jail has its own kind."""

    top: Path
    """Where the host sees the folder that holds the sandbox's /testbed and /tmp."""
    moved: Mapping[str, str] = {}
    """Without mounts or a chroot: the real places of the folders that prompts name."""
    owner: int | None = None
    """Who runs the commands, if that is not us."""

    def __init__(
        self,
        stack: ExitStack,
        command: Sequence[str | Path],
        variables: Mapping[str, str],
        passed: Sequence[int] = (),
        cwd: Path = Path("/"),
    ) -> None:
        self.areas: dict[str, int] = {}
        """`tmp` and, if it is writable, `testbed`. They stay readable after all processes end."""
        # Control is a socket, because commands could reopen a pipe through /proc. Output is a pipe,
        # because writing to /dev/stdout needs exactly that.
        self.control, their_control = socket.socketpair()
        stack.enter_context(self.control)
        with their_control:
            self.output, their_output = os.pipe()
            stack.callback(os.close, self.output)
            try:
                os.fchmod(their_output, 0o622)
                self.process = subprocess.Popen(
                    command,
                    stdin=their_control.fileno(),
                    stdout=their_output,
                    stderr=their_output,
                    env=variables,
                    cwd=cwd,
                    pass_fds=passed,
                    # Ctrl-C is for the trainer, which ends its sandboxes itself.
                    start_new_session=True,
                )
            finally:
                os.close(their_output)
        self.pid = self.process.pid
        """The supervisor's, as the host sees it."""
        stack.callback(self.end)

    def prepare(self) -> None:
        """What is left to do once it is ready, before its first command."""

    def processes(self) -> list[Path]:
        """The folder in /proc of each process that the commands have started."""
        raise NotImplementedError

    def halt(self) -> None:
        """End every command for good, so that the files don't change while they are read."""
        self.end()

    def end(self) -> None:
        """End it and all its processes, and wait for that."""
        raise NotImplementedError

    def send(self, number: Signals) -> None:
        """Signal the supervisor, if it is still running."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill_commands(self) -> None:
        """Have all that the commands have started killed. This need not wait."""
        # The shell restarts a supervisor that has died or stopped reading.
        with suppress(BlockingIOError, ConnectionError):
            self.control.send(b"stop\n")
        self.send(Signals.SIGUSR1)

    def usage(self) -> tuple[int, int]:
        """The commands' processes and threads, and the bytes of memory that they hold."""
        threads = 0
        kilobytes = 0
        for folder in self.processes():
            with suppress(FileNotFoundError, ProcessLookupError):
                status = (folder / "status").read_bytes()
                threads += _status_total(status, rb"Threads")
                kilobytes += _status_total(status, rb"Rss(?:Anon|Shmem)")
        return threads, kilobytes * 1024

    def _wait(self) -> None:
        try:
            self.process.wait(START_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class FirstProcess(Supervisor):
    """A supervisor that is process 1 of its own namespace."""

    def processes(self) -> list[Path]:
        """See Supervisor."""
        try:
            folders = Path(f"/proc/{self.pid}/root/proc").iterdir()
            return [folder for folder in folders if folder.name.isdigit() and folder.name != "1"]
        except (FileNotFoundError, ProcessLookupError):
            return []

    def end(self) -> None:
        """When process 1 dies the kernel kills the rest, and only then lets its parent go on."""
        self.send(Signals.SIGKILL)
        self._wait()


class Jail(Protocol):
    """One way to confine a supervisor."""

    cure: str
    """What to say when it can't start."""

    def spawn(self, stack: ExitStack, spec: Spec, root: Root) -> Supervisor:
        """It must die with the calling thread. `stack` gets all that must be undone."""


@contextmanager
def launch(jail: Jail, spec: Spec, root: Root) -> Iterator[Supervisor]:
    """Start a sandbox. When the block ends, so have all its processes."""
    _allow_many_open_files()
    cure = "An image needs bash, and with bubblewrap as root, setpriv." if root.image else jail.cure
    with ExitStack() as stack:
        try:
            supervisor = jail.spawn(stack, spec, root)
            supervisor.control.settimeout(START_SECONDS)
            if supervisor.control.recv(16) != b"ready\n":
                supervisor.process.wait(START_SECONDS)
                reason = os.read(supervisor.output, 2000).decode(errors="replace").strip()
                raise SandboxError(f"The sandbox can't start ({reason}). {cure}".strip())
            supervisor.control.setblocking(False)
            os.set_blocking(supervisor.output, False)
            supervisor.prepare()
            _open_areas(stack, supervisor, spec, root)
            supervisor.usage()  # If the limits can't be watched here, say so now.
        except (OSError, subprocess.SubprocessError) as error:
            raise SandboxError(f"The sandbox can't start ({error}). {cure}".strip()) from error
        yield supervisor


def supervisor_command(
    state: str,
    limits: Limits,
    *,
    processes: int | None = None,
    caps_files: bool = False,
    own_folder: str = "",
) -> list[str]:
    """`caps_files` is for files on a disk, where only the size of each can be bounded."""
    memory_kb = _at_most_ours(resource.RLIMIT_DATA, limits.memory_bytes) // 1024
    most = _at_most_ours(resource.RLIMIT_NPROC, processes) if processes else ""
    file_bytes = _at_most_ours(resource.RLIMIT_FSIZE, max(limits.disk_bytes, limits.scratch_bytes))
    file_kb = file_bytes // 1024 if caps_files else ""
    arguments = [state, SESSION, memory_kb, most, file_kb, own_folder]
    return ["bash", "--norc", "-c", _SCRIPT, "supervisor", *map(str, arguments)]


def room_for_a_shared_user(limits: Limits) -> int:
    """A process limit for commands that are counted with all their user's others.

    It only stops a fork bomb until the shell's own measurement does.
    """
    on_this_machine = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    return on_this_machine + limits.processes + 4096


def sandbox_user() -> int | None:
    """The host's id for the commands of a sandbox with namespaces, if it is not ours."""
    return NOBODY if can_become(NOBODY) else None


def can_become(user: int) -> bool:
    """A rootless container may have no id but root's, which is then an ordinary user."""

    def is_mapped(kind: str) -> bool:
        lines = Path(f"/proc/self/{kind}_map").read_text().splitlines()
        ranges = (map(int, line.split()) for line in lines)
        return any(first <= user < first + count for first, _, count in ranges)

    return os.geteuid() == 0 and is_mapped("uid") and is_mapped("gid")


def _open_areas(stack: ExitStack, supervisor: Supervisor, spec: Spec, root: Root) -> None:
    names = ["tmp"]
    if spec.tree and spec.writable:
        for path, file in root.prebuilt.items():
            write_changes(supervisor.top / "testbed", {path: read_entry(file)}, supervisor.owner)
        names.insert(0, "testbed")
    for name in names:
        supervisor.areas[name] = os.open(supervisor.top / name, os.O_DIRECTORY)
        stack.callback(os.close, supervisor.areas[name])
    stack.callback(supervisor.areas.clear)


def _status_total(status: bytes, key: bytes) -> int:
    """The sum of the values in a /proc/PID/status whose key matches the pattern."""
    return sum(map(int, re.findall(rb"^%b:\s+(\d+)" % key, status, re.MULTILINE)))


def _at_most_ours(kind: int, wanted: int) -> int:
    """`wanted`, or our hard limit if that is lower: a Slurm job's, say, can't be raised."""
    hard = resource.getrlimit(kind)[1]
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)


def _allow_many_open_files() -> None:
    """A shell holds several descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < min(hard, 65536):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))

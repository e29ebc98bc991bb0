"""Starting and ending a sandbox: supervisor.sh, under bubblewrap or, if asked, on the bare host.

Everything here blocks.
"""

import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import psutil

from sandboxes.changes import read_entry, write_changes
from sandboxes.errors import SandboxError
from sandboxes.layers import WORKDIR, Layer, fill_layer, layer_mounts
from sandboxes.limits import Limits
from sandboxes.programs import TOOLS, find_program, host_root
from sandboxes.roots import Root
from sandboxes.snapshots import FILE_TIME

_STATE = "/run/shell"
_STATE_BYTES = 8 * 2**20
_NOBODY = 65534
_START_SECONDS = 60
_SUPERVISOR = files("sandboxes").joinpath("supervisor.sh").read_text()
_SESSION = files("sandboxes").joinpath("session.sh").read_text()
_CURE = (
    "It needs bubblewrap 0.8 or later, and user namespaces: see `sysctl user.max_user_namespaces`; "
    "on Ubuntu 24.04, `sysctl kernel.apparmor_restrict_unprivileged_userns=0`; "
    "in Docker, --security-opt seccomp=unconfined, apparmor=unconfined and systempaths=unconfined. "
    "To run commands with no isolation, set sandbox.isolation=none."
)
_IMAGE_CURE = (
    "An image needs bash and, when the trainer is root, setpriv (util-linux). "
    "See also `codescout doctor`."
)


@dataclass
class Sandbox:
    """A running supervisor."""

    process: subprocess.Popen[bytes]
    control: socket.socket
    output: int
    """The pipe that commands write to."""
    pid: int
    """The supervisor's, as the host sees it."""
    isolated: bool
    workdir: str = WORKDIR
    owner: int | None = None
    """Who runs the commands, if that is not us."""
    areas: dict[str, int] = field(default_factory=dict)
    """If it is writable: `testbed` and `tmp`, open. They stay readable after all processes end."""

    def send(self, number: signal.Signals) -> None:
        """Signal the supervisor, if it is still running."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill_commands(self) -> None:
        """Ask the supervisor to kill all that the commands have started. This does not wait."""
        # The shell restarts a supervisor that has died or stopped reading.
        with suppress(BlockingIOError, ConnectionError):
            self.control.send(b"stop\n")
        self.send(signal.SIGUSR1)

    def halt(self) -> None:
        """End every command for good, so that the files don't change while they are read."""
        if self.isolated:
            _end(self)
        else:  # The supervisor would delete the files on its way out.
            self.kill_commands()

    def usage(self) -> tuple[int, int]:
        """The commands' processes and threads, and the bytes of memory that they hold."""
        proc = Path(f"/proc/{self.pid}/root/proc" if self.isolated else "/proc")
        try:
            if self.isolated:
                names = [path.name for path in proc.iterdir()]
                pids = [name for name in names if name.isdigit() and name != "1"]
            else:
                children = psutil.Process(self.pid).children(recursive=True)
                pids = [str(child.pid) for child in children]
        except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            return 0, 0
        threads = 0
        kilobytes = 0
        for pid in pids:
            with suppress(FileNotFoundError, ProcessLookupError):
                status = (proc / pid / "status").read_bytes()
                threads += _status_total(status, rb"Threads")
                kilobytes += _status_total(status, rb"Rss(?:Anon|Shmem)")
        return threads, kilobytes * 1024


@contextmanager
def launch(
    tree: Path, limits: Limits, isolated: bool, root: Root, layer: Layer | None
) -> Iterator[Sandbox]:
    """Start a sandbox on `tree`.

    It dies with the calling thread. When the block ends, so have all its processes.
    """
    _allow_many_open_files()
    cure = _CURE if isolated else ""
    if root.whole:
        cure = _IMAGE_CURE
    with ExitStack() as stack:
        try:
            if isolated:
                sandbox = _under_bubblewrap(stack, tree, limits, root, layer)
            else:
                sandbox = _on_host(stack, tree, limits, root)
            sandbox.control.settimeout(_START_SECONDS)
            if sandbox.control.recv(16) != b"ready\n":
                sandbox.process.wait(_START_SECONDS)
                reason = os.read(sandbox.output, 2000).decode(errors="replace").strip()
                raise SandboxError(f"The sandbox can't start ({reason}). {cure}".strip())
            sandbox.control.setblocking(False)
            os.set_blocking(sandbox.output, False)
            if isolated:
                os.utime(f"/proc/{sandbox.pid}/root/", (FILE_TIME, FILE_TIME))
            if layer:
                _open_for_writing(stack, sandbox, tree, root, layer)
            sandbox.usage()  # If the limits can't be watched here, say so now.
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SandboxError(f"The sandbox can't start ({error}). {cure}".strip()) from error
        yield sandbox


def sandbox_user() -> int | None:
    """The host's id for an isolated sandbox's commands, if it is not ours."""
    if os.geteuid() == 0 and _nobody_exists("uid") and _nobody_exists("gid"):
        return _NOBODY
    return None


def _status_total(status: bytes, key: bytes) -> int:
    """The sum of the values in a /proc/PID/status whose key matches the pattern."""
    return sum(map(int, re.findall(rb"^%b:\s+(\d+)" % key, status, re.MULTILINE)))


def _open_for_writing(
    stack: ExitStack, sandbox: Sandbox, tree: Path, root: Root, layer: Layer
) -> None:
    top = Path(f"/proc/{sandbox.pid}/root") if sandbox.isolated else Path(sandbox.workdir).parent
    if sandbox.isolated:
        fill_layer(sandbox.pid, tree, layer, sandbox.owner)
    prebuilt = {path: read_entry(file) for path, file in root.prebuilt.items()}
    write_changes(top / "testbed", prebuilt, sandbox.owner)
    for area in ("testbed", "tmp"):
        sandbox.areas[area] = os.open(top / area, os.O_DIRECTORY)
        stack.callback(os.close, sandbox.areas[area])
    stack.callback(sandbox.areas.clear)


def _under_bubblewrap(
    stack: ExitStack, tree: Path, limits: Limits, root: Root, layer: Layer | None
) -> Sandbox:
    drop_root = sandbox_user() is not None
    needed = ["rg", "setpriv"] if drop_root else ["rg"]
    programs = {name: find_program(name) for name in needed}
    # Before Linux 5.14 the process limit counts all of a user's processes together. There it is not
    # set, and only the shell's own measurements of usage apply.
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    counted_apart = kernel >= (5, 14)
    processes = _at_most_ours(resource.RLIMIT_NPROC, limits.processes + 1)  # The supervisor is one.
    supervisor = _supervisor(_STATE, limits, str(processes) if counted_apart else "", "")
    options = [
        *("--unshare-all", "--unshare-user", "--hostname", "sandbox", "--cap-drop", "ALL"),
        *("--as-pid-1", "--new-session", "--die-with-parent", "--clearenv"),
        *_mounts(tree, limits, programs, root, layer),
    ]
    for name, value in _variables(root, f"{TOOLS}:/usr/bin:/bin", "/tmp", _STATE).items():
        options += ["--setenv", name, value]

    with ExitStack() as handshake:
        info, their_info = map(handshake.enter_context, socket.socketpair())
        gate, their_gate = map(handshake.enter_context, socket.socketpair())
        options += ["--info-fd", str(their_info.fileno())]
        passed = [their_info.fileno()]
        if drop_root:
            # Root ignores the process limit and owns the host's devices and sysctls, even with no
            # capabilities. So we map the ids ourselves, let bubblewrap mount as root, and become
            # nobody before the first command.
            passed.append(their_gate.fileno())
            options += ["--userns-block-fd", str(their_gate.fileno())]
            for capability in ("CAP_SETUID", "CAP_SETGID", "CAP_SYS_RESOURCE"):
                options += ["--cap-add", capability]
            supervisor = _as_nobody(supervisor, their_gate.fileno())
        else:
            options += ["--disable-userns", "--uid", str(_NOBODY), "--gid", str(_NOBODY)]
            options += ["--remount-ro", "/proc"]
        command = [str(find_program("bwrap")), *options, "--", *supervisor]
        sandbox = _spawn(stack, command, {}, passed, isolated=True)
        sandbox.owner = sandbox_user()
        their_info.close()
        info.settimeout(_START_SECONDS)
        report = _read_report(info)
        if report:  # Otherwise bubblewrap gave up, and has said why.
            sandbox.pid = json.loads(report)["child-pid"]
            if drop_root:
                id_map = f"0 0 1\n{_NOBODY} {_NOBODY} 1\n"
                for kind in ("uid", "gid"):
                    Path(f"/proc/{sandbox.pid}/{kind}_map").write_text(id_map)
                gate.send(b"1")
    return sandbox


def _as_nobody(command: list[str], gate: int) -> list[str]:
    """`command`, run as nobody, with new user namespaces forbidden and `gate` closed."""
    become = f"--reuid {_NOBODY} --regid {_NOBODY} --clear-groups --inh-caps -all --pdeathsig KILL"
    script = f'echo 0 >/proc/sys/user/max_user_namespaces && exec setpriv {become} "$@" {gate}>&-'
    return ["bash", "--norc", "-c", script, "bash", *command]


def _read_report(info: socket.socket) -> bytes:
    """The JSON object in which bubblewrap names its child. Empty if it failed before that."""
    report = b""
    while not report.rstrip().endswith(b"}"):
        chunk = info.recv(4096)
        if not chunk:
            break
        report += chunk
    return report


def _mounts(
    tree: Path, limits: Limits, programs: dict[str, Path], root: Root, layer: Layer | None
) -> list[str]:
    def memory_folder(path: str, size: int, mode: str = "1777") -> list[str]:
        return ["--perms", mode, "--size", str(size), "--tmpfs", path]

    if layer:
        testbed = layer_mounts(tree, layer, limits.disk_bytes)
    else:
        testbed = ["--ro-bind", str(tree), WORKDIR]
    mounts = [
        # Bounded and not read-only, so that its time can be set: `ls -la` shows it, as "..".
        *memory_folder("/", 4096, "0755"),
        *memory_folder("/tmp", limits.scratch_bytes),
        *("--dir", "/run", *memory_folder(_STATE, _STATE_BYTES)),
        *("--proc", "/proc"),
        *("--dev", "/dev", *memory_folder("/dev/shm", _STATE_BYTES), "--remount-ro", "/dev"),
        *([] if root.whole else host_root(**programs)),
        *root.mounts,
        *testbed,
        *("--chdir", WORKDIR),
    ]
    for folder in ("/", "/run", *([] if root.whole else ["/etc", "/opt", TOOLS, "/usr"])):
        mounts += ["--chmod", "0555", folder]
    return mounts


def _on_host(stack: ExitStack, tree: Path, limits: Limits, root: Root) -> Sandbox:
    """Nothing here can make the shared snapshot read-only, so commands get a copy."""
    private = Path(tempfile.mkdtemp(prefix="codescout-")).resolve()
    stack.callback(shutil.rmtree, private, ignore_errors=True)
    workdir = shutil.copytree(tree, private / "testbed", symlinks=True)
    for name in ("tmp", "bin"):
        (private / name).mkdir()
    (private / "bin" / "rg").symlink_to(find_program("rg"))
    variables = _variables(root, f"{private}/bin:/usr/bin:/bin", f"{private}/tmp", str(private))
    variables |= {
        name: value.replace(WORKDIR, str(workdir)) for name, value in root.variables.items()
    }
    supervisor = _supervisor(str(private), limits, "", str(private))
    command = [str(find_program("setpriv")), "--pdeathsig", "TERM", *supervisor]
    sandbox = _spawn(stack, command, variables, [], isolated=False, cwd=workdir)
    sandbox.workdir = str(workdir)
    return sandbox


def _spawn(
    stack: ExitStack,
    command: list[str],
    variables: dict[str, str],
    passed: Sequence[int],
    isolated: bool,
    cwd: Path = Path("/"),
) -> Sandbox:
    # Control is a socket, because commands could reopen a pipe through /proc. Output is a pipe,
    # because writing to /dev/stdout needs exactly that.
    control, their_control = socket.socketpair()
    stack.enter_context(control)
    with their_control:
        output, their_output = os.pipe()
        stack.callback(os.close, output)
        try:
            os.fchmod(their_output, 0o622)
            process = subprocess.Popen(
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
    sandbox = Sandbox(process, control, output, process.pid, isolated)
    stack.callback(_end, sandbox)
    return sandbox


def _end(sandbox: Sandbox) -> None:
    # When process 1 dies the kernel kills the rest, and only then lets bubblewrap exit.
    sandbox.send(signal.SIGKILL if sandbox.isolated else signal.SIGTERM)
    try:
        sandbox.process.wait(_START_SECONDS)
    except subprocess.TimeoutExpired:
        sandbox.process.kill()
        sandbox.process.wait()


def _supervisor(state: str, limits: Limits, processes: str, private_folder: str) -> list[str]:
    memory_kb = _at_most_ours(resource.RLIMIT_DATA, limits.memory_bytes) // 1024
    arguments = [state, _SESSION, str(memory_kb), processes, private_folder]
    return ["bash", "--norc", "-c", _SUPERVISOR, "supervisor", *arguments]


def _variables(root: Root, path: str, scratch: str, state: str) -> dict[str, str]:
    fixed = {"LC_ALL": root.locale, "TZ": "UTC", "TERM": "dumb", "PAGER": "cat"}
    places = {"HOME": scratch, "TMPDIR": scratch, "RIPGREP_CONFIG_PATH": f"{state}/ripgreprc"}
    return {**root.variables, **fixed, **places, "PATH": f"{root.programs}:{path}".lstrip(":")}


def _nobody_exists(kind: str) -> bool:
    """Whether the id of nobody is mapped here.

    A rootless container may have no id but root's, which is then an ordinary user to the kernel.
    """
    lines = Path(f"/proc/self/{kind}_map").read_text().splitlines()
    ranges = (map(int, line.split()) for line in lines)
    return any(first <= _NOBODY < first + count for first, _, count in ranges)


def _at_most_ours(kind: int, wanted: int) -> int:
    """`wanted`, or our hard limit if that is lower: a Slurm job's, say, can't be raised."""
    hard = resource.getrlimit(kind)[1]
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)


def _allow_many_open_files() -> None:
    """A shell holds three descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < min(hard, 65536):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))

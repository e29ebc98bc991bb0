"""The default jail: namespaces, by bubblewrap."""

import json
import os
import re
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from sandboxes.identity import NOBODY, identity_files
from sandboxes.local.copies import copy_own_folders
from sandboxes.local.layers import Layer, fill_layer, layer_mounts
from sandboxes.local.supervisor import (
    START_SECONDS,
    STATE,
    FirstProcess,
    Supervisor,
    sandbox_user,
    supervisor_command,
)
from sandboxes.programs import (
    TOOLS,
    files_outside_system,
    find_program,
    system_folders,
    system_links,
)
from sandboxes.protocol import WORKDIR, Spec
from sandboxes.roots import Root
from sandboxes.snapshots import FILE_TIME

_STATE_BYTES = 8 * 2**20


class _Wrapped(FirstProcess):
    spec: Spec
    root: Root
    layer: Layer

    def prepare(self) -> None:
        self.top = Path(f"/proc/{self.pid}/root/")
        os.utime(self.top, (FILE_TIME, FILE_TIME))
        if self.spec.tree is None:
            copy_own_folders(self.root, self.top, self.owner)
        elif self.spec.writable:
            fill_layer(self.pid, self.spec.tree, self.layer, self.owner)


@dataclass(frozen=True)
class Bubblewrap:
    """`layer` is how a writable /testbed is made."""

    layer: Layer = "overlay"
    cure = (
        "It needs bubblewrap 0.8 or later, and user namespaces: see `sysctl "
        "user.max_user_namespaces`, and on Ubuntu 24.04 `sysctl "
        "kernel.apparmor_restrict_unprivileged_userns=0`. "
        "Where they can't be had, as in Docker, set sandbox.isolation=auto."
    )

    def spawn(self, stack: ExitStack, spec: Spec, root: Root) -> Supervisor:
        """See Jail."""
        drop_root = sandbox_user() is not None
        needed = ["rg", "setpriv"] if drop_root else ["rg"]
        programs = {name: find_program(name) for name in needed}
        # Before Linux 5.14 the process limit counts all of a user's processes together. There it is
        # not set, and only the shell's own measurements of usage apply.
        kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        with_supervisor = spec.limits.processes + 1
        processes = with_supervisor if kernel >= (5, 14) else None
        script = supervisor_command(STATE, spec.limits, processes=processes)
        options = [
            *("--unshare-all", "--unshare-user", "--hostname", "sandbox", "--cap-drop", "ALL"),
            *("--as-pid-1", "--new-session", "--die-with-parent", "--clearenv"),
            *_mounts(spec, programs, root, self.layer),
        ]
        if spec.network:
            options += ["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
        for name, value in root.environment(TOOLS, "/tmp", STATE).items():
            options += ["--setenv", name, value]
        supervisor = _start(stack, options, script, drop_root)
        supervisor.spec = spec
        supervisor.root = root
        supervisor.layer = self.layer
        return supervisor


def _start(stack: ExitStack, options: list[str], script: list[str], drop_root: bool) -> _Wrapped:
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
            script = _as_nobody(script, their_gate.fileno())
        else:
            options += ["--disable-userns", "--uid", str(NOBODY), "--gid", str(NOBODY)]
            options += ["--remount-ro", "/proc"]
        command = [str(find_program("bwrap")), *options, "--", *script]
        supervisor = _Wrapped(stack, command, {}, passed)
        supervisor.owner = sandbox_user()
        their_info.close()
        info.settimeout(START_SECONDS)
        report = _read_report(info)
        if report:  # Otherwise bubblewrap gave up, and has said why.
            supervisor.pid = json.loads(report)["child-pid"]
            if drop_root:
                id_map = f"0 0 1\n{NOBODY} {NOBODY} 1\n"
                for kind in ("uid", "gid"):
                    Path(f"/proc/{supervisor.pid}/{kind}_map").write_text(id_map)
                gate.send(b"1")
    return supervisor


def _as_nobody(command: list[str], gate: int) -> list[str]:
    """`command`, run as nobody, with new user namespaces forbidden and `gate` closed."""
    become = f"--reuid {NOBODY} --regid {NOBODY} --clear-groups --inh-caps -all --pdeathsig KILL"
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


def _mounts(spec: Spec, programs: dict[str, Path], root: Root, layer: Layer) -> list[str]:
    def memory_folder(path: str, size: int, mode: str = "1777") -> list[str]:
        return ["--perms", mode, "--size", str(size), "--tmpfs", path]

    limits = spec.limits
    closed = ["/run", *([] if root.image else ["/etc", "/opt", TOOLS, "/usr"])]
    if spec.tree is None:
        files = (path for entry in root.own_entries() for path in (entry, *entry.rglob("*")))
        size = limits.disk_bytes + sum(path.lstat().st_size + 4096 for path in files)
        top = memory_folder("/", size)
        work = [*_parent_folders(Path(root.workdir, "x")), "--chdir", root.workdir]
    else:
        # Bounded and not read-only, so that its time can be set: `ls -la` shows it, as "..".
        top = memory_folder("/", 4096, "0755")
        closed.append("/")
        work = ["--ro-bind", str(spec.tree), WORKDIR]
        if spec.writable:
            work = layer_mounts(spec.tree, layer, limits.disk_bytes + root.prebuilt_bytes())
        work += ["--chdir", WORKDIR]
    mounts = [
        *top,
        *memory_folder("/tmp", limits.scratch_bytes),
        *("--dir", "/run", *memory_folder(STATE, _STATE_BYTES)),
        *("--proc", "/proc"),
        *("--dev", "/dev", *memory_folder("/dev/shm", _STATE_BYTES), "--remount-ro", "/dev"),
        *(_image(root, whole=spec.tree is not None) if root.image else _host(root, programs)),
        *_hidden(root),
        *work,
    ]
    for folder in closed:
        mounts += ["--chmod", "0555", folder]
    return mounts


def _image(root: Root, whole: bool) -> list[str]:
    mounts = []
    for entry in root.mounted_entries(whole=whole):
        if entry.is_symlink():
            mounts += ["--symlink", str(entry.readlink()), f"/{entry.name}"]
        else:
            mounts += ["--ro-bind", str(entry), f"/{entry.name}"]
    return mounts


def _host(root: Root, programs: dict[str, Path]) -> list[str]:
    """`programs` are linked into TOOLS, wherever they are installed."""
    their_files = [file for program in programs.values() for file in files_outside_system(program)]
    in_tools = {Path(TOOLS, name): program for name, program in programs.items()}
    mounts = []
    for link, target in {**system_links(), **in_tools, **root.links}.items():
        mounts += [*_parent_folders(link), "--symlink", str(target), str(link)]
    for path in (*system_folders(), *their_files, *root.shown):
        mounts += [*_parent_folders(path), "--ro-bind", str(path), str(path)]
    for path, file in identity_files().items() if root.has_identity else ():
        mounts += [*_parent_folders(path), "--ro-bind", str(file), str(path)]
    return mounts


def _hidden(root: Root) -> list[str]:
    mounts = []
    for path in root.hidden:
        if root.is_folder(path):
            mounts += ["--tmpfs", str(path), "--remount-ro", str(path)]
        else:
            mounts += ["--ro-bind", os.devnull, str(path)]
    return mounts


def _parent_folders(path: Path) -> list[str]:
    """If bubblewrap made the missing parents by itself, only their owner could enter them."""
    return [word for parent in reversed(path.parents[:-1]) for word in ("--dir", str(parent))]

"""A jail with no namespaces, for the inside of a container: `sandbox.isolation=restricted`.

Root gives each sandbox a chroot and a user id of its own. A plain user has neither, and Landlock
does the work. Both add Landlock where the kernel has it, and a seccomp filter.
"""

import json
import os
import random
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from signal import Signals
from typing import Any

from sandboxes.cleanup import remove_tree, scratch
from sandboxes.errors import SandboxError
from sandboxes.identity import add_to_image
from sandboxes.local import keeper
from sandboxes.local.chroots import lease_root
from sandboxes.local.confinement import (
    GUARDS_SIGNALS,
    GUARDS_TRUNCATION,
    landlock_version,
    ruleset,
    system_call_filter,
)
from sandboxes.local.copies import copy_folder, copy_own_folders
from sandboxes.local.host import lay_out, need_no_mounts
from sandboxes.local.supervisor import (
    STATE,
    Supervisor,
    can_become,
    room_for_a_shared_user,
    supervisor_command,
)
from sandboxes.programs import TOOLS, files_outside_system, find_program, system_folders
from sandboxes.protocol import WORKDIR, Spec
from sandboxes.roots import Root
from sandboxes.snapshots import FILE_TIME

# Debian reserves these, and a container with its own users still has them.
_USERS = range(60000, 65000)
_DEVICES = [Path("/dev", name) for name in ("null", "zero", "full", "random", "urandom")]


class _Kept(Supervisor):
    """A supervisor under keeper.py. Its commands may not be able to signal, so the host kills."""

    def prepare(self) -> None:
        children = keeper.descendants(self.process.pid)
        if not children:
            raise OSError("this kernel does not list a process's children in /proc")
        self.pid = children[0]

    def processes(self) -> list[Path]:
        found = keeper.descendants(self.process.pid) if self.process.poll() is None else []
        return [Path(f"/proc/{pid}") for pid in found if pid != self.pid]

    def kill_commands(self) -> None:
        if self.process.poll() is None:
            keeper.kill_descendants(self.process.pid, spare=self.pid)

    def end(self) -> None:
        self.process.send_signal(Signals.SIGTERM)
        self._wait()


class Restricted:
    """See this file's first lines."""

    cure = (
        "As root it needs chroot, setuid and mknod, and a TMPDIR that allows programs and devices."
    )

    def __init__(self) -> None:
        self.has_chroot = can_become(_USERS[-1])

    def describe(self) -> str:
        """What it is made of, on this machine."""
        parts = ["chroot", "a user for each episode"] if self.has_chroot else []
        if landlock_version():
            parts.append(f"Landlock {landlock_version()}")
        return ", ".join([*parts, "seccomp"])

    def spawn(self, stack: ExitStack, spec: Spec, root: Root) -> Supervisor:
        """See Jail."""
        if spec.network:
            raise SandboxError("Only bubblewrap, Docker and Podman can give a sandbox a network.")
        return (_in_chroot if self.has_chroot else _under_landlock)(stack, spec, root)


def _in_chroot(stack: ExitStack, spec: Spec, root: Root) -> Supervisor:
    user = stack.enter_context(_own_user())
    top = stack.enter_context(lease_root(root, whole=spec.tree is not None))
    writable = [top / "tmp", top / "run", top / STATE[1:], top / "dev/shm"]
    for folder in writable:
        folder.mkdir(exist_ok=True)
        folder.chmod(0o1777)  # Not its own, or it could move what the root has in there.
    if spec.tree is None:
        copy_own_folders(root, top, user)
        top.chmod(0o1777)  # It may add folders, but not move ours.
        writable.append(top)
    elif spec.writable:
        copy_folder(spec.tree, top / "testbed", user)
        writable.append(top / "testbed")
    else:
        copy_folder(spec.tree, top / "testbed", link=True)
    if spec.writable:
        add_to_image(top, user)
    os.utime(top, (FILE_TIME, FILE_TIME))

    writable += [top / device.relative_to("/") for device in _DEVICES]
    # The supervisor is one of the user's processes.
    command = supervisor_command(
        STATE, spec.limits, processes=spec.limits.processes + 1, caps_files=True
    )
    settings = {
        "root": str(top),
        "user": user,
        "workdir": WORKDIR if spec.tree else root.workdir,
        "filter": system_call_filter(signals=True, attributes=True).hex(),
    }
    variables = root.environment(TOOLS, "/tmp", STATE)
    if root.interpreter:  # The loader would ask /proc where the program is.
        variables["LD_ORIGIN_PATH"] = str(root.interpreter.parent)
    with ruleset([top], writable) if landlock_version() else nullcontext() as rules:
        supervisor = _keep(stack, command, variables, rules, settings)
    supervisor.top = top
    supervisor.owner = user
    return supervisor


def _under_landlock(stack: ExitStack, spec: Spec, root: Root) -> Supervisor:
    if landlock_version() < GUARDS_TRUNCATION:
        found = "an older one" if landlock_version() else "none"
        raise SandboxError(
            "For a user other than root, sandbox.isolation=restricted needs the Landlock of "
            f"Linux 6.2 or later. This kernel has {found}."
        )
    tree = need_no_mounts(spec, "Without root, sandbox.isolation=restricted")
    private = Path(tempfile.mkdtemp(dir=scratch()))
    stack.callback(remove_tree, private)
    testbed = private / "testbed"
    copy_folder(tree, testbed, link=not spec.writable)
    variables = lay_out(private, root)

    rg = find_program("rg")
    readable = [*system_folders(), rg, *files_outside_system(rg), *root.shown, private]
    writable = [*_DEVICES, private / "tmp", private / "state", *([testbed] * spec.writable)]
    processes = room_for_a_shared_user(spec.limits)
    command = supervisor_command(
        f"{private}/state", spec.limits, processes=processes, caps_files=True
    )
    signals = landlock_version() >= GUARDS_SIGNALS
    settings = {
        "root": None,
        "user": None,
        "workdir": str(testbed),
        # Tests can't do without chmod. A search can, and its files are the shared snapshot's.
        "filter": system_call_filter(signals=signals, attributes=spec.writable).hex(),
    }
    with ruleset(readable, writable, root.hidden) as rules:
        supervisor = _keep(stack, command, variables, rules, settings)
    supervisor.top = private
    supervisor.moved = {WORKDIR: str(testbed), "/tmp": f"{private}/tmp"}
    return supervisor


def _keep(
    stack: ExitStack,
    command: list[str],
    variables: Mapping[str, str],
    rules: int | None,
    settings: dict[str, Any],
) -> Supervisor:
    # The sandbox's variables are not the keeper's: an image's could load code into it.
    text = json.dumps(settings | {"ruleset": rules, "variables": variables})
    program = [sys.executable, "-I", "-S", keeper.__file__, text, *command]
    return _Kept(stack, program, {}, [rules] if rules else [])


@contextmanager
def _own_user() -> Iterator[int]:
    """An id that no other sandbox on this machine has, held by a socket's name."""
    start = random.SystemRandom().randrange(len(_USERS))  # Other containers can't see our sockets.
    with socket.socket(socket.AF_UNIX) as claim:
        for user in [*_USERS[start:], *_USERS[:start]]:
            with suppress(OSError):
                claim.bind(f"\0codescout-user-{user}")
                break
        else:
            raise SandboxError(f"All {len(_USERS)} user ids are taken. Lower rollout.concurrency.")
        yield user

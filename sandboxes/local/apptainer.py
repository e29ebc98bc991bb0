"""Apptainer as a jail, for clusters that have it and no user namespaces."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from sandboxes.cleanup import Undertaker, remove_tree, scratch
from sandboxes.errors import SandboxError
from sandboxes.local.copies import copy_folder, copy_own_folders
from sandboxes.local.keeper import descendants
from sandboxes.local.supervisor import (
    STATE,
    FirstProcess,
    Supervisor,
    room_for_a_shared_user,
    sandbox_user,
    supervisor_command,
)
from sandboxes.mounts import bind_mounts, mount_option
from sandboxes.programs import TOOLS, find_program
from sandboxes.protocol import WORKDIR, Spec
from sandboxes.roots import Root

_OPTIONS = (
    *("--containall", "--no-init", "--net", "--network=none", "--no-privs", "--no-eval"),
    *("--writable", "--no-mount=tmp,home,cwd,hostfs,bind-paths"),
)


class _InApptainer(FirstProcess):
    _undertaker: Undertaker | None = None

    def prepare(self) -> None:
        self.pid = descendants(self.process.pid)[-1]
        # Apptainer's change of user cancels the signal that the trainer's death would send.
        self._undertaker = Undertaker("/bin/sh", "-c", f"kill -KILL {self.pid}")

    def end(self) -> None:
        super().end()
        if self._undertaker:
            self._undertaker.dismiss()


class Apptainer:
    """Each sandbox's root is a private folder, with the system's folders bound into it."""

    cure = "Check that `apptainer exec --containall --net --network=none` works on this machine."

    def spawn(self, stack: ExitStack, spec: Spec, root: Root) -> Supervisor:
        """See Jail."""
        if spec.network:
            raise SandboxError("Only bubblewrap, Docker and Podman can give a sandbox a network.")
        owner = sandbox_user()
        top = Path(tempfile.mkdtemp(dir=scratch()))
        stack.callback(remove_tree, top)
        mounts = bind_mounts(root, whole=spec.tree is not None)
        if spec.tree is None:
            copy_own_folders(root, top, owner)
        elif spec.writable:
            copy_folder(spec.tree, top / "testbed", owner)
        else:
            mounts.append((spec.tree, Path(WORKDIR)))
        _make_mount_points(top, mounts)
        for name in ("tmp", STATE[1:]):
            (top / name).chmod(0o1777)
        top.chmod(0o755 if spec.tree else 0o1777)

        command: list[str | Path] = [find_program("setpriv"), "--pdeathsig", "KILL"]
        command += [find_program("apptainer"), "--silent", "exec", *_OPTIONS]
        command.append(f"--cwd={WORKDIR if spec.tree else root.workdir}")
        if owner:
            command += [f"--security=uid:{owner}", f"--security=gid:{owner}"]
        command += [f"--mount={mount_option(*mount)}" for mount in mounts]
        variables = root.environment(TOOLS, "/tmp", STATE)
        command += [top, "/usr/bin/env", "-i", *map("=".join, variables.items())]
        processes = room_for_a_shared_user(spec.limits)
        command += supervisor_command(STATE, spec.limits, processes=processes, caps_files=True)
        # None of the user's APPTAINER_ variables, which would add mounts.
        supervisor = _InApptainer(stack, command, {"PATH": os.environ.get("PATH", os.defpath)})
        supervisor.top = top
        supervisor.owner = owner
        return supervisor


def _make_mount_points(top: Path, mounts: list[tuple[Path, Path]]) -> None:
    """Apptainer makes none in a writable root."""
    targets = {target for _, target in mounts}
    mounts = [(source, target) for source, target in mounts if targets.isdisjoint(target.parents)]
    folders = [Path(name) for name in ("/tmp", STATE, "/proc", "/sys", "/dev", "/etc")]
    folders += [target if source.is_dir() else target.parent for source, target in mounts]
    for folder in folders:
        for step in (*reversed(folder.parents[:-1]), folder):
            place = top / step.relative_to("/")
            if not place.exists():
                place.mkdir()
                place.chmod(0o755)
    for source, target in mounts:
        if not source.is_dir():
            (top / target.relative_to("/")).touch()

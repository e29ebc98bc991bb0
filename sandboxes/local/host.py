"""No jail at all: `sandbox.isolation=none`."""

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from signal import Signals

import psutil

from sandboxes.errors import SandboxError
from sandboxes.local.copies import copy_folder
from sandboxes.local.supervisor import Supervisor, supervisor_command
from sandboxes.programs import find_program
from sandboxes.protocol import WORKDIR, Spec
from sandboxes.roots import Root


class _OnHost(Supervisor):
    def processes(self) -> list[Path]:
        try:
            children = psutil.Process(self.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []
        return [Path(f"/proc/{child.pid}") for child in children]

    def halt(self) -> None:
        self.kill_commands()  # The supervisor would delete the files on its way out.

    def end(self) -> None:
        self.send(Signals.SIGTERM)
        self._wait()


class Host:
    """Nothing here can make the shared snapshot read-only, so commands get a copy."""

    cure = ""

    def spawn(self, stack: ExitStack, spec: Spec, root: Root) -> Supervisor:
        """See Jail."""
        tree = need_no_mounts(spec, "sandbox.isolation=none")
        private = Path(tempfile.mkdtemp(prefix="codescout-")).resolve()
        stack.callback(shutil.rmtree, private, ignore_errors=True)
        copy_folder(tree, private / "testbed")
        variables = lay_out(private, root)
        script = supervisor_command(f"{private}/state", spec.limits, own_folder=str(private))
        command = [str(find_program("setpriv")), "--pdeathsig", "TERM", *script]
        supervisor = _OnHost(stack, command, variables, cwd=private / "testbed")
        supervisor.top = private
        supervisor.moved = {WORKDIR: f"{private}/testbed"}
        return supervisor


def need_no_mounts(spec: Spec, jail: str) -> Path:
    """The snapshot of a sandbox that can do without paths of its own. Any other is refused."""
    if spec.tree is None or spec.image:
        raise SandboxError(
            f"{jail} can't give a sandbox paths of its own, which images and Harbor tasks need. "
            "Use bubblewrap or container; or for repair, set sandbox.images=null."
        )
    return spec.tree


def lay_out(private: Path, root: Root) -> dict[str, str]:
    """Make the other folders of a sandbox that lives in `private`, and return its variables."""
    for name in ("tmp", "state", "bin"):
        (private / name).mkdir()
    (private / "bin" / "rg").symlink_to(find_program("rg"))
    variables = root.environment(f"{private}/bin", f"{private}/tmp", f"{private}/state")
    for name, value in root.variables.items():
        variables[name] = value.replace(WORKDIR, f"{private}/testbed")
    return variables

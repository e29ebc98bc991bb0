"""A writable /testbed: a tmpfs of fixed size, laid over the snapshot or filled with a copy of it.

It exists only in its sandbox's mount namespace, so no other episode can reach it and no crash can
leave it behind.
"""

import math
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

from sandboxes.errors import SandboxError
from sandboxes.protocol import WORKDIR
from sandboxes.snapshots import FILE_TIME

Layer = Literal["overlay", "copy"]
_LOWER = "/run/snapshot"


class OverlayError(SandboxError):
    """This machine can't mount the overlay. A copy needs nothing special."""


def layer_mounts(tree: Path, layer: Layer, room_bytes: int) -> list[str]:
    """bubblewrap arguments for an empty /testbed with `room_bytes` to spare once it is filled."""
    if layer == "overlay":
        return ["--ro-bind", str(tree), _LOWER, "--size", str(room_bytes), "--tmpfs", WORKDIR]
    page = resource.getpagesize()
    sizes = [path.lstat().st_size for path in _all_under(tree) if not path.is_dir()]
    pages = sum(math.ceil(size / page) for size in sizes)
    return ["--size", str(room_bytes + pages * page), "--tmpfs", WORKDIR]


def fill_layer(pid: int, tree: Path, layer: Layer, owner: int | None) -> None:
    """Put the tree's files in the sandbox's /testbed, before its first command.

    `owner` is who runs the commands, if that is not us.
    """
    workdir = Path(f"/proc/{pid}/root{WORKDIR}")
    if layer == "overlay":
        if tree.stat().st_uid != (os.geteuid() if owner is None else owner):
            raise OverlayError(f"the sandbox's user does not own {tree}")
        program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("mount_overlay.py"))]
        done = subprocess.run([*program, str(pid), _LOWER, WORKDIR], capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip() or f"the mount's exit code was {done.returncode}"
            raise OverlayError(reason)
    else:
        shutil.copytree(tree, workdir, symlinks=True, dirs_exist_ok=True)
    if owner is not None:
        for path in [workdir, *(_all_under(workdir) if layer == "copy" else ())]:
            os.lchown(path, owner, owner)
    workdir.chmod(0o755)
    os.utime(workdir, (FILE_TIME, FILE_TIME))


def _all_under(folder: Path) -> list[Path]:
    paths = []
    for parent, folders, files in os.walk(folder):
        paths += [Path(parent, name) for name in folders + files]
    return paths

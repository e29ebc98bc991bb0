"""A sandbox's own copies of folders, for jails that can't mount them."""

import os
import subprocess
from pathlib import Path

from sandboxes.errors import SandboxError
from sandboxes.roots import Root


def copy_folder(source: Path, target: Path, owner: int | None = None, link: bool = False) -> None:
    """Copy what `source` holds into `target`, with its modes and times.

    With `link`, files on the same file system are shared, so they must never be written to.
    """
    target.mkdir(parents=True, exist_ok=True)
    copy = ["cp", "-RPT", "--preserve=mode,timestamps", "--", str(source), str(target)]
    # Only the attempt can tell: a bind mount of the same file system takes no links either.
    if not (link and _fails([*copy[:2], "--link", *copy[2:]]) is None):
        _check([*copy[:2], "--remove-destination", *copy[2:]])
    if owner is not None:
        _check(["chown", "-RP", f"{owner}:{owner}", "--", str(target)])


def copy_own_folders(root: Root, top: Path, owner: int | None) -> None:
    """Give a sandbox that has no snapshot the image's folders outside its system, to write in."""
    for entry in root.own_entries():
        target = top / entry.name
        if entry.is_dir():
            copy_folder(entry, target, owner)
        else:
            target.write_bytes(entry.read_bytes())
            target.chmod(entry.stat().st_mode & 0o777)
            if owner is not None:
                os.chown(target, owner, owner)


def _fails(command: list[str]) -> str | None:
    done = subprocess.run(command, capture_output=True, env={"PATH": os.defpath})
    return done.stderr.decode(errors="replace").strip()[-400:] if done.returncode else None


def _check(command: list[str]) -> None:
    reason = _fails(command)
    if reason is not None:
        raise SandboxError(f"Can't give a sandbox its own files ({reason}).")

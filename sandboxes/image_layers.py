"""An image's layers: each is unpacked once, and an image is hard links to their files."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

from sandboxes.errors import SandboxError
from sandboxes.programs import find_program

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"


def unpack_layer(archive: Path, media_type: str, folder: Path) -> int:
    """Unpack a layer into a new folder, whiteouts and all. Returns the bytes that it takes.

    GNU tar writes nothing outside the folder, whatever names and links the archive holds.
    """
    folder.mkdir()
    options = ["--no-same-owner", "--delay-directory-restore", "--anchored", "--ignore-zeros"]
    expand = find_program("zstd" if media_type.endswith("zstd") else "gzip").name
    # umoci leaves the last file of a layer unpadded, which engines accept and tar does not.
    options.append(f"--use-compress-program=sh -c '{expand} -dcf && head -c 10240 /dev/zero'")
    devices = ["--exclude=dev/*", "--exclude=./dev/*"]
    command = [str(find_program("tar")), "--extract", *options, *devices, f"--file={archive}"]
    done = subprocess.run(command, cwd=folder, capture_output=True, umask=0o022)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-400:]
        raise SandboxError(f"tar can't unpack the layer {archive.name[:12]} ({reason}).")
    return _tame(str(folder))


def _tame(path: str) -> int:
    """Let every user read it and none but us change it, and add up its blocks.

    Its owners are lost, so a file that only its owner could read would be closed to the sandbox.
    """
    info = os.lstat(path)
    size = info.st_blocks * 512
    if stat.S_ISDIR(info.st_mode):
        Path(path).chmod(0o755)
        return size + sum(_tame(entry.path) for entry in list(os.scandir(path)))
    if stat.S_ISREG(info.st_mode):
        Path(path).chmod(0o755 if info.st_mode & 0o111 else 0o644)
    elif not stat.S_ISLNK(info.st_mode):
        Path(path).unlink()  # A device or a pipe would be shared by every sandbox.
    return size


def lay_over(layer: Path, root: Path) -> int:
    """Link a layer's files into `root`, over those there. Returns the bytes of the new folders.

    No link is followed: as in an overlay, a folder replaces a link of the same name.
    """
    entries = list(os.scandir(layer))
    names = {entry.name for entry in entries}
    whited_out = [name.removeprefix(_WHITEOUT) for name in names if name.startswith(_WHITEOUT)]
    for name in [old.name for old in root.iterdir()] if _OPAQUE in names else whited_out:
        if name not in ("", ".", ".."):
            _delete(root / name)

    size = 0
    for entry in entries:
        target = root / entry.name
        if entry.name.startswith(_WHITEOUT):
            continue
        if not entry.is_dir(follow_symlinks=False):
            _delete(target)
            os.link(entry.path, target, follow_symlinks=False)
            continue
        if target.is_symlink() or not target.is_dir():
            _delete(target)
            target.mkdir()
            target.chmod(0o755)
            size += target.stat().st_blocks * 512
        size += lay_over(Path(entry.path), target)
    return size


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

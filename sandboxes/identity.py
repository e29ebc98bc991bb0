"""The files by which tests find `localhost` and their user's name. An engine would supply them."""

import functools
import os
from pathlib import Path

from sandboxes.cleanup import scratch

NOBODY = 65534
_HOSTS = "127.0.0.1 localhost sandbox\n::1 ip6-localhost\n"
_NAME = "sandbox"


def _lines(user: int) -> dict[str, str]:
    return {
        "hosts": _HOSTS,
        "resolv.conf": "",  # A place to mount the host's on.
        "passwd": f"{_NAME}:x:{user}:{user}::/tmp:/bin/bash\n",
        "group": f"{_NAME}:x:{user}:\n",
    }


def identity_files() -> dict[Path, Path]:
    """For a root of the host's programs: each file's place there, and here."""
    return _identity_files(scratch())


@functools.cache
def _identity_files(top: Path) -> dict[Path, Path]:
    folder = top / f"identity-{os.urandom(4).hex()}"
    folder.mkdir()
    add_to_image(folder)
    if os.geteuid():  # Apptainer runs commands as whoever starts it.
        with (folder / "etc/passwd").open("a") as file:
            file.write(_lines(os.geteuid())["passwd"])
    return {Path("/etc", name): folder / "etc" / name for name in _lines(NOBODY)}


def add_to_image(top: Path, user: int = NOBODY) -> None:
    """Put them first in a root's own files, which are replaced, since others may link to them."""
    etc = top / "etc"
    if etc.is_symlink():
        return
    etc.mkdir(exist_ok=True)
    etc.chmod(0o755)
    for name, ours in _lines(user).items():
        path = etc / name
        old = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
        own = ours.encode().splitlines()
        kept = [line for line in old.splitlines() if line not in own]
        kept = [line for line in kept if not line.startswith(f"{_NAME}:".encode())]
        path.unlink(missing_ok=True)
        path.write_bytes(b"\n".join([*own, *kept, b""]))
        path.chmod(0o644)

"""The host's programs: where they are, and what a sandbox must see to run them."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from sandboxes.errors import SandboxError

TOOLS = "/opt/tools"
_PACKAGES = {"bwrap": "bubblewrap", "rg": "ripgrep", "setpriv": "util-linux"}
_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
# Not all of /usr: /usr/local and /usr/src hold the machine owner's own code and data.
_SYSTEM = (
    *(f"/usr/{name}" for name in _PROGRAM_FOLDERS),
    *(f"/{name}" for name in _PROGRAM_FOLDERS),
    "/usr/share",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)


def find_program(name: str) -> Path:
    """On the PATH, or beside this Python, where conda puts programs."""
    found = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if not found:
        package = _PACKAGES.get(name, name)
        raise SandboxError(
            f"{name} is not installed. Install it with `apt-get install {package}` "
            f"or `conda install -c conda-forge {package}`."
        )
    return Path(found).resolve()


def system_links() -> dict[Path, Path]:
    """Those of the system's folders that are links to another, such as /bin, with their targets."""
    folders = (path for path in map(Path, _SYSTEM) if path.is_symlink() and path.is_dir())
    return {path: path.resolve() for path in folders if str(path.resolve()) in _SYSTEM}


def system_folders() -> list[Path]:
    """The rest of them, and the loader's cache."""
    links = system_links()
    return [path for path in map(Path, _SYSTEM) if path.exists() and path not in links]


@functools.cache
def files_outside_system(program: Path) -> list[Path]:
    """A program from another prefix and its own libraries, without the rest of that prefix."""
    if in_system(program):
        return []
    # ldd fails on a static program, which needs no libraries.
    listing = subprocess.run(
        [find_program("ldd"), program], capture_output=True, text=True, env={"PATH": os.defpath}
    )
    libraries = re.findall(r"^\s*(?:\S+ => )?(/.*) \(0x", listing.stdout, flags=re.MULTILINE)
    files = {program, *(Path(os.path.normpath(library)) for library in libraries)}
    return sorted(file for file in files if not in_system(file))


def in_system(path: Path) -> bool:
    """Whether `path` lies in one of the system's folders, which a sandbox sees whole."""
    return any(path.is_relative_to(folder) for folder in _SYSTEM)

"""Roots for chroot. With no mounts, each sandbox needs a whole tree, made of hard links.

That takes a moment, so a root is emptied of its sandbox's files and used again.
"""

import errno
import functools
import logging
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sandboxes.cleanup import remove_tree, scratch
from sandboxes.programs import TOOLS, files_outside_system, find_program, system_links
from sandboxes.roots import Root

logger = logging.getLogger(__name__)

# All of the host's system would be 100,000 links a root. These are its programs, its libraries,
# and what the interpreters among them load.
_SYSTEM = (
    *(f"{top}/{name}" for top in ("usr", ".") for name in ("bin", "lib64", "lib/*.so*")),
    *(f"{top}/lib/*-linux-gnu/{name}" for top in ("usr", ".") for name in ("*.so*", "perl-base")),
    *(f"usr/lib/{name}" for name in ("locale/C.*", "python3*", "git-core", "file")),
    "usr/share/zoneinfo",
    "etc/alternatives",
    "etc/ld.so.cache",
)
# In a container, the first link to a file of the image copies it. Larger ones are CUDA's or LLVM's.
_LARGEST_SYSTEM_FILE = 48 * 2**20
_DEVICES = {"null": 3, "zero": 5, "full": 7, "random": 8, "urandom": 9}
_OTHER_ROOTS_KEPT = 32

_idle: list[tuple[Hashable, Path]] = []
_idle_lock = threading.Lock()


@contextmanager
def lease_root(root: Root, *, whole: bool) -> Iterator[Path]:
    """A folder that shows `root`, for one sandbox. All that is added at its top is removed again.

    Without `whole`, it has only the system's part of an image.
    """
    key = (os.getpid(), root.image, whole, root.shown, root.hidden, tuple(root.links.items()))
    with _idle_lock:
        found = next((entry for entry in reversed(_idle) if entry[0] == key), None)
        if found:
            _idle.remove(found)
    top = found[1] if found else _build(root, whole)
    own = _outer_entries(top)
    try:
        yield top
    finally:
        for entry in [*sorted(_outer_entries(top) - own), top / "dev/shm"]:
            remove_tree(entry)
        top.chmod(0o755)
        with _idle_lock:
            _idle.append((key, top))
            others = [entry for entry in _idle if entry[0] != key]
            surplus = others[:-_OTHER_ROOTS_KEPT]
            for idle in surplus:
                _idle.remove(idle)
        for _, folder in surplus:
            remove_tree(folder)


def _outer_entries(top: Path) -> set[Path]:
    """The root itself has a /tmp if the Python environment lies in there."""
    return {*top.iterdir(), *top.glob("tmp/*"), *top.glob("run/*")}


def _build(root: Root, whole: bool) -> Path:
    top = Path(tempfile.mkdtemp(prefix="root-", dir=scratch()))
    top.chmod(0o755)
    hidden = frozenset(f"{root.image or ''}{path}" for path in root.hidden)
    if root.image:
        for entry in root.mounted_entries(whole=whole):
            _link_tree(str(entry), f"{top}/{entry.name}", hidden)
    else:
        rg = find_program("rg")
        for link, target in {**system_links(), Path(TOOLS, "rg"): rg, **root.links}.items():
            _inside(top, link).symlink_to(target)
        for path in _system_paths():
            _link_tree(str(path), str(_inside(top, path)), hidden, _LARGEST_SYSTEM_FILE)
        for path in (rg, *files_outside_system(rg), *root.shown):
            # A venv's lib64 is a link to its lib, but the last step of a bind is always followed.
            is_alias = path.is_symlink() and path.resolve() in root.shown
            source = path if is_alias else path.resolve() if path.is_symlink() else path
            _link_tree(str(source), str(_inside(top, path)), hidden)
    for name, minor in _DEVICES.items():
        device = _inside(top, Path("/dev", name))
        os.mknod(device, stat.S_IFCHR, os.makedev(1, minor))
        device.chmod(0o666)
    return top


@functools.cache
def _system_paths() -> list[Path]:
    found = {path for pattern in _SYSTEM for path in Path("/").glob(pattern)}
    links = system_links()
    return sorted(path for path in found if links.keys().isdisjoint([path, *path.parents]))


def _inside(top: Path, path: Path) -> Path:
    """The path's place in the root. Its parents are made, open to all whatever the umask."""
    for parent in reversed(path.parents[:-1]):
        folder = top / parent.relative_to("/")
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)
    return top / path.relative_to("/")


def _link_tree(
    source: str, target: str, hidden: frozenset[str] = frozenset(), largest: int | None = None
) -> None:
    """Paths are text here, since a Python environment has tens of thousands."""
    info = os.lstat(source)
    if source in hidden or os.path.lexists(target):
        return
    if stat.S_ISDIR(info.st_mode):
        os.mkdir(target)  # noqa: PTH102
        os.chmod(target, info.st_mode & 0o755)  # noqa: PTH101
        for name in os.listdir(source):  # noqa: PTH208
            _link_tree(f"{source}/{name}", f"{target}/{name}", hidden, largest)
    elif stat.S_ISLNK(info.st_mode):
        os.symlink(os.readlink(source), target)  # noqa: PTH115, PTH211
    elif stat.S_ISREG(info.st_mode) and info.st_size <= (largest or info.st_size):
        _link_file(source, target, info)


def _link_file(source: str, target: str, info: os.stat_result) -> None:
    if not info.st_mode & stat.S_IWOTH:  # Through a link, a sandbox could change such a file.
        try:
            return os.link(source, target)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EPERM, errno.EROFS):
                raise
    # It is on another mount, so it is copied once, and that copy is linked.
    copy = scratch() / "copies" / f"{info.st_dev}-{info.st_ino}-{info.st_mtime_ns}"
    if not copy.exists():
        copy.parent.mkdir(exist_ok=True)
        shutil.copy2(source, target)
        Path(target).chmod(info.st_mode & 0o755)
        draft = copy.with_name(f"{copy.name}-{threading.get_ident()}")
        draft.hardlink_to(target)
        draft.replace(copy)
        return None
    return os.link(copy, target)

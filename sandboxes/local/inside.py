"""A running sandbox's files, reached from the host without ever leaving the sandbox.

Paths are walked one name at a time, from open folders, and links are resolved here and never by the
kernel. So neither a link nor a process that swaps one in meanwhile can lead to a host's file.
"""

import errno
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

_MAX_LINKS = 40
_MAX_DEPTH = 100
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY  # Opening a named pipe must not block.


class Files:
    """Reads and writes a sandbox's files from the host.

    Paths are the sandbox's own, and relative ones start at /testbed. Every refusal is an OSError.
    """

    def __init__(self, areas: Mapping[str, int], owner: int | None) -> None:
        self._areas = areas
        self._owner = owner

    def read(self, path: str, limit: int) -> bytes:
        """A regular file's content. A file of over `limit` bytes is refused."""
        with (
            self._parent(path) as (folder, name),
            os.fdopen(self._open(folder, name, os.O_RDONLY), "rb") as file,
        ):
            content = file.read(limit + 1)
        if len(content) > limit:
            raise OSError(errno.EFBIG, f"It is over {limit} bytes")
        return content

    def write(self, path: str, content: bytes) -> None:
        """Makes missing folders. On a full disk, the file stays as it was."""
        with self._parent(path, make=True) as (folder, name):
            mode = 0o644
            with (
                suppress(FileNotFoundError),
                os.fdopen(self._open(folder, name, os.O_RDONLY), "rb") as old,
            ):
                mode = os.fstat(old.fileno()).st_mode & 0o777
            draft = f".edit-{os.urandom(8).hex()}"
            try:
                descriptor = self._open(folder, draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
                with os.fdopen(descriptor, "wb") as file:
                    os.fchmod(file.fileno(), mode)
                    self._hand_over(file.fileno())
                    file.write(content)
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    def remove(self, path: str) -> None:
        """Delete a file. Given a link, this deletes its target."""
        with self._parent(path) as (folder, name):
            os.unlink(name, dir_fd=folder)

    def names(self, path: str, limit: int) -> list[str]:
        """Up to `limit` of a folder's entries, sorted. The name of a folder ends in a slash."""
        with self._parent(f"{path}/.") as (folder, _), os.scandir(folder) as listing:
            entries = zip(range(limit), listing, strict=False)
            return sorted(
                entry.name + "/" * entry.is_dir(follow_symlinks=False) for _, entry in entries
            )

    @contextmanager
    def _parent(self, path: str, make: bool = False) -> Iterator[tuple[int, str]]:
        """The open folder that holds the path's last name, and that name, which is never a link.

        If the path ends in a slash or a dot, the folder is the path itself and the name is a dot.
        """
        if "\0" in path or len(path) > 4096 or path != path.encode(errors="replace").decode():
            raise OSError(errno.EINVAL, "That is not a valid path")
        allowed = " and ".join(f"/{area}" for area in self._areas)
        outside = OSError(errno.EACCES, f"Only paths in {allowed} are allowed")
        pending = (path if path.startswith("/") else f"/testbed/{path}").split("/")
        trail: list[int] = []  # The open folders from an area down to where the walk is now.
        last = "."
        links = 0
        with ExitStack() as opened:
            while pending:
                name = pending.pop(0)
                if name in ("", "."):
                    continue
                if name == "..":
                    del trail[-1:]
                    continue
                if not trail:
                    if name not in self._areas:
                        raise outside
                    trail.append(self._areas[name])
                    continue
                target = _link_target(trail[-1], name)
                if target:
                    links += 1
                    if links > _MAX_LINKS:
                        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                    pending[:0] = target.split("/")
                    if target.startswith("/"):
                        trail = []
                elif pending:
                    if len(trail) > _MAX_DEPTH:
                        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
                    trail.append(self._enter(trail[-1], name, make))
                    opened.callback(os.close, trail[-1])
                else:
                    last = name
            if not trail:
                raise outside
            yield trail[-1], last

    def _enter(self, parent: int, name: str, make: bool) -> int:
        try:
            return os.open(name, os.O_DIRECTORY | _SAFELY, dir_fd=parent)
        except FileNotFoundError:
            if not make:
                raise
        os.mkdir(name, 0o755, dir_fd=parent)
        folder = os.open(name, os.O_DIRECTORY | _SAFELY, dir_fd=parent)
        self._hand_over(folder)
        return folder

    def _open(self, folder: int, name: str, flags: int) -> int:
        descriptor = os.open(name, flags | _SAFELY, 0o600, dir_fd=folder)
        mode = os.fstat(descriptor).st_mode
        if not stat.S_ISREG(mode):
            os.close(descriptor)
            code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
            raise OSError(code, "It is not a regular file")
        return descriptor

    def _hand_over(self, descriptor: int) -> None:
        """Give a new file or folder to the user who runs the sandbox's commands."""
        if self._owner is not None:
            os.fchown(descriptor, self._owner, self._owner)


def _link_target(folder: int, name: str) -> str | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOENT):
            return None
        raise

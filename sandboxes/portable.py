"""A whole `Shell` from any back end's sandbox, by commands that need only GNU's core tools."""

import errno
import os
import secrets
import tarfile
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from shlex import quote
from typing import Self

from sandboxes.archives import pack_files, unpack_files
from sandboxes.changes import (
    MAX_FILE_BYTES,
    MAX_PATCH_BYTES,
    Changes,
    PatchError,
    find_changes,
    is_cache,
    write_changes,
)
from sandboxes.local.copies import copy_folder
from sandboxes.protocol import WORKDIR, CommandResult, Sandbox, SandboxError, Spec
from sandboxes.roots import python_variables
from sandboxes.shell import SESSION, refusal
from sandboxes.threads import call_in_thread

_STATE = "/tmp/.shell"
_OWN_SECONDS = 120  # For our own commands, whatever the agent's limit is.
_LONGEST_INLINE = 60_000  # Quoting can make a command longer than one argument may be.
_MAX_LISTING_BYTES = 128 * 2**20
_MAX_FETCHED = 20_000

Listing = dict[str, tuple[bytes, int, bytes]]
"""By path: the type, the size, and what changes with any write."""


class PortableShell:
    """See Shell. Make it with `open`."""

    def __init__(self, sandbox: Sandbox, spec: Spec) -> None:
        self._sandbox = sandbox
        self._spec = spec
        self._at_start: Listing = {}
        self.execute = sandbox.execute
        self.kill = sandbox.kill
        defaults = {"TMPDIR": "/tmp", "RIPGREP_CONFIG_PATH": f"{_STATE}/ripgreprc"}
        if spec.tree and spec.writable:
            defaults |= python_variables(spec.tree)
        exports = " ".join(f'{name}="${{{name}:-{value}}}"' for name, value in defaults.items())
        # Written each time, because the last command may have deleted them.
        self._prelude = (
            f"export {exports}; {{ [ -d {_STATE} ] || mkdir {_STATE}; "
            f"printf %s {quote(SESSION)} >{_STATE}/session.sh; "
            f'echo --sort=path >"$RIPGREP_CONFIG_PATH"; }} 2>/dev/null; '
        )

    @classmethod
    async def open(cls, sandbox: Sandbox, spec: Spec) -> Self:
        """For a sandbox in which no command has run yet."""
        shell = cls(sandbox, spec)
        if spec.tree and spec.writable:
            shell._at_start = await shell._listing()
        return shell

    @property
    def tree(self) -> Path:
        """See Shell."""
        assert self._spec.tree is not None
        return self._spec.tree

    async def run(self, command: str) -> CommandResult:
        """See Shell."""
        refused = refusal(command)
        if refused:
            return refused
        text = command.encode(errors="replace")
        argument = quote(text.decode())
        if len(argument.encode()) > _LONGEST_INLINE:
            try:
                await self._sandbox.put("/tmp/.command", text)
            except OSError as error:
                return CommandResult("", None, note=f"not run: {error.strerror}")
            argument = '"$(</tmp/.command)"'
        line = f"{self._prelude}BASH_ENV={_STATE}/session.sh exec bash --norc -c -- {argument}"
        return await self.execute(line, self._spec.limits.seconds)

    async def put(self, path: str, content: bytes) -> None:
        """Makes missing folders. On a full disk, the file stays as it was."""
        async with self._spare_file() as spare:
            await self._sandbox.put(spare, content)
            await self._on_path(
                path,
                f'[ ! -d "$p" ] || exit {errno.EISDIR}; '
                f'mkdir -p "${{p%/*}}" || exit {errno.ENOTDIR}; d="${{p%/*}}/.edit-$$"; '
                f'cat {spare} >"$d" || {{ rm -f "$d"; exit {errno.ENOSPC}; }}; '
                f'[ ! -e "$p" ] || chmod --reference="$p" "$d"; mv -fT "$d" "$p"',
            )

    async def get(self, path: str, limit: int) -> bytes:
        """A regular file's content. A file of over `limit` bytes is refused."""
        async with self._spare_file() as spare:
            await self._on_path(
                path,
                f'[ -e "$p" ] || exit {errno.ENOENT}; [ ! -d "$p" ] || exit {errno.EISDIR}; '
                f'[ -f "$p" ] || exit {errno.EINVAL}; '
                f'(($(stat -c %s "$p") <= {limit})) || exit {errno.EFBIG}; '
                f'cat "$p" >{spare} || exit {errno.EIO}',
            )
            return await self._sandbox.get(spare, limit)

    async def remove(self, path: str) -> None:
        """See Shell."""
        await self._on_path(path, f'rm "$p" || exit {errno.ENOENT}')

    async def names(self, path: str, limit: int) -> list[str]:
        """See Shell."""
        async with self._spare_file() as spare:
            entries = r"-mindepth 1 -maxdepth 1 -type d -printf '%f/\0' -o -printf '%f\0'"
            await self._on_path(path, f'find "$p" {entries} | head -zn {limit} >{spare}')
            listing = await self._sandbox.get(spare, 257 * limit)
        return sorted(map(os.fsdecode, listing.split(b"\0")[:-1]))

    async def apply(self, changes: Changes) -> None:
        """See Shell."""
        written = {path: file for path, file in changes.items() if file}
        await self._put_own("/tmp/.deleted", _nul_separated([*(changes.keys() - written.keys())]))
        await self._put_own("/tmp/.written", pack_files(written))
        result = await self.execute(
            'while IFS= read -rd "" p; do rm -f -- "$p"; '
            '[[ $p != */* ]] || rmdir -p -- "${p%/*}" 2>/dev/null; done </tmp/.deleted; '
            "tar -xf /tmp/.written --no-same-owner && rm /tmp/.deleted /tmp/.written",
            _OWN_SECONDS,
        )
        if result.exit_code != 0:
            raise PatchError(result.render()[-300:])

    async def finish(self) -> tuple[Changes, list[str]]:
        """Only what has been written to is fetched. The host then compares, as for any shell."""
        await self.kill()
        # The agent may have filled /tmp.
        await self.execute("chmod -R u+rwX /tmp; find /tmp -mindepth 1 -delete", _OWN_SECONDS)
        now = await self._listing()
        touched = [path for path in now if now[path] != self._at_start.get(path)]
        touched.sort(key=lambda path: (path not in self._at_start, path))
        wanted = _within_budget(touched, now)
        await self._put_own("/tmp/.wanted", _nul_separated([f"./{path}" for path in wanted]))
        options = "--null --no-recursion --hard-dereference --ignore-failed-read"
        await self._own(f"tar -cf /tmp/.fetched {options} -T /tmp/.wanted")
        archive = await self._get_own("/tmp/.fetched", 4 * MAX_PATCH_BYTES)
        gone = [*(self._at_start.keys() - now.keys()), *touched]
        compare = partial(_compare, self.tree, gone, touched[:_MAX_FETCHED], archive)
        return await call_in_thread(compare, "files")

    async def _listing(self) -> Listing:
        await self._own(r"find . ! -type d -printf '%y %s %i,%C@ %P\0' >/tmp/.listing; true")
        listing = {}
        for line in (await self._get_own("/tmp/.listing", _MAX_LISTING_BYTES)).split(b"\0")[:-1]:
            kind, size, stamp, name = line.split(b" ", 3)
            path = os.fsdecode(name)
            if path in self._at_start or not self._at_start or not is_cache(path):
                listing[path] = (kind, int(size), stamp)
        await self._own("rm /tmp/.listing")
        return listing

    async def _on_path(self, path: str, script: str) -> None:
        """Run `script` with the real path in $p. Its exit status is an errno."""
        if "\0" in path or len(path) > 4096 or path != path.encode(errors="replace").decode():
            raise OSError(errno.EINVAL, "That is not a valid path")
        areas = [WORKDIR, "/tmp"] if self._spec.tree and self._spec.writable else ["/tmp"]
        inside = "|".join(f"{area}|{area}/*" for area in areas)
        guard = f"p=$(realpath -m -- {quote(path)}); case $p in {inside}) ;; *) exit 126; esac"
        code = (await self.execute(f"{guard}; {script}", _OWN_SECONDS)).exit_code
        if code == 126:
            raise OSError(errno.EACCES, f"Only paths in {' and '.join(areas)} are allowed")
        if code != 0:
            number = errno.EIO if code in (None, 1) else code
            assert number is not None
            raise OSError(number, os.strerror(number))

    @asynccontextmanager
    async def _spare_file(self) -> AsyncIterator[str]:
        spare = f"/tmp/.file-{secrets.token_hex(8)}"
        try:
            yield spare
        finally:
            await self.execute(f"rm -f {spare}", _OWN_SECONDS)

    async def _own(self, command: str) -> None:
        result = await self.execute(command, _OWN_SECONDS)
        if result.exit_code != 0:
            raise SandboxError(f"`{command}` fails in the sandbox: {result.render()[-300:]}")

    async def _put_own(self, path: str, content: bytes) -> None:
        try:
            await self._sandbox.put(path, content)
        except OSError as error:
            raise SandboxError(f"Can't write {path} in the sandbox: {error}") from error

    async def _get_own(self, path: str, limit: int) -> bytes:
        try:
            return await self._sandbox.get(path, limit)
        except OSError as error:
            raise SandboxError(f"Can't read {path} in the sandbox: {error}") from error


def _nul_separated(paths: list[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def _within_budget(paths: list[str], listing: Listing) -> list[str]:
    room = 2 * MAX_PATCH_BYTES
    wanted = []
    for path in paths[:_MAX_FETCHED]:
        kind, size, _ = listing[path]
        if kind in (b"f", b"l") and size <= min(room, MAX_FILE_BYTES) and _is_plain(path):
            wanted.append(path)
            room -= size
    return wanted


def _is_plain(path: str) -> bool:
    """Whether it can be made under a folder of the host's, and stays there."""
    return len(path) <= 500 and {"", ".", ".."}.isdisjoint(path.split("/"))


def _compare(
    tree: Path, gone: list[str], touched: list[str], archive: bytes
) -> tuple[Changes, list[str]]:
    try:
        fetched = {str(PurePosixPath(name)): file for name, file in unpack_files(archive)}
    except tarfile.TarError as error:
        raise SandboxError(f"The sandbox's files came out damaged: {error}") from error
    missing = {path for path in touched if path not in fetched}
    changes = {path: None for path in gone if _is_plain(path) and _is_file_of(tree, path)}
    with tempfile.TemporaryDirectory(prefix="codescout-") as name:
        edited = Path(name)
        copy_folder(tree, edited, link=True)
        # A file that was not fetched stays as the snapshot has it.
        write_changes(edited, {path: None for path in changes if path not in missing})
        for path in filter(fetched.__contains__, touched):
            try:
                write_changes(edited, {path: fetched[path]})
            except PatchError:
                missing.add(path)
        found, left_out = find_changes(tree, edited)
    return found, sorted({*left_out, *missing})


def _is_file_of(tree: Path, path: str) -> bool:
    place = tree / path
    is_direct = place.parent.resolve() == tree.resolve() / PurePosixPath(path).parent
    return is_direct and (place.is_symlink() or place.is_file())

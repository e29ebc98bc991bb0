"""Files as tar archives, which is how many of them enter or leave a sandbox at once."""

import io
import os
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from sandboxes.changes import File
from sandboxes.errors import SandboxError
from sandboxes.snapshots import FILE_TIME


def pack_entries(entries: Iterable[tuple[Path, str]]) -> bytes:
    """Files and whole folders of the host's, each under its new name. Links stay links."""

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        mode = member.mode | (0o755 if member.mode & 0o100 else 0o644)
        return member.replace(uid=0, gid=0, uname="", gname="", mode=mode, deep=False)

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for source, name in entries:
            archive.add(source, name, filter=anonymous)
    return buffer.getvalue()


def pack_files(files: Mapping[str, File]) -> bytes:
    """By their paths."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, file in files.items():
            member = tarfile.TarInfo(path)
            member.mtime = FILE_TIME
            member.mode = 0o755 if file.executable else 0o644
            if file.link:
                member.type = tarfile.SYMTYPE
                member.linkname = os.fsdecode(file.content)
            else:
                member.size = len(file.content)
            archive.addfile(member, io.BytesIO(file.content))
    return buffer.getvalue()


def unpack_files(content: bytes) -> Iterator[tuple[str, File]]:
    """The files and links of an archive, in memory. Its names are not to be trusted."""
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        for member in archive:
            if member.issym():
                yield member.name, File(os.fsencode(member.linkname), link=True)
            elif member.isfile() and not member.issparse():
                data = content[member.offset_data : member.offset_data + member.size]
                yield member.name, File(data, bool(member.mode & 0o100))


def only_under(places: Collection[str], content: bytes) -> bytes:
    """One archive of what several, end to end, hold in or under these absolute paths."""
    buffer = io.BytesIO()
    try:
        with (
            tarfile.open(fileobj=io.BytesIO(content), mode="r:", ignore_zeros=True) as given,
            tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as kept,
        ):
            for member in given:
                path = PurePosixPath("/", member.name)
                is_inside = ".." not in path.parts and any(map(path.is_relative_to, places))
                if is_inside and not member.isdev() and not member.issparse():
                    kept.addfile(member, given.extractfile(member) if member.isfile() else None)
    except tarfile.TarError as error:
        raise SandboxError(f"The sandbox's files came out damaged: {error}") from error
    return buffer.getvalue()

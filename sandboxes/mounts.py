"""A root as bind mounts alone, which is all that a container engine can be asked for."""

import csv
import io
from pathlib import Path

from sandboxes.cleanup import scratch
from sandboxes.identity import identity_files
from sandboxes.programs import (
    TOOLS,
    files_outside_system,
    find_program,
    system_folders,
    system_links,
)
from sandboxes.roots import Root

_MADE_BY_ENGINES = ("hostname", "resolv.conf", "mtab")


def bind_mounts(root: Root, *, whole: bool) -> list[tuple[Path, Path]]:
    """Each source and its target, all read-only. A link becomes a mount of what it points to.

    Without `whole`, only the system's part of an image is mounted.
    """
    covers = [(_empty(is_folder=root.is_folder(path)), path) for path in root.hidden]
    if root.image:
        return _of_image(root.image, root.mounted_entries(whole=whole)) + covers
    rg = find_program("rg")
    same_place = [*system_folders(), *files_outside_system(rg), *root.shown]
    links = {**system_links(), **root.links}
    mounts = [(path, path) for path in same_place]
    mounts += [(target, link) for link, target in links.items()]
    mounts.append((rg, Path(TOOLS, "rg")))
    if root.has_identity:
        files = identity_files().items()
        mounts += [(file, path) for path, file in files if path.name not in _MADE_BY_ENGINES]
    return mounts + covers


def mount_option(source: Path, target: Path) -> str:
    """As `--mount` takes it: a line of CSV, so that a path may hold a comma."""
    line = io.StringIO()
    fields = ["type=bind", f"source={source}", f"destination={target}", "readonly"]
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()


def _of_image(files: Path, entries: list[Path]) -> list[tuple[Path, Path]]:
    if files / "etc" in entries:  # Engines mount files of their own in there.
        inside = (files / "etc").iterdir() if not (files / "etc").is_symlink() else ()
        entries = [entry for entry in entries if entry.name != "etc"]
        entries += [entry for entry in inside if entry.name not in _MADE_BY_ENGINES]
    mounts = []
    for entry in entries:
        source = entry
        if entry.is_symlink():
            target = entry.readlink()
            source = files / target.relative_to("/") if target.is_absolute() else entry
        source = source.resolve()
        if source.is_relative_to(files) and source.exists():  # A link may lead anywhere.
            mounts.append((source, "/" / entry.relative_to(files)))
    return mounts


def _empty(*, is_folder: bool) -> Path:
    empty = scratch() / ("empty-folder" if is_folder else "empty-file")
    if is_folder:
        empty.mkdir(exist_ok=True)
    else:
        empty.touch()
    empty.chmod(0o555)
    return empty

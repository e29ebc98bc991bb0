"""What surrounds /testbed when code has to run there: the host's programs and one Python environment."""

import json
import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sandboxes.errors import SandboxError
from sandboxes.layers import WORKDIR
from sandboxes.programs import in_system, parent_folders

_DESCRIBE = (
    "import json, sys; print(json.dumps([sys.executable, sys.prefix, sys.base_prefix, "
    "getattr(sys, '_base_executable', sys.executable), sys.path]))"
)


@dataclass(frozen=True)
class Root:
    mounts: Sequence[str] = ()
    """bubblewrap arguments."""
    programs: str = ""
    """Folders that come first on the PATH."""
    variables: Mapping[str, str] = field(default_factory=dict)
    whole: bool = False
    """The mounts replace the host's programs. Otherwise they come on top."""
    prebuilt: Mapping[str, Path] = field(default_factory=dict)
    """Build products to put into /testbed, by their path there."""
    locale: str = "C.UTF-8"


def source_folders(tree: Path) -> list[str]:
    """Where the repository's packages are imported from, relative to its top."""
    return ["", *(name for name in ("src", "lib") if _is_plain_folder(tree / name))]


def python_variables(tree: Path) -> dict[str, str]:
    return {
        "PYTHONPATH": ":".join(str(Path(WORKDIR, folder)) for folder in source_folders(tree)),
        # Cached bytecode would outlive an edit that keeps a file's size and falls in the same second.
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",  # A thread for each core of a big machine would pass the process limit.
    }


class PythonEnvironment:
    """A venv, or a pyenv, uv or conda installation. Only its programs and libraries are shown, at their own paths."""

    def __init__(self, interpreter: Path) -> None:
        try:
            done = subprocess.run(
                [interpreter, "-I", "-c", _DESCRIBE], capture_output=True, check=True, timeout=120
            )
            *places, path = json.loads(done.stdout.splitlines()[-1])
        except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
            raise SandboxError(
                f"{interpreter} is not a working Python ({getattr(error, 'strerror', None) or 'it failed'}). "
                "Name an environment's interpreter, such as .venv/bin/python."
            ) from error
        self._executable, prefix, base, base_executable = map(Path, places)
        if (
            prefix == base
            and self._executable.with_name("python3").resolve() != self._executable.resolve()
        ):
            raise SandboxError(
                f"Tests run as python3, which beside {interpreter} is another Python. Make a venv of it."
            )
        # Not whole prefixes: conda's holds other environments and tokens, and a venv can be a project's own folder.
        wanted = [top / name for top in (prefix, base, base.resolve()) for name in ("lib", "lib64")]
        wanted += [prefix / name for name in ("bin", "share/zoneinfo", "pyvenv.cfg")]
        sites = [Path(entry) for entry in path if entry.endswith("-packages")]
        elsewhere = [
            site for site in sites if site.is_dir() and not any(map(site.is_relative_to, wanted))
        ]
        wanted += elsewhere
        self._shown = [
            place for place in dict.fromkeys(wanted) if place.exists() and not in_system(place)
        ]
        self._mounts = [word for place in self._shown for word in _bind(place)]
        self._mounts += self._interpreter_mounts([self._executable, base_executable])

        used = {Path(entry).resolve() for entry in path}
        libraries = [place for place in self._shown if place.name in ("lib", "lib64")] + [
            Path("/usr/lib")
        ]
        found = [folder for place in libraries for folder in place.glob("python3*/*-packages")]
        unused = [folder for folder in found if folder.resolve() not in used]
        self._mounts += [word for folder in unused for word in _mask(folder)]
        standard = [
            folder
            for place in libraries
            for folder in place.glob("python3*")
            if folder.resolve() in used
        ]
        self._import_folders = [
            *standard,
            *elsewhere,
            *(folder for folder in found if folder not in unused),
        ]
        self._import_folders += [
            folder for site in self._import_folders for folder in site.glob("*/_vendor")
        ]

    def root(self, tree: Path) -> Root:
        """Installed copies of the tree's packages are hidden: they hold the fix, and the tests might import them."""
        sources = [tree / folder for folder in source_folders(tree)]
        copies = {
            copy
            for source in sources
            for site in self._import_folders
            for copy in _copies(source, site)
        }
        outermost = sorted(copy for copy in copies if copies.isdisjoint(copy.parents))
        hidden = [word for copy in outermost for word in _mask(copy)]
        return Root([*self._mounts, *hidden], str(self._executable.parent), python_variables(tree))

    def _interpreter_mounts(self, executables: Iterable[Path]) -> list[str]:
        """The program itself, and each link on the way to it."""
        real, mounts = self._executable.resolve(), {}
        for step in executables:
            while step.is_symlink():
                mounts[step] = [*parent_folders(step), "--symlink", str(step.resolve()), str(step)]
                step = Path(os.path.normpath(step.parent / step.readlink()))
            if step.exists():
                mounts[step] = _bind(step)
        mounts[real] = _bind(real)
        unseen = [
            path
            for path in mounts
            if not in_system(path) and not any(map(path.is_relative_to, self._shown))
        ]
        return [word for path in unseen for word in mounts[path]]


def _copies(source: Path, site: Path) -> Iterator[Path]:
    for entry in source.iterdir():
        if entry.suffix == ".py" and (site / entry.name).is_file():
            yield site / entry.name
            yield from (
                path
                for path in (site / "__pycache__").glob("*.pyc")
                if path.name.split(".")[0] == entry.stem
            )
        elif entry.is_dir() and not entry.is_symlink() and (site / entry.name).is_dir():
            if (entry / "__init__.py").exists():
                yield site / entry.name
            else:  # A namespace, which other packages may share.
                yield from _copies(entry, site / entry.name)


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not (path / "__init__.py").exists()


def _bind(path: Path) -> list[str]:
    return [*parent_folders(path), "--ro-bind", str(path), str(path)]


def _mask(path: Path) -> list[str]:
    if path.is_symlink():  # Its target is either masked where it stands, or not shown at all.
        return []
    if path.is_dir():
        return ["--tmpfs", str(path), "--remount-ro", str(path)]
    return ["--ro-bind", os.devnull, str(path)]

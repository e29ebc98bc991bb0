"""What surrounds /testbed when code runs there: the host's programs and one Python environment."""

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
    """A sandbox's files and variables outside /testbed. The default is the host's programs."""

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
    """Variables that make Python import the repository's own code, and run it repeatably."""
    return {
        "PYTHONPATH": ":".join(str(Path(WORKDIR, folder)) for folder in source_folders(tree)),
        # Cached bytecode would outlive an edit that keeps a file's size and falls in the same
        # second.
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONHASHSEED": "0",
        # A thread for each core of a big machine would pass the process limit.
        "OMP_NUM_THREADS": "1",
    }


class PythonEnvironment:
    """A venv, or a pyenv, uv or conda installation, as a sandbox sees it.

    Only its programs and libraries are shown, at their own paths.
    """

    def __init__(self, interpreter: Path) -> None:
        places, import_path = _describe(interpreter)
        self._executable, prefix, base, base_executable = places
        python3 = self._executable.with_name("python3")
        if prefix == base and python3.resolve() != self._executable.resolve():
            raise SandboxError(
                f"Tests run as python3, which beside {interpreter} is another Python. "
                "Make a venv of it."
            )
        # Whole prefixes are not shown: conda's holds other environments and tokens, and a venv can
        # be a project's own folder.
        wanted = [top / name for top in (prefix, base, base.resolve()) for name in ("lib", "lib64")]
        wanted += [prefix / name for name in ("bin", "share/zoneinfo", "pyvenv.cfg")]
        sites = [Path(entry) for entry in import_path if entry.endswith("-packages")]
        elsewhere = [site for site in sites if site.is_dir() and not _is_under(site, wanted)]
        wanted = list(dict.fromkeys(wanted + elsewhere))
        self._shown = [place for place in wanted if place.exists() and not in_system(place)]
        self._mounts = [word for place in self._shown for word in _bind(place)]
        self._mounts += self._interpreter_mounts([self._executable, base_executable])

        # Hide the package folders that this interpreter does not import from.
        used = {Path(entry).resolve() for entry in import_path}
        libraries = [place for place in self._shown if place.name in ("lib", "lib64")]
        libraries.append(Path("/usr/lib"))
        found = _glob(libraries, "python3*/*-packages")
        unused = [folder for folder in found if folder.resolve() not in used]
        self._mounts += [word for folder in unused for word in _mask(folder)]

        standard = [folder for folder in _glob(libraries, "python3*") if folder.resolve() in used]
        installed = [folder for folder in found if folder not in unused]
        self._import_folders = [*standard, *elsewhere, *installed]
        self._import_folders += _glob(self._import_folders, "*/_vendor")

    def root(self, tree: Path) -> Root:
        """This environment as the root around `tree`.

        Installed copies of the tree's packages are hidden: they hold the fix, and the tests might
        import them.
        """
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
        real = self._executable.resolve()
        mounts = {}
        for step in executables:
            while step.is_symlink():
                mounts[step] = [*parent_folders(step), "--symlink", str(step.resolve()), str(step)]
                step = Path(os.path.normpath(step.parent / step.readlink()))
            if step.exists():
                mounts[step] = _bind(step)
        mounts[real] = _bind(real)
        unseen = [path for path in mounts if not (in_system(path) or _is_under(path, self._shown))]
        return [word for path in unseen for word in mounts[path]]


def _describe(interpreter: Path) -> tuple[list[Path], list[str]]:
    """Its executable, prefix, base prefix and base executable; and its `sys.path`."""
    command = [str(interpreter), "-I", "-c", _DESCRIBE]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=120)
        *places, import_path = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        reason = getattr(error, "strerror", None) or "it failed"
        raise SandboxError(
            f"{interpreter} is not a working Python ({reason}). "
            "Name an environment's interpreter, such as .venv/bin/python."
        ) from error
    return [Path(place) for place in places], import_path


def _is_under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _glob(folders: Iterable[Path], pattern: str) -> list[Path]:
    return [path for folder in folders for path in folder.glob(pattern)]


def _copies(source: Path, site: Path) -> Iterator[Path]:
    """What `site` holds of the modules and packages in `source`, with their bytecode."""
    for entry in source.iterdir():
        if entry.suffix == ".py" and (site / entry.name).is_file():
            yield site / entry.name
            bytecode = (site / "__pycache__").glob("*.pyc")
            yield from (path for path in bytecode if path.name.split(".")[0] == entry.stem)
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

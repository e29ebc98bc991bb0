"""What surrounds /testbed when code runs there: the host's programs and one Python environment."""

import json
import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sandboxes.errors import SandboxError
from sandboxes.programs import in_system
from sandboxes.protocol import WORKDIR

_DESCRIBE = (
    "import json, sys; print(json.dumps([sys.executable, sys.prefix, sys.base_prefix, "
    "getattr(sys, '_base_executable', sys.executable), sys.path]))"
)


# Of an image's top folders: those that every sandbox makes for itself, and those of its system.
_MADE_BY_SANDBOX = {"dev", "proc", "run", "sys", "tmp"}
SYSTEM_FOLDERS = {
    "bin",
    "boot",
    "etc",
    "lib",
    "lib32",
    "lib64",
    "libx32",
    "opt",
    "sbin",
    "usr",
    "var",
}


@dataclass(frozen=True)
class Root:
    """A sandbox's files and variables outside /testbed. The default is the host's programs."""

    image: Path | None = None
    """An unpacked image, which replaces the host's programs."""
    shown: tuple[Path, ...] = ()
    """More of the host's files and folders, read-only at their own paths."""
    links: Mapping[Path, Path] = field(default_factory=dict)
    """Symbolic links to make, with their targets."""
    hidden: tuple[Path, ...] = ()
    """What must not be seen in the image, or in the folders that are shown."""
    has_identity: bool = False
    """Whether the host's programs come with the files of `identity.py`."""
    interpreter: Path | None = None
    """The real path of the host's Python, if that is shown."""
    programs: str = ""
    """Folders that come first on the PATH."""
    variables: Mapping[str, str] = field(default_factory=dict)
    prebuilt: Mapping[str, Path] = field(default_factory=dict)
    """Build products to put into /testbed, by their path there."""
    locale: str = "C.UTF-8"
    workdir: str = "/"
    """Where commands start if there is no snapshot."""

    def environment(self, tools: str, scratch: str, state: str) -> dict[str, str]:
        """All the variables of a sandbox that has these three folders."""
        fixed = {"LC_ALL": self.locale, "TZ": "UTC", "TERM": "dumb", "PAGER": "cat"}
        places = {"HOME": scratch, "TMPDIR": scratch, "RIPGREP_CONFIG_PATH": f"{state}/ripgreprc"}
        path = f"{self.programs}:{tools}:/usr/bin:/bin".lstrip(":")
        return {**self.variables, **fixed, **places, "PATH": path}

    def is_folder(self, path: Path) -> bool:
        """For a path as the sandbox has it."""
        return (self.image / path.relative_to("/") if self.image else path).is_dir()

    def prebuilt_bytes(self) -> int:
        """The room that `prebuilt` takes in memory."""
        return sum(file.lstat().st_size + 4096 for file in self.prebuilt.values())

    def mounted_entries(self, *, whole: bool) -> list[Path]:
        """What is shown read-only at an image's top: all but /testbed, or else just its system."""
        if whole:
            return [entry for entry in self._entries() if entry.name != "testbed"]
        return [
            entry for entry in self._entries() if entry.name in SYSTEM_FOLDERS or entry.is_symlink()
        ]

    def own_entries(self) -> list[Path]:
        """The rest of an image's top, of which a sandbox with no snapshot gets its own copy."""
        return sorted(set(self._entries()) - set(self.mounted_entries(whole=False)))

    def _entries(self) -> list[Path]:
        entries = sorted(self.image.iterdir()) if self.image else []
        return [entry for entry in entries if entry.name not in _MADE_BY_SANDBOX]


def source_folders(tree: Path) -> list[str]:
    """Where the repository's packages are imported from, relative to its top."""
    names = ("src", "lib", "Lib", "python", "source")
    return ["", *(name for name in names if _is_plain_folder(tree / name))]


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
        self._links: dict[Path, Path] = {}
        self._show_interpreter([self._executable, base_executable])

        # Hide the package folders that this interpreter does not import from.
        used = {Path(entry).resolve() for entry in import_path}
        libraries = [place for place in self._shown if place.name in ("lib", "lib64")]
        libraries.append(Path("/usr/lib"))
        found = _glob(libraries, "python3*/*-packages")
        self._unused = [folder for folder in found if folder.resolve() not in used]

        standard = [folder for folder in _glob(libraries, "python3*") if folder.resolve() in used]
        installed = [folder for folder in found if folder not in self._unused]
        self._import_folders = [*standard, *elsewhere, *installed]
        self._import_folders += _glob(self._import_folders, "*/_vendor")

    def root(self, tree: Path | None) -> Root:
        """This environment as the root around `tree`.

        Installed copies of the tree's packages are hidden: they hold the fix, and the tests might
        import them.
        """
        sources = [tree / folder for folder in source_folders(tree)] if tree else []
        copies = {
            copy
            for source in sources
            for site in self._import_folders
            for copy in copies_in(source, site)
        }
        outermost = sorted(copy for copy in copies if copies.isdisjoint(copy.parents))
        # A link's target is either hidden where it stands, or not shown at all.
        hidden = [path for path in (*self._unused, *outermost) if not path.is_symlink()]
        return Root(
            shown=tuple(self._shown),
            links=self._links,
            hidden=tuple(dict.fromkeys(hidden)),
            has_identity=True,
            interpreter=self._executable.resolve(),
            programs=str(self._executable.parent),
            variables=python_variables(tree) if tree else {},
        )

    def _show_interpreter(self, executables: Iterable[Path]) -> None:
        """The program itself, and each link on the way to it."""

        def is_unseen(path: Path) -> bool:
            return not (in_system(path) or _is_under(path, self._shown))

        programs = []
        for step in executables:
            while step.is_symlink():
                if is_unseen(step):
                    self._links[step] = step.resolve()
                step = Path(os.path.normpath(step.parent / step.readlink()))
            programs.append(step)
        for program in (*programs, self._executable.resolve()):
            if program.exists() and is_unseen(program):
                self._shown.append(program)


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


def copies_in(source: Path, site: Path) -> Iterator[Path]:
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
                yield from copies_in(entry, site / entry.name)


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not (path / "__init__.py").exists()

"""What an image holds of a task's repository: products to keep, and copies to hide."""

import functools
import os
import re
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from sandboxes.git import git, init_verbatim
from sandboxes.roots import copies_in, source_folders

# The history, bytecode and packed builds all hold the code as it was when the image was made.
_HOLDS_SOURCE = re.compile(
    r"(^|/)(\.git|__pycache__)(/|$)|\.py[co]$|^dist/|^build/(lib|bdist)[^/]*/.*\.py$"
)
_COMPILED = re.compile(r".*(\.so|/_?version\.py)")


@dataclass(frozen=True)
class Contents:
    """One reading of an image."""

    top: Path
    untracked: tuple[str, ...]
    """The files in its /testbed that git does not track."""
    sites: tuple[Path, ...]
    """The folders outside /testbed from which a Python imports installed packages."""

    def installed_copies(self, tree: Path) -> list[Path]:
        """They hold the fix, and the tests might import them."""
        sources = [tree / folder for folder in source_folders(tree)]
        copies = {copy for site in self.sites for own in sources for copy in copies_in(own, site)}
        names = {_plain(entry.stem) for own in sources for entry in own.iterdir()}
        eggs = (egg for site in self.sites for egg in site.glob("*.egg") if egg.is_file())
        copies |= {egg for egg in eggs if _plain(egg.name.partition("-")[0]) in names}
        outermost = (copy for copy in copies if copies.isdisjoint(copy.parents))
        return sorted(copy for copy in outermost if _is_direct(self.top, copy))

    def build_products(self, tree: Path, withheld: Collection[str]) -> dict[str, Path]:
        """By their path in /testbed: what git does not track there, less copies of the source."""
        products = self._compiled_parts(tree)
        sources = [tree / folder for folder in source_folders(tree)]
        packages = {entry.name for own in sources for entry in own.iterdir() if _is_code(entry)}
        for path in self.untracked:
            is_known = path in withheld or os.path.lexists(tree / path)
            if not is_known and not _is_copy(path, packages, sources, withheld):
                products[path] = self.top / "testbed" / path
        return {path: file for path, file in products.items() if _has_room(tree, path)}

    def _compiled_parts(self, tree: Path) -> dict[str, Path]:
        """Of a package that was built into site-packages, and not in its checkout."""
        parts = {}
        for copy in self.installed_copies(tree):
            homes = (Path(folder, copy.name) for folder in source_folders(tree))
            home = next((home for home in homes if (tree / home).is_dir()), None)
            if (
                home
                and copy.parent.name.endswith("-packages")
                and "testbed" in copy.relative_to(self.top).parts
            ):
                for file in copy.rglob("*"):
                    path = str(home / file.relative_to(copy))
                    if _COMPILED.fullmatch(path) and not os.path.lexists(tree / path):
                        parts[path] = file
        return parts


@functools.lru_cache(64)
def read_contents(top: Path, _built_at: int) -> Contents:
    """No link is followed, since one may lead anywhere on the host."""
    testbed = top / "testbed"
    files = []
    sites = []
    for parent, folders, names in os.walk(top):
        here = Path(parent)
        if here.is_relative_to(testbed):
            folders[:] = [name for name in folders if name != ".git"]
            links = [name for name in folders if (here / name).is_symlink()]
            files += [str((here / name).relative_to(testbed)) for name in (*names, *links)]
        elif here.name.endswith(("-packages", ".egg")) or here.name == "_vendor":
            sites.append(here)
    tracked = _tracked(testbed)
    untracked = (path for path in files if path not in tracked and not _HOLDS_SOURCE.search(path))
    return Contents(top, tuple(sorted(untracked)), tuple(sites))


def _tracked(testbed: Path) -> set[str]:
    """From the index alone: the image's git config could name a program to run."""
    index = testbed / ".git" / "index"
    if not index.is_file() or not _is_direct(testbed.parent, index):
        return set()
    with tempfile.TemporaryDirectory() as folder:
        git_dir = Path(folder, "git")
        init_verbatim(git_dir, "sha1")
        listing = ("--git-dir", git_dir, "ls-files", "-z")
        return set(git(*listing, cwd=git_dir, variables={"GIT_INDEX_FILE": str(index)}).split("\0"))


def _is_direct(top: Path, path: Path) -> bool:
    return path.resolve() == top.resolve() / path.relative_to(top)


def _is_code(entry: Path) -> bool:
    return entry.suffix == ".py" or entry.is_dir()


def _is_copy(path: str, names: set[str], sources: list[Path], withheld: Collection[str]) -> bool:
    """Whether it is one of the repository's modules in another place, such as build/lib."""
    parts = path.split("/")
    if not path.endswith((".py", ".pyx", ".pyi")):
        return False
    for start in range(1, len(parts)):
        # Deeper in site-packages, a file of the same name is another package's own.
        is_anothers = any(part.endswith("-packages") for part in parts[: start - 1])
        if parts[start] in names and not is_anothers:
            rest = "/".join(parts[start:])
            is_withheld = any(f"/{own}".endswith(f"/{rest}") for own in withheld)
            if is_withheld or any((source / rest).is_file() for source in sources):
                return True
    return False


def _has_room(tree: Path, path: str) -> bool:
    """Whether no file or link of the snapshot's stands where one of its folders must."""
    parents = (tree / parent for parent in Path(path).parents[:-1])
    return not any(parent.is_symlink() or parent.is_file() for parent in parents)


def _plain(name: str) -> str:
    return name.lower().removeprefix("python_")

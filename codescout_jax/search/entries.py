"""What a search can find: the functions of a folder's source files."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from codescout_jax.syntax.definitions import Definition, definitions
from codescout_jax.syntax.languages import is_source_file, is_test_file, parsed_language
from codescout_jax.syntax.outline import outline

MAX_FILE_BYTES = 2**20
"""Larger source files are generated, as a rule."""


@dataclass(frozen=True)
class Entry:
    """A function or method, named as labels name it; or a whole file in which none was found."""

    file: str
    class_name: str | None
    function_name: str | None
    start_line: int
    end_line: int
    signature: str

    @property
    def name(self) -> str:
        """`Class.method`, `function`, or nothing for a whole file."""
        return ".".join(filter(None, (self.class_name, self.function_name)))


def files_in(folder: Path) -> Iterator[str]:
    """Relative paths. Links to folders are not followed."""
    for parent, _, names in os.walk(folder):
        prefix = os.path.relpath(parent, folder)
        yield from (name if prefix == "." else f"{prefix}/{name}" for name in names)


def read_sources(folder: Path, paths: Iterable[str], skipped: Counter[str]) -> dict[str, bytes]:
    """The source files among `paths`, in order, without tests: labels never name those."""
    sources = {}
    for path in sorted(paths):
        if not is_source_file(path) or is_test_file(path):
            continue
        file = folder / path
        if file.is_symlink():  # It could lead out of the folder, to what the agent must not see.
            skipped["are links"] += 1
        elif not path.isprintable():
            skipped["have names that can't be printed"] += 1
        elif file.stat().st_size > MAX_FILE_BYTES:
            skipped[f"are over {MAX_FILE_BYTES >> 20} MiB"] += 1
        else:
            sources[path] = file.read_bytes()
    return sources


def entries_of(path: str, source: bytes, skipped: Counter[str]) -> list[Entry]:
    """At least one entry, so that every file can be found."""
    found, problem = _parsed(path, source)
    if problem:
        skipped[problem] += 1
    entries = [
        Entry(path, one.class_name, one.function_name, one.start_line, one.end_line, one.signature)
        for one in found
        if one.function_name
    ]
    if entries:
        return entries
    last_line = source.rstrip(b"\n").count(b"\n") + 1
    return [Entry(path, None, None, 1, last_line, "")]


@lru_cache(maxsize=8192)  # Two commits of a repository share most of their files.
def _parsed(path: str, source: bytes) -> tuple[list[Definition], str | None]:
    """A file's definitions, and why they may not be all."""
    if parsed_language(path) is None:
        return [], "are in a language that is not parsed, and are found only as whole files"
    try:
        if parsed_language(path) == "Python":
            return definitions(path, source), None
        found = outline(path, source)
    except ValueError:
        return [], "do not parse, and are found only as whole files"
    problem = "have lines that do not parse" if found.unreadable else None
    return found.definitions, problem

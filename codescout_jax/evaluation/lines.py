"""From the names in an answer to lines of the code."""

import ast
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from codescout_jax.envs.localization.answers import Location
from codescout_jax.syntax.languages import language, parsed_language
from codescout_jax.syntax.outline import Definition, Outline, outline
from codescout_jax.syntax.python import parse_python
from sandboxes.protocol import WORKDIR

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class CodeLocation:
    """A place that an answer names, checked against the code."""

    file: str
    """Relative to the folder that was searched."""
    class_name: str | None = None
    function_name: str | None = None
    start_line: int | None = None
    """Of the definition's header, from 1. None for a whole file, or a name that was not found."""
    end_line: int | None = None
    exists: bool | None = True
    """False if the model made it up. None if the file exists but the name could not be checked."""
    note: str | None = None


@dataclass(frozen=True)
class _Match:
    name: str
    """With its class: `A.m`."""
    start_line: int
    end_line: int | None
    is_overload: bool
    """A signature that stands before the code that implements it."""


def find_lines(location: Location, folder: Path, files: Collection[str]) -> CodeLocation:
    """Look the location up in `folder`. Only `files`, which the agent saw, are opened."""
    file = location.file.removeprefix(f"{WORKDIR}/").removeprefix("./")
    names = (file, location.class_name or None, location.function_name or None)
    wanted = ".".join(filter(None, names[1:]))
    if file in files and not _is_inside(folder / file, folder):
        return CodeLocation(*names, exists=None, note="a link that leads out of the folder")
    if file not in files or not (folder / file).is_file():
        return CodeLocation(*names, exists=False, note="no such file")
    if not wanted:
        return CodeLocation(*names)
    try:
        matches = _matches(file, (folder / file).read_bytes(), wanted)
    except ValueError as error:
        return CodeLocation(*names, exists=None, note=f"the name was not checked: {error}")
    if not matches:
        return CodeLocation(*names, exists=False, note=f"the file defines no {wanted}")

    best, *others = [match for match in matches if not match.is_overload] or matches[:1]
    notes = [] if best.name == wanted else [f"defined as {best.name}"]
    if others:
        notes.append(f"also at line {', '.join(str(other.start_line) for other in others)}")
    return CodeLocation(*names, best.start_line, best.end_line, note="; ".join(notes) or None)


def _is_inside(path: Path, folder: Path) -> bool:
    # Path.resolve raises on a link that leads to itself.
    return Path(os.path.realpath(path)).is_relative_to(folder.resolve())


def _matches(file: str, source: bytes, wanted: str) -> list[_Match]:
    """Raises ValueError if there is no telling whether the file defines the name."""
    if file.endswith((".py", ".pyi")):
        defined = [
            _Match(name, node.lineno, node.end_lineno, _is_overload(node))
            for name, node in _definitions(parse_python(source))
        ]
        return _named(defined, wanted)
    if parsed_language(file):
        return _outline_matches(file, source, wanted)
    if language(file):
        raise ValueError(f"{language(file)} is not parsed, so only the file is known")
    raise ValueError("it is not a source file")


def _named(defined: list[_Match], wanted: str) -> list[_Match]:
    exact = [match for match in defined if match.name == wanted]
    return exact or [match for match in defined if match.name.endswith(f".{wanted}")]


def _outline_matches(file: str, source: bytes, wanted: str) -> list[_Match]:
    parsed = outline(file, source)
    is_typescript = parsed_language(file) == "TypeScript"
    defined = []
    for one, following in zip_longest(parsed.definitions, parsed.definitions[1:]):
        name = ".".join(filter(None, (one.class_name, one.function_name)))
        is_overload = is_typescript and _is_overloaded_by(one, following)
        defined.append(_Match(name, one.start_line, one.end_line, is_overload))

    dotted = _dotted(wanted)
    parts = dotted.split(".")
    matches = _named(defined, wanted) or _named(defined, ".".join(parts[-2:]))
    if not matches and len(parts) > 1:
        # It may be a nested class, as in `Outer.Inner`.
        classes = {one.class_name for one in parsed.definitions}
        matches = [match for match in defined if match.name == parts[-1] and match.name in classes]
    if not matches:
        # In Go and C++, a file can hold the methods of a type that another file declares.
        matches = [match for match in defined if match.name.startswith(f"{dotted}.")][:1]
    if not matches:
        _check_skipped_lines(parsed, source, parts[-1])
    return matches


def _dotted(name: str) -> str:
    """A model may write `A.m` as its language does: `A::m`, `(*A).m` or `A.prototype.m`."""
    without_pointer = re.sub(r"^\(?\*(\w+)\)?", r"\1", name)
    return without_pointer.replace("::", ".").replace(".prototype.", ".")


def _check_skipped_lines(parsed: Outline, source: bytes, name: str) -> None:
    """Raises ValueError if the name is on a line that the outline leaves out."""
    lines = source.split(b"\n")
    word = rb"\b%s\b" % re.escape(name.encode(errors="replace"))
    for line in sorted(parsed.unreadable | parsed.tests):
        if re.search(word, lines[line - 1]):
            reason = "is test code" if line in parsed.tests else "does not parse"
            raise ValueError(f"line {line}, which has it, {reason}")


def _is_overloaded_by(one: Definition, following: Definition | None) -> bool:
    """TypeScript puts a function's signatures right before its code."""
    if following is None or one.function_name is None:
        return False
    if re.search(r"\b[gs]et ", one.signature):  # A getter and its setter are two functions.
        return False
    return (one.class_name, one.function_name) == (following.class_name, following.function_name)


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Definition]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Definition):
            yield prefix + child.name, child
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, prefix)


def _is_overload(node: _Definition) -> bool:
    names = (ast.unparse(decorator) for decorator in node.decorator_list)
    return any(name.rpartition(".")[2] == "overload" for name in names)

"""From the names in an answer to lines of the code."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from codescout_jax.envs.localization.answers import Location
from codescout_jax.tasks.labels import parse_python
from sandboxes.launch import WORKDIR

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class CodeLocation:
    file: str
    """Relative to the folder that was searched."""
    class_name: str | None = None
    function_name: str | None = None
    start_line: int | None = None
    """Of `def` or `class`, from 1. None for a whole file, and for a name that was not found."""
    end_line: int | None = None
    exists: bool | None = True
    """False if the model made it up. None if the file exists but can't be read as Python."""
    note: str | None = None


def find_lines(location: Location, folder: Path, files: Collection[str]) -> CodeLocation:
    """`files` are those that the agent saw. No other path is opened."""
    file = location.file.removeprefix(f"{WORKDIR}/").removeprefix("./")
    names = (file, location.class_name or None, location.function_name or None)
    wanted = ".".join(filter(None, names[1:]))
    if file not in files or not (folder / file).is_file():
        return CodeLocation(*names, exists=False, note="no such file")
    if not wanted:
        return CodeLocation(*names)
    try:
        if not file.endswith((".py", ".pyi")):
            raise ValueError("it is not a Python file")
        definitions = list(_definitions(parse_python((folder / file).read_bytes())))
    except ValueError as error:
        return CodeLocation(*names, exists=None, note=f"the name was not checked: {error}")

    exact = [(name, node) for name, node in definitions if name == wanted]
    found = exact or [(name, node) for name, node in definitions if name.endswith(f".{wanted}")]
    if not found:
        return CodeLocation(*names, exists=False, note=f"the file defines no {wanted}")
    name, node = next((one for one in found if not _is_overload(one[1])), found[0])
    notes = [] if exact else [f"defined as {name}"]
    if others := [str(other.lineno) for _, other in found if other is not node and not _is_overload(other)]:
        notes.append(f"also at line {', '.join(others)}")
    return CodeLocation(*names, node.lineno, node.end_lineno, note="; ".join(notes) or None)


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Definition]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Definition):
            yield prefix + child.name, child
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, prefix)


def _is_overload(node: _Definition) -> bool:
    return any(ast.unparse(decorator).rpartition(".")[2] == "overload" for decorator in node.decorator_list)

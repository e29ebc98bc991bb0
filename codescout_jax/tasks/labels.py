"""`file_changes` from a patch, by CodeScout's rules (tabulated in docs/tasks.md)."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from codescout_jax.tasks.patches import Side, UnusablePatchError, patch_python_files

Owner = tuple[str | None, str | None]
"""The module (`Class` or `function`) and the function (`Class.method` or `function`) that a line belongs to."""

_FILE_ONLY: Owner = (None, None)
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|tests?\.py$|conftest\.py$)|_tests?(/|\.py$)")


def label_patch(patch: str, read: Callable[[str], bytes | None], use_patch: bool = False) -> list[dict[str, Any]]:
    """`read` gives a file as it is before the patch. With `use_patch`, the patch puts the bug in."""
    file_changes = []
    for path, (before, after) in patch_python_files(patch, read).items():
        buggy, fixed = (after, before) if use_patch else (before, after)
        if changes := _label_file(path, buggy, fixed):
            file_changes.append({"file": path, "changes": changes})
    if not file_changes:
        raise UnusablePatchError("the patch changes no Python code")
    return file_changes


def parse_python(source: bytes) -> ast.Module:
    """Raises ValueError for what this version of Python can't parse."""
    if re.search(rb"\r(?!\n)", source):
        raise ValueError("a bare carriage return makes Python and git number its lines differently")
    try:
        with warnings.catch_warnings(action="ignore"):  # About escapes in other people's strings.
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(str(error).replace("<unknown>, ", "")) from error


def is_test_file(path: str) -> bool:
    return bool(_TEST_FILE.search(path))


def _label_file(path: str, buggy: Side, fixed: Side) -> dict[str, list[str] | None] | None:
    try:
        old_tree, new_tree = parse_python(buggy.source), parse_python(fixed.source)
    except ValueError as error:
        raise UnusablePatchError("a patched file does not parse", f"{path}: {error}") from error
    owners = _owners(old_tree, buggy) | _owners(new_tree, fixed)
    if not owners:
        return None
    existing = [owner for _, owner in _definitions(old_tree)]
    changes = {}
    for index, level in enumerate(("modules", "entities")):
        names, old = {owner[index] for owner in owners} - {None}, {owner[index] for owner in existing}
        changes[f"edited_{level}"] = sorted(f"{path}:{name}" for name in names & old) or None
        changes[f"added_{level}"] = sorted(f"{path}:{name}" for name in names - old) or None
    return changes


def _owners(tree: ast.Module, side: Side) -> set[Owner]:
    """Who owns the changed lines of this side. Blank lines, comments and docstrings belong to nobody."""
    owner_of: dict[int, Owner] = {}
    for definition, owner in _definitions(tree):
        owner_of |= dict.fromkeys(_lines(definition), owner)  # From `def` or `class`: decorators lie outside.
    docstrings: set[int] = set()
    strings: set[int] = set()
    for node in _around(tree, set(side.changed)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            owner_of |= dict.fromkeys(_lines(node), _FILE_ONLY)
        elif isinstance(node, _Function | ast.ClassDef) and ast.get_docstring(node, clean=False) is not None:
            docstrings |= set(_lines(node.body[0])) - {node.lineno}
        elif isinstance(node, ast.Constant):
            strings.update(_lines(node)[1:])
    text = side.source.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    return {
        owner_of.get(line, _FILE_ONLY)
        for line in side.changed
        if line not in docstrings and (text[line - 1].strip()[:1] not in (b"", b"#") or line in strings)
    }


def _around(tree: ast.AST, lines: set[int]) -> Iterator[ast.AST]:
    """`ast.walk`, without the statements that hold none of the lines: most of a large file."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if not isinstance(node, ast.stmt) or not lines.isdisjoint(_lines(node)):
            yield node
            pending += ast.iter_child_nodes(node)


def _definitions(tree: ast.AST) -> Iterator[tuple[ast.stmt, Owner]]:
    """Top-level functions and classes, each class before its methods. Those under `if` or `try` count too."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
            yield from _definitions(node)
        elif isinstance(node, _Function):
            yield node, (node.name, node.name)
        elif isinstance(node, ast.ClassDef):
            yield node, (node.name, None)
            for member in node.body:
                if isinstance(member, _Function):
                    yield member, (node.name, f"{node.name}.{member.name}")


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)

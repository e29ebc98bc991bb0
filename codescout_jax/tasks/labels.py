"""`file_changes` from a patch, by CodeScout's rules (see docs/languages.md)."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from codescout_jax.syntax import python
from codescout_jax.syntax.languages import is_source_file, language, parsed_language
from codescout_jax.syntax.outline import Outline, outline
from codescout_jax.tasks.patches import Side, UnusablePatchError, patch_files, patched_paths

Owner = tuple[str | None, str | None]
"""A line's module (`Class` or `function`) and its function (`Class.method` or `function`)."""

_FILE_ONLY: Owner = (None, None)


def label_patch(
    patch: str, read: Callable[[str], bytes | None], use_patch: bool = False
) -> list[dict[str, Any]]:
    """`read` gives a file as it is before the patch. With `use_patch`, the patch puts the bug in.

    A patch that changes Python code is labelled in Python alone, as in CodeScout's released labels.
    `files_left_out` names the rest.
    """
    for wanted in (_is_python, _is_other_code):
        file_changes = []
        for path, (before, after) in patch_files(patch, read, wanted).items():
            buggy, fixed = (after, before) if use_patch else (before, after)
            changes = _label_file(path, buggy, fixed)
            if changes:
                file_changes.append({"file": path, "changes": changes})
        if file_changes:
            return file_changes
    raise UnusablePatchError("the patch changes no code")


def files_left_out(patch: str, file_changes: list[dict[str, Any]]) -> list[str]:
    """The patch's files in other languages that got no label, since it also changes Python code."""
    if not any(_is_python(change["file"]) for change in file_changes):
        return []
    return [path for path in patched_paths(patch) if _is_other_code(path)]


def file_level_note(paths: Iterable[str]) -> str | None:
    """The line to show if some of these labelled files are in a language that is not parsed."""
    unparsed = {language(path) for path in paths if not parsed_language(path)}
    names = sorted(filter(None, unparsed), key=str.lower)
    if not names:
        return None
    return (
        f"Files in {', '.join(names)} get file labels only: classes and functions are read in "
        "Python, Go, JavaScript, TypeScript, Java, Rust, C and C++."
    )


def _is_python(path: str) -> bool:
    return path.endswith(".py")


def _is_other_code(path: str) -> bool:
    return is_source_file(path) and not _is_python(path)


def _label_file(path: str, buggy: Side, fixed: Side) -> dict[str, list[str] | None] | None:
    try:
        owners, existing = _changed_and_existing(path, buggy, fixed)
    except ValueError as error:
        raise UnusablePatchError("a patched file does not parse", f"{path}: {error}") from error
    if not owners:
        return None
    changes = {}
    for index, level in enumerate(("modules", "entities")):
        names = {owner[index] for owner in owners} - {None}
        old = {owner[index] for owner in existing}
        changes[f"edited_{level}"] = sorted(f"{path}:{name}" for name in names & old) or None
        changes[f"added_{level}"] = sorted(f"{path}:{name}" for name in names - old) or None
    return changes


def _changed_and_existing(path: str, buggy: Side, fixed: Side) -> tuple[set[Owner], set[Owner]]:
    """The owners of the changed lines, and all the owners that the buggy file has."""
    if _is_python(path):
        old_tree = python.parse_python(buggy.source)
        new_tree = python.parse_python(fixed.source)
        existing = {_owner(*names) for _, *names in python.walk(old_tree)}
        return _python_owners(old_tree, buggy) | _python_owners(new_tree, fixed), existing
    if parsed_language(path):
        old = outline(path, buggy.source)
        new = outline(path, fixed.source)
        existing = {_owner(one.class_name, one.function_name) for one in old.definitions}
        return _outline_owners(old, buggy) | _outline_owners(new, fixed), existing
    changes_code = any(text.strip() for side in (buggy, fixed) for _, text in _changed_lines(side))
    return ({_FILE_ONLY} if changes_code else set()), set()


def _owner(class_name: str | None, function_name: str | None) -> Owner:
    if class_name and function_name:
        return class_name, f"{class_name}.{function_name}"
    return class_name or function_name, function_name


def _changed_lines(side: Side) -> list[tuple[int, bytes]]:
    text = side.source.split(b"\n")
    return [(line, text[line - 1]) for line in side.changed]


def _outline_owners(file: Outline, side: Side) -> set[Owner]:
    """The owners of this side's changed lines. Blank lines, comments and inline tests have none."""
    owners = set()
    for line, text in _changed_lines(side):
        if line in file.tests or not file.is_code(line, text):
            continue
        if line in file.unreadable:
            raise ValueError(
                f"line {line} is changed, and the grammar can't read the code around it"
            )
        around = [one for one in file.definitions if one.start_line <= line <= one.end_line]
        if not around or file.is_import(line, text):
            owners.add(_FILE_ONLY)
            continue
        functions = [one for one in around if one.function_name]  # Several can share a line.
        owners.update(_owner(one.class_name, one.function_name) for one in functions or around[-1:])
    return owners


def _python_owners(tree: ast.Module, side: Side) -> set[Owner]:
    """The owners of this side's changed lines. Blank lines, comments and docstrings have none."""
    owner_of: dict[int, Owner] = {}
    for definition, class_name, function_name in python.walk(tree):
        # A definition's lines start at `def` or `class`, so its decorators are not among them.
        owner_of |= dict.fromkeys(_lines(definition), _owner(class_name, function_name))
    docstrings: set[int] = set()
    strings: set[int] = set()
    for node in _around(tree, set(side.changed)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            owner_of |= dict.fromkeys(_lines(node), _FILE_ONLY)
        elif isinstance(node, python.Function | ast.ClassDef) and _has_docstring(node):
            docstrings |= set(_lines(node.body[0])) - {node.lineno}
        elif isinstance(node, ast.Constant):
            strings.update(_lines(node)[1:])
    text = side.source.removeprefix(b"\xef\xbb\xbf").split(b"\n")

    def is_code(line: int) -> bool:
        if line in docstrings:
            return False
        looks_like_code = text[line - 1].strip()[:1] not in (b"", b"#")
        return looks_like_code or line in strings

    return {owner_of.get(line, _FILE_ONLY) for line in side.changed if is_code(line)}


def _has_docstring(definition: python.Function | ast.ClassDef) -> bool:
    return ast.get_docstring(definition, clean=False) is not None


def _around(tree: ast.AST, lines: set[int]) -> Iterator[ast.AST]:
    """`ast.walk`, without the statements that hold none of the lines: most of a large file."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if not isinstance(node, ast.stmt) or not lines.isdisjoint(_lines(node)):
            yield node
            pending += ast.iter_child_nodes(node)


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)

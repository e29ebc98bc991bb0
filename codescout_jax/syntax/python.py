"""Python's definitions, read with the interpreter's own parser."""

import ast
import gc
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

Function = ast.FunctionDef | ast.AsyncFunctionDef

_PARSING = threading.Lock()  # Warning filters and the collector belong to the whole process.


def parse_python(source: bytes) -> ast.Module:
    """Raises ValueError for what this version of Python can't parse."""
    if re.search(rb"\r(?!\n)", source):
        raise ValueError("a bare carriage return makes Python and git number its lines differently")
    try:
        # The warnings are about escapes in other people's strings.
        with _PARSING, _collector_paused(), warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(str(error).replace("<unknown>, ", "")) from error


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection can let another thread parse meanwhile, which breaks Python before 3.11.8.

    See https://github.com/python/cpython/issues/106905.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def walk(tree: ast.AST) -> Iterator[tuple[Function | ast.ClassDef, str | None, str | None]]:
    """Top-level functions and classes, and their methods, as (node, class name, function name).

    Each class comes before its methods. Those under a top-level `if` or `try` count too.
    """
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
            yield from walk(node)
        elif isinstance(node, Function):
            yield node, None, node.name
        elif isinstance(node, ast.ClassDef):
            yield node, node.name, None
            for member in node.body:
                if isinstance(member, Function):
                    yield member, node.name, member.name


def signature(node: Function | ast.ClassDef) -> str:
    """The header on one line: `def send(self, data)` or `class Session(Base)`."""
    if isinstance(node, Function):
        return f"def {node.name}({ast.unparse(node.args)})"
    bases = ", ".join(ast.unparse(base) for base in node.bases)
    return f"class {node.name}({bases})" if bases else f"class {node.name}"

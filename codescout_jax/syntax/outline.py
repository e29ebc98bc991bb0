"""A file's definitions through tree-sitter, and the parts of it that could not be read."""

import codecs
import importlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from tree_sitter import Language, Node, Parser

from codescout_jax.syntax import c, go, java, javascript, rust
from codescout_jax.syntax.damage import unreadable_lines
from codescout_jax.syntax.languages import parsed_language
from codescout_jax.syntax.nodes import Found, Named, TestCode, lines
from codescout_jax.syntax.preprocessor import without_macros

_WALKS: dict[str, Callable[[Node], Iterator[Found]]] = {
    "Go": go.walk,
    "JavaScript": javascript.walk,
    "TypeScript": javascript.walk,
    "Java": java.walk,
    "Rust": rust.walk,
    "C": c.walk,
    "C++": c.walk,
    "C/C++": c.walk,
}
_IMPORTS = {"use_declaration", "extern_crate_declaration", "preproc_include"}
_ANNOTATIONS = {"decorator", "annotation", "marker_annotation"}
_CPP_ONLY = re.compile(rb"^\s*(class\s+\w|namespace\b|template\s*<)|\w::\w", re.MULTILINE)


@dataclass(frozen=True)
class Definition:
    """A class (no `function_name`), a method (both names) or a function (no `class_name`)."""

    class_name: str | None
    function_name: str | None
    start_line: int
    """From 1. Decorators and annotations lie before it."""
    end_line: int
    signature: str
    """Its header on one line, without the body: `def send(self, data)`."""


@dataclass(frozen=True)
class Outline:
    """What is known of a file's lines."""

    definitions: list[Definition]
    """In the file's order, each class before the methods in it."""
    tests: set[int]
    """The lines of inline tests, which define nothing."""
    unreadable: set[int]
    """The lines whose owner is not known, because the grammar failed there."""
    root: Node

    def is_code(self, line: int, text: bytes) -> bool:
        """False if this line, which reads `text`, holds only comments and space."""
        row = line - 1
        if not text.strip():
            return "string" in self._node_at(row, 0).type
        column = len(text) - len(text.removeprefix(codecs.BOM_UTF8))
        while text[column:].strip():
            column = len(text) - len(text[column:].lstrip())
            comment = _enclosing(self._node_at(row, column), lambda kind: kind.endswith("comment"))
            if comment is None or text.startswith(b"//go:"):  # Go's directives look like comments.
                return True
            last_row, column = comment.end_point
            if last_row > row:
                break
        return False

    def is_import(self, line: int, text: bytes) -> bool:
        """Whether the line is part of an import of a kind that can stand inside a function."""
        node = self._node_at(line - 1, len(text) - len(text.lstrip()))
        return _enclosing(node, _IMPORTS.__contains__) is not None

    def _node_at(self, row: int, column: int) -> Node:
        return self.root.descendant_for_point_range((row, column), (row, column + 1)) or self.root


def outline(path: str, source: bytes) -> Outline:
    """For each parsed language but Python. Raises ValueError if nothing can be read."""
    language = parsed_language(path)
    if language not in _WALKS:
        raise ValueError("there is no grammar for this kind of file")
    if b"\0" in source[:8000]:  # As git decides.
        raise ValueError("it is binary, or in UTF-16")
    readings = []
    for grammar, text, hidden in _attempts(path, language, source):
        parser = Parser(_grammar(grammar))  # A new one, since threads can't share it.
        root = parser.parse(text).root_node
        try:
            found = list(_WALKS[language](root))
        except RecursionError as error:
            raise ValueError("it is nested too deeply") from error
        unreadable = unreadable_lines(root, found, hidden)
        readings.append((unreadable, root, found))
        if not root.has_error and not unreadable:
            break
    # Of equally good readings the last is taken, since the earlier ones had errors.
    unreadable, _, found = min(reversed(readings), key=lambda reading: len(reading[0]))
    named = [_definition(one, source) for one in found if isinstance(one, Named)]
    tests: set[int] = set()
    for one in found:
        if isinstance(one, TestCode):
            tests.update(range(lines(one.first).start, lines(one.last).stop))
    return Outline(
        definitions=[one for one in named if not {one.start_line, one.end_line} <= unreadable],
        tests=tests,
        unreadable=unreadable - tests,
        root=readings[0][1],  # The first reading still has its comments.
    )


def _attempts(path: str, language: str, source: bytes) -> Iterator[tuple[str, bytes, set[int]]]:
    """What to try until one parses cleanly: a grammar, a text, and the lines missing from it."""
    if language == "JavaScript":
        yield "javascript", source, set()
        yield "tsx", source, set()  # Flow's types are nearly TypeScript's.
    elif language == "TypeScript":
        yield "tsx" if path.endswith(".tsx") else "typescript", source, set()
    elif language in ("C", "C++", "C/C++"):
        grammars = {"C": ["c"], "C++": ["cpp"], "C/C++": ["cpp", "c"]}[language]
        if language == "C/C++" and _CPP_ONLY.search(source):
            grammars = ["cpp"]
        for grammar in grammars:
            yield grammar, source, set()
            yield grammar, *without_macros(source)
    else:
        yield language.lower(), source, set()


@cache
def _grammar(name: str) -> Language:
    if name in ("typescript", "tsx"):
        package = importlib.import_module("tree_sitter_typescript")
        return Language(getattr(package, f"language_{name}")())
    return Language(importlib.import_module(f"tree_sitter_{name}").language())


def _definition(found: Named, source: bytes) -> Definition:
    start = _first_token(found.node) or found.node
    end = found.body.start_byte if found.body else found.node.end_byte
    header = source[start.start_byte : end].decode(errors="replace")
    signature = " ".join(header.split()).rstrip(" ;=")
    first_line = lines(start)[0]
    last_line = lines(found.node)[-1]
    return Definition(found.class_name, found.function_name, first_line, last_line, signature)


def _first_token(node: Node) -> Node | None:
    """The first part of a definition that is not an annotation or a comment."""
    for child in node.children:
        if child.type == "modifiers":
            modifier = _first_token(child)
            if modifier:
                return modifier
        elif child.type not in _ANNOTATIONS and not child.type.endswith("comment"):
            return child
    return None


def _enclosing(node: Node | None, wanted: Callable[[str], bool]) -> Node | None:
    while node and not wanted(node.type):
        node = node.parent
    return node

"""C's and C++'s definitions. A namespace adds no name, and a prototype is not a definition."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from codescout_jax.syntax.nodes import Found, Named, Unnamed, children, field, text

_TYPES = {"class_specifier", "struct_specifier", "union_specifier", "enum_specifier"}
_DECLARATIONS = {"declaration", "field_declaration", "type_definition"}
_BLOCKS = {
    "namespace_definition",
    "linkage_specification",
    "declaration_list",
    "preproc_if",
    "preproc_ifdef",
    "preproc_elif",
    "preproc_elifdef",
    "preproc_else",
    "ERROR",
}
_NAMES = {
    "identifier",
    "field_identifier",
    "type_identifier",
    "namespace_identifier",
    "primitive_type",
    "destructor_name",
}
_KEYWORDS = {"if", "for", "while", "switch", "catch", "return", "sizeof", "decltype", "noexcept"}


def walk(root: Node) -> Iterator[Found]:
    """The types, functions and methods of a file."""
    # `a::f` is a function if the file shows that `a` is a namespace, and a method otherwise.
    declared = re.findall(r"\bnamespace\s+([\w:]+)\s*[{;]", text(root))
    namespaces = {"std"} | {part for name in declared for part in name.split("::")}
    for found in _block(root, None):
        if isinstance(found, Named) and found.function_name and found.class_name in namespaces:
            in_class = found.node.parent and found.node.parent.type == "field_declaration_list"
            if not in_class:
                found = Named(None, found.function_name, found.node, found.body)
        yield found


def _block(parent: Node | None, owner: str | None) -> Iterator[Found]:
    for node in children(parent):
        yield from _item(node, node, owner)


def _item(node: Node, whole: Node, owner: str | None) -> Iterator[Found]:
    """`whole` is the node with the `template <…>` before it."""
    if node.type == "function_definition":
        yield _function(node, whole, owner)
    elif node.type in _TYPES:
        yield from _type(node, whole, _names(field(node, "name")))
    elif node.type in _DECLARATIONS:
        kind = field(node, "type")
        if kind and kind.type in _TYPES:
            alias = field(node, "declarator") if node.type == "type_definition" else None
            yield from _type(kind, whole, _names(field(kind, "name") or alias))
    elif node.type in ("template_declaration", "friend_declaration"):
        for child in children(node):
            yield from _item(child, whole, owner)
    elif node.type in _BLOCKS:
        yield from _block(node, owner)
    elif node.type.endswith("_statement") and "{" in text(node):
        yield Unnamed(node)  # Statements stand only in functions, so a header was not understood.


def _type(node: Node, whole: Node, names: list[str]) -> Iterator[Found]:
    body = field(node, "body")
    if body and names:
        yield Named(names[-1], None, whole, body)
        yield from _block(body, names[-1])


def _function(node: Node, whole: Node, owner: str | None) -> Found:
    declarator = field(node, "declarator")
    names = _names(declarator)
    if not names or names[-1] in _KEYWORDS or _is_misread(node):
        return Unnamed(whole)
    if len(names) > 1:
        owner = names[-2]
    return Named(owner, names[-1], whole, field(node, "body"))


def _is_misread(function: Node) -> bool:
    """The grammar takes `class EXPORT A {…}` for a function, and may skip a function's name."""
    skipped = [child for child in function.children if child.is_error]
    if any("(" in text(child) or ";" in text(child) for child in skipped):
        return True
    return "(" not in text(field(function, "declarator"))


def _names(node: Node | None) -> list[str]:
    """The parts of a declarator's name: [A, f] of `*A<T>::f(int)`."""
    if node is None:
        return []
    if node.type in _NAMES:
        return ["".join(text(node).split())] if text(node) else []
    if node.type == "operator_name":
        symbol = "".join(text(node).removeprefix("operator").split())
        return [f"operator {symbol}" if symbol[:1].isalpha() else f"operator{symbol}"]
    if node.type == "operator_cast":
        return [" ".join(text(node).partition("(")[0].split())]
    if node.type == "qualified_identifier":
        return _names(field(node, "scope")) + _names(field(node, "name"))
    inner = field(node, "declarator") or field(node, "name")
    return _names(inner or next(iter(children(node)), None))

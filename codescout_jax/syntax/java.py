"""Java's definitions. A nested type is a class of its own, under its simple name."""

from collections.abc import Iterator

from tree_sitter import Node

from codescout_jax.syntax.nodes import Found, Named, children, field, text

_TYPES = {
    "class_declaration",
    "interface_declaration",
    "enum_declaration",
    "record_declaration",
    "annotation_type_declaration",
}
_METHODS = {
    "method_declaration",
    "constructor_declaration",
    "compact_constructor_declaration",
    "annotation_type_element_declaration",
}


def walk(parent: Node | None, owner: str | None = None) -> Iterator[Found]:
    """The types and methods under this node, which is in the type `owner`."""
    for node in children(parent):
        name = text(field(node, "name"))
        body = field(node, "body")
        if node.type in _TYPES:
            yield Named(name, None, node, body)
            yield from walk(body, name)
        elif node.type in _METHODS:
            yield Named(owner, name, node, body)
        elif node.type == "enum_constant":
            yield from walk(body, owner)
        elif node.type in ("enum_body_declarations", "ERROR"):
            yield from walk(node, owner)

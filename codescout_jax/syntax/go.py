"""Go's definitions. A method belongs to its receiver's type."""

from collections.abc import Iterator

from tree_sitter import Node

from codescout_jax.syntax.nodes import Found, Named, children, field, text


def walk(parent: Node) -> Iterator[Found]:
    """The types, functions and methods under this node."""
    for node in children(parent):
        name = text(field(node, "name"))
        if node.type == "function_declaration":
            yield Named(None, name, node, field(node, "body"))
        elif node.type == "method_declaration":
            yield Named(_receiver(field(node, "receiver")), name, node, field(node, "body"))
        elif node.type in ("type_spec", "type_alias"):
            yield from _type(name, node)
        elif node.type == "var_spec":
            yield from _variable(name, node)
        elif node.type in ("type_declaration", "var_declaration", "var_spec_list", "ERROR"):
            yield from walk(node)


def _receiver(node: Node | None) -> str | None:
    """`T` of `(t *T[K])`."""
    while node and node.type != "type_identifier":
        node = field(node, "type") or next(iter(children(node)), None)
    return text(node) or None


def _type(name: str, spec: Node) -> Iterator[Found]:
    kind = field(spec, "type")
    body = None
    if kind and kind.type in ("struct_type", "interface_type"):
        body = kind.child(1)
    yield Named(name, None, _with_keyword(spec), body)
    for member in children(kind):
        if member.type == "method_elem":
            yield Named(name, text(field(member, "name")), member, None)


def _variable(name: str, spec: Node) -> Iterator[Found]:
    values = children(field(spec, "value"))
    if len(values) == 1 and values[0].type == "func_literal":
        yield Named(None, name, _with_keyword(spec), field(values[0], "body"))


def _with_keyword(spec: Node) -> Node:
    """The whole declaration, unless it is a group in parentheses."""
    before = spec.prev_sibling
    if spec.parent and before and before.type in ("type", "var"):
        return spec.parent
    return spec

"""Rust's definitions. An `impl` block belongs to its type, and a `mod` block adds no name."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from codescout_jax.syntax.nodes import Found, Named, TestCode, children, field, text

_TYPES = {"struct_item", "enum_item", "union_item", "trait_item", "type_item"}
# `#[test]`, `#[tokio::test]`, `#[cfg(test)]`, `#[cfg(all(unix, test))]`; not `not(…)` or `any(…)`.
_TEST_ONLY = re.compile(
    r"""\#!?\[(
        (\w+::)*(test|rstest|bench)[(\]]
        | cfg\(test\)
        | cfg\(all\((([^()]|\([^()]*\))*,)?test[,)]
    )""",
    re.VERBOSE,
)


def walk(parent: Node | None, owner: str | None = None) -> Iterator[Found]:
    """The items under this node, which is in the `impl` or trait `owner`."""
    attributes: list[Node] = []
    for node in children(parent):
        if parent and node.type == "inner_attribute_item" and _marks_test(node):
            yield TestCode(parent, parent)
            return
        if node.type == "attribute_item":
            attributes.append(node)
            continue
        if any(_marks_test(attribute) for attribute in attributes):
            yield TestCode(attributes[0], node)
        else:
            yield from _item(node, owner)
        attributes = []


def _item(node: Node, owner: str | None) -> Iterator[Found]:
    name = text(field(node, "name"))
    body = field(node, "body")
    if node.type in ("function_item", "function_signature_item"):
        yield Named(owner, name, node, body)
    elif node.type == "macro_definition":
        yield Named(owner, name, node, node.child(2))
    elif node.type in _TYPES and owner is None:  # In an `impl`, `type A = B` is a member.
        yield Named(name, None, node, body)
        if node.type == "trait_item":
            yield from walk(body, name)
    elif node.type == "impl_item":
        name = _type_name(field(node, "type")) or _type_name(field(node, "trait"))
        yield Named(name, None, node, body)
        yield from walk(body, name)
    elif node.type in ("mod_item", "foreign_mod_item"):
        yield from walk(body)
    elif node.type == "ERROR":
        yield from walk(node, owner)


def _type_name(node: Node | None) -> str:
    """`T` of `&'a mut path::T<K>`. Empty for a type with no name, such as a tuple."""
    while node and node.type not in ("type_identifier", "primitive_type"):
        inner = (field(node, role) for role in ("name", "type", "trait", "element"))
        node = next(filter(None, inner), None)
    return text(node)


def _marks_test(attribute: Node) -> bool:
    return bool(_TEST_ONLY.match("".join(text(attribute).split())))

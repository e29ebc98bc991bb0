"""What the walk of each language yields, and what the walks share."""

from dataclasses import dataclass

from tree_sitter import Node


@dataclass(frozen=True)
class Named:
    """A class (no `function_name`), a method or a function in a syntax tree."""

    class_name: str | None
    function_name: str | None
    node: Node
    """All of it, with `export` or `template <…>`."""
    body: Node | None
    """Where its signature ends. None if it is all signature."""


@dataclass(frozen=True)
class TestCode:
    """Tests that stand in the file whose code they test."""

    first: Node
    last: Node


@dataclass(frozen=True)
class Unnamed:
    """Code that the grammar took for something else, so that its owner is not known."""

    node: Node


Found = Named | TestCode | Unnamed


def text(node: Node | None) -> str:
    """The node's source; empty for no node."""
    return (node.text or b"").decode(errors="replace") if node else ""


def field(node: Node | None, name: str) -> Node | None:
    """The child that has this role in the grammar, such as `name` or `body`."""
    return node.child_by_field_name(name) if node else None


def children(node: Node | None) -> list[Node]:
    """The node's children, without punctuation and comments."""
    if node is None:
        return []
    return [child for child in node.named_children if not child.type.endswith("comment")]


def lines(node: Node) -> range:
    """The node's line numbers, from 1."""
    first, _ = node.start_point
    last, column = node.end_point
    if column == 0 and last > first:  # It ends with its newline.
        last -= 1
    return range(first + 1, last + 2)

"""Which lines a parse error puts in doubt.

tree-sitter recovers from an error by skipping or inventing tokens. Inside a function that does no
harm, as long as the function still ends at the brace that closes it. So braces are paired a second
time, by counting, and the tree is believed where the two agree.
"""

import re
from collections.abc import Iterator

from tree_sitter import Node

from codescout_jax.syntax.nodes import Found, Named, Unnamed, lines, text


def unreadable_lines(root: Node, found: list[Found], hidden: set[int]) -> set[int]:
    """The lines for which the tree might name the wrong owner. The parser did not see `hidden`."""
    doubtful = {line for one in found if isinstance(one, Unnamed) for line in lines(one.node)}
    functions = [one for one in found if isinstance(one, Named) and one.function_name]
    if hidden:
        doubtful |= hidden.difference(*(lines(one.node) for one in functions))
    if not root.has_error:
        return doubtful
    suspects = list(_suspects(root))
    mispaired = list(_mispaired(suspects))
    bodies = [one.body for one in functions if one.body and one.body.has_error]
    starts = {start for start, _, _ in mispaired}
    sound = [body for body in bodies if body.start_byte not in starts]

    def is_harmless(start: int, end: int) -> bool:
        return any(body.start_byte < start and end < body.end_byte for body in sound)

    for start, end, span in mispaired:
        if not is_harmless(start, end):
            doubtful.update(span)
    skipped: set[int] = set()
    for node, parent in suspects:
        if not node.is_error or _is_plain_declaration(parent):
            continue
        if not is_harmless(node.start_byte, node.end_byte):
            skipped.update(lines(node))
            following = node.next_sibling  # Perhaps the body that goes with a skipped header.
            if following and text(following).startswith("{"):
                skipped.update(lines(following))
    for one in found:
        if isinstance(one, Named) and (one.function_name or not one.node.has_error):
            skipped.difference_update(lines(one.node))
    for one in functions:  # One that starts in doubt may have the wrong name.
        if lines(one.node)[0] in doubtful:
            doubtful.update(lines(one.node))
    return doubtful | skipped


def _is_plain_declaration(node: Node) -> bool:
    """A C prototype or variable: whatever was skipped in it, no function hides there."""
    is_declaration = node.type in ("declaration", "field_declaration", "type_definition")
    return is_declaration and not re.search(r"\)[^=;]*\{", text(node))


def _suspects(root: Node) -> Iterator[tuple[Node, Node]]:
    """Each child of a node that holds an error, with its parent, in the file's order."""
    pending = [(root, root)]
    while pending:
        node, parent = pending.pop()
        yield node, parent
        if node.has_error:
            pending += [(child, node) for child in reversed(node.children)]


def _mispaired(suspects: list[tuple[Node, Node]]) -> Iterator[tuple[int, int, range]]:
    """The first byte, last byte and lines of each block that the tree delimits wrongly."""
    root = suspects[0][0]
    opened = []
    for node, parent in suspects:
        if node.is_missing:
            continue
        if node.type in ("{", "${"):
            opened.append((node, parent))
        elif node.type == "}" and opened:
            brace, block = opened.pop()
            if block != parent or block.is_error:
                stop = max(_derailed_until(block, brace), _derailed_until(parent, node))
                span = range(_header(brace, block), stop)
                yield brace.start_byte, node.end_byte, span
    for brace, block in opened:
        yield brace.start_byte, root.end_byte, range(_header(brace, block), lines(root).stop)


def _derailed_until(block: Node, brace: Node) -> int:
    """The line after the construct that holds this brace. After an error it may run far on."""
    if block.is_error and block.parent and block.parent.parent:
        block = block.parent
    return lines(brace if block.is_error or block.parent is None else block).stop


def _header(brace: Node, block: Node) -> int:
    """The first line of what the brace belongs to."""
    if block.is_error or block.parent is None or block.parent.parent is None:
        return lines(brace)[0]
    return lines(brace if block.parent.is_error else block.parent)[0]

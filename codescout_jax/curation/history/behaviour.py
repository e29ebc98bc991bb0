"""Whether a change can alter what a program does."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from pygments.lexers import find_lexer_class_for_filename
from pygments.token import Comment, String
from tree_sitter import Node

from codescout_jax.curation.history.python_changes import Difference, python_difference
from codescout_jax.syntax.languages import parsed_language
from codescout_jax.syntax.outline import outline
from codescout_jax.tasks.patches import UnusablePatchError

_TYPESCRIPT_TYPES = frozenset(
    {
        "type_annotation",
        "type_arguments",
        "type_parameters",
        "type_predicate_annotation",
        "type_alias_declaration",
        "interface_declaration",
        "function_signature",
    },
)
_TYPESCRIPT_CASTS = ("as_expression", "satisfies_expression", "non_null_expression")


def idle_change(files: Iterable[tuple[str, bytes, bytes]]) -> str | None:
    """Why the change of these (path, before, after) alters no behaviour, or None if it may."""
    found = set()
    for path, before, after in files:
        try:
            found.add(_difference(path, before, after))
        except RecursionError as error:
            raise UnusablePatchError("a patched file is nested too deeply", path) from error
        if "code" in found:
            return None
    if "typing" in found:
        return "it changes only typing or unused imports"
    return "it changes only comments, docstrings or formatting"


def _difference(path: str, before: bytes, after: bytes) -> Difference:
    language = parsed_language(path)
    if language == "Python":
        return python_difference(path, before, after)
    if language is None:
        return "prose" if _lexed(path, before) == _lexed(path, after) else "code"
    old = outline(path, before).root
    new = outline(path, after).root
    if _leaves(old) == _leaves(new):
        return "prose"
    if language == "TypeScript" and _leaves(old, types=False) == _leaves(new, types=False):
        return "typing"
    return "code"


def _leaves(root: Node, types: bool = True) -> list[bytes]:
    """The tokens without comments. `types=False` also leaves out what TypeScript erases."""
    tokens = []
    pending = [root]
    while pending:
        node = pending.pop()
        if node.type.endswith("comment"):
            if (node.text or b"").startswith(b"//go:"):  # Go's directives look like comments.
                tokens.append(node.text or b"")
        elif not types and _is_erased(node):
            continue
        elif not types and node.type in _TYPESCRIPT_CASTS:
            pending.append(node.children[0])
        elif not node.children or "string" in node.type:
            tokens.append(node.text or b"")
        else:
            pending += node.children
    return tokens


def _is_erased(node: Node) -> bool:
    if node.type in ("import_statement", "export_statement"):
        return node.children[1].type == "type" or node.children[1].type in _TYPESCRIPT_TYPES
    return node.type in _TYPESCRIPT_TYPES


def _lexed(path: str, source: bytes) -> list[str]:
    """The tokens without comments, in a language that we have no grammar for."""
    text = source.decode(errors="replace")
    lexer = find_lexer_class_for_filename(PurePosixPath(path).name)
    if lexer is None:  # Its comments can't be told from its code, so only spacing is left out.
        return text.split()
    tokens: list[str] = []
    for kind, value in lexer().get_tokens(text):
        is_directive = kind in Comment.Preproc or kind in Comment.PreprocFile
        if kind in String.Doc or (kind in Comment and not is_directive):
            continue
        tokens += [value] if kind in String else value.split()
    return tokens

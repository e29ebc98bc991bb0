"""The classes and functions of a source file, named as labels name them."""

from codescout_jax.syntax import python
from codescout_jax.syntax.languages import parsed_language
from codescout_jax.syntax.outline import Definition, outline

__all__ = ["Definition", "definitions"]


def definitions(path: str, source: bytes) -> list[Definition]:
    """In the file's order, each class before the methods in it. A name can repeat, as overloads do.

    Raises ValueError for a file that can't be parsed. Outside Python a syntax error costs only the
    definitions that it touches; `outline` tells which lines those are.
    """
    if parsed_language(path) == "Python":
        return _python_definitions(source)
    found = outline(path, source)
    if found.unreadable and not found.definitions:
        raise ValueError(f"invalid syntax (line {min(found.unreadable)})")
    return found.definitions


def _python_definitions(source: bytes) -> list[Definition]:
    found = []
    for node, class_name, function_name in python.walk(python.parse_python(source)):
        try:
            signature = python.signature(node)
        except RecursionError as error:
            raise ValueError(f"line {node.lineno} is nested too deeply") from error
        end = node.end_lineno or node.lineno
        found.append(Definition(class_name, function_name, node.lineno, end, signature))
    return found

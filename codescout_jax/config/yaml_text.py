"""YAML, read by the type of the setting that each value is for.

Plain YAML takes `run_dir: 2026-12-26` for a date, and `revision: 1234567` for a number.
"""

import re
import types
from pathlib import Path
from typing import IO, Annotated, Any, Literal, Union, get_args, get_origin

import yaml

from codescout_jax.config.base import sections

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads `1e-6` as a number, as YAML 1.2 does, and refuses a key given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                problem = f"'{key.value}' is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789"
)


def parse(text: str | IO[bytes], annotation: Any) -> Any:
    """The value of a setting of type `annotation`. Raises yaml.YAMLError."""
    loader = _Loader(text)
    node = loader.get_single_node()
    if node is None:
        return None
    _keep_text(node, annotation)
    return loader.construct_document(node)


def parse_override(text: str, annotation: Any) -> Any:
    """As `parse`. But a setting that can only be text takes any, such as `a: b` or `[draft]`."""
    only_text = set(_choices(annotation)) <= {str, Path, types.NoneType}
    is_quoted = text[:1] in "'\"" and text[:1] == text[-1:]
    if only_text and not is_quoted and text not in ("null", "~"):
        return text
    return parse(text, annotation)


def type_of(annotation: Any, part: str) -> Any:
    """The type of what a setting holds under a key or an index. `Any` if that is not declared."""
    for choice in _choices(annotation):
        if get_origin(choice) is tuple and part.isdecimal():
            return get_args(choice)[0]
    fields = [own.model_fields[part] for own in sections(annotation) if part in own.model_fields]
    return fields[0].annotation if fields else Any


def _keep_text(node: yaml.Node, annotation: Any) -> None:
    if annotation is Any:
        return
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _keep_text(value, type_of(annotation, str(key.value)))
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            _keep_text(value, type_of(annotation, "0"))
    elif node.tag != f"{_TAG}null" and {str, Path}.intersection(_choices(annotation)):
        node.tag = f"{_TAG}str"


def _choices(annotation: Any) -> list[Any]:
    """The members of a union, without their annotations."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _choices(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [choice for member in get_args(annotation) for choice in _choices(member)]
    return [Literal if origin is Literal else annotation]

"""Give a value that was written as plain text the type that its tool's JSON Schema names.

A client's schema may hold anything, so each level is checked before it is used.
"""

import ast
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# By how a type's name begins, because schemas in the wild also say `int32`, `bool` or `list[str]`.
_TYPES_BY_PREFIX: dict[type, tuple[str, ...]] = {
    type(None): ("null", "none"),
    bool: ("bool",),
    int: ("int", "uint", "long", "short"),
    float: ("num", "float", "double", "decimal"),
    list: ("arr", "list", "tuple", "set"),
    dict: ("obj", "dict", "map"),
}
_NULL_WORDS = ("null", "None")


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not JSON")
    return number


STRICT_JSON = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)
"""Refuses NaN and infinity, which no client could be sent."""


def declared_keys(parameters: Any) -> set[str]:
    """The names of a function's parameters."""
    return {key for part in _parts([parameters], parameters) for key in _properties(part)}


def typed(text: str, key: str, parameters: Any) -> Any:
    """The value of parameter `key`. Text that fits none of its types is left for the tool to judge.

    Where text fits several, null, an array or an object wins, and then the first type listed.
    """
    tops = _parts([parameters], parameters)
    schemas = [_properties(top)[key] for top in tops if key in _properties(top)]
    parts = _parts(schemas or [top.get("additionalProperties") for top in tops], parameters)
    if any(text in _choices(part) for part in parts):
        return text
    types = [type_ for part in parts for type_ in _types(part)]
    if set(types) <= {str}:
        return text
    if text.strip() in _NULL_WORDS:
        return text if str in types and type(None) not in types else None
    if str not in types:
        return _first_fit(text, [*types, type(None)], _READERS)
    if text.lstrip().startswith(("[", "{")):
        return _first_fit(text, [type_ for type_ in types if type_ in (list, dict)], _READERS)
    # Text would do too, so only an exact spelling counts: `007` and `1_000` stay text.
    scalars = [type_ for type_ in types[: types.index(str)] if type_ in (bool, int, float)]
    return _first_fit(text, scalars, [_read_any_case])


def _first_fit(text: str, types: Sequence[type], readers: Sequence[Callable[[str], Any]]) -> Any:
    for read in readers:
        try:
            value = read(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if type(value) in types or (type(value) is int and float in types):
            return value
        if type(value) is float and value.is_integer() and int in types:
            return int(value)
    return text


def _read_any_case(text: str) -> Any:
    is_word = text.lower() in ("true", "false", "null")
    return STRICT_JSON.decode(text.lower() if is_word else text)


def _read_python_literal(text: str) -> Any:
    """Going through JSON refuses what JSON can't hold, such as a set."""
    return STRICT_JSON.decode(json.dumps(ast.literal_eval(text)))


# Qwen3-Coder's template writes values with Python's str(), so models produce both spellings.
_READERS: tuple[Callable[[str], Any], ...] = (_read_any_case, _read_python_literal, int)


def _parts(schemas: list[Any], root: Any) -> list[Schema]:
    """These schemas and all that they refer to or combine, in the order written, once each."""
    found: dict[int, Schema] = {}
    pending = schemas[::-1]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        inner = [_referred_to(schema.get("$ref"), root)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            inner += _as_list(schema.get(keyword))
        pending += reversed(inner)
    return list(found.values())


def _referred_to(reference: Any, root: Any) -> Any:
    """Only a pointer into the same schema is followed. Nothing is fetched."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    place = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(place, list):
            place = {str(index): item for index, item in enumerate(place)}
        if not isinstance(place, dict):
            return None
        place = place.get(step.replace("~1", "/").replace("~0", "~"))
    return place


def _types(schema: Schema) -> Iterator[type]:
    """The types that one level of a schema allows. A choice of words allows no other text."""
    choices = _choices(schema)
    names = [str(name).lower() for name in _as_list(schema.get("type"))]
    for name in names:
        fitting = (type_ for type_, starts in _TYPES_BY_PREFIX.items() if name.startswith(starts))
        type_ = next(fitting, str)
        if type_ is not str or not choices:
            yield type_
    yield from (type(choice) for choice in choices if not isinstance(choice, str))
    if schema.get("nullable") is True:  # OpenAPI's spelling.
        yield type(None)
    if not names and "properties" in schema:
        yield dict
    if not names and ("items" in schema or "prefixItems" in schema):
        yield list


def _choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]

import json
import random
from enum import IntEnum
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from codescout_jax.chat.schemas import typed

DEFINITIONS = {
    "Count": {"type": "integer"},
    "a/b": {"anyOf": [{"type": "boolean"}]},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "array"}]},
}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, " 7 ", " 7 "),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["None", None]}, "None", "None"),
        ({"type": "integer"}, "null", None),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "7.0", 7),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "boolean"}, "yes", "yes"),
        ({"type": "int64"}, "7", 7),
        ({"type": "str"}, "7", "7"),
        ({"type": ["integer", "string"]}, "7", 7),
        ({"type": ["integer", "string"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "7", "7"),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": ["string", "array"]}, "[a-z]", "[a-z]"),
        ({"anyOf": [{"type": "string", "const": "all"}, {"type": "integer"}]}, "7", 7),
        ({"allOf": [{"$ref": "#/$defs/Count"}]}, "7", 7),
        ({"$ref": "#/$defs/a~1b/anyOf/0"}, "True", True),
        ({"$ref": "#/$defs/Loop"}, "[1]", [1]),
        ({"$ref": "#/$defs/Absent"}, "7", "7"),
        ({"items": {}}, "[None]", [None]),
        ({}, "7", "7"),
    ],
)
def test_a_value_gets_its_schemas_type(schema, text, value):
    read = typed(text, "key", {"properties": {"key": schema}, "$defs": DEFINITIONS})
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/definitions/A", "definitions": {"A": {"properties": {"n": {"enum": [7]}}}}},
        {"oneOf": [{"properties": {}}, {"properties": {"n": {"type": "integer"}}}]},
        {"properties": None, "additionalProperties": {"type": "integer"}},
    ],
)
def test_parameters_may_be_declared_at_a_remove(parameters):
    assert typed("7", "n", parameters) == 7


class Level(IntEnum):
    LOW = 1
    HIGH = 2


class Window(BaseModel):
    start: int
    open: bool | None


class Arguments(BaseModel):
    text: str
    level: Level | None
    limit: Literal["all"] | int
    window: Window | None
    paths: Literal["*"] | list[str]
    flag: bool | int


@pytest.mark.parametrize("seed", range(20))
def test_what_pydantic_declares_comes_back_in_either_spelling(seed):
    pick = random.Random(seed).choice
    spell = pick([str, json.dumps])
    arguments = Arguments(
        text=pick(["", "null", "[1]", "7"]),
        level=pick([Level.LOW, Level.HIGH, None]),
        limit=pick(["all", -seed]),
        window=pick([None, Window(start=seed, open=pick([True, None]))]),
        paths=pick(["*", [], ["it's", '"é"']]),
        flag=pick([False, 0, 1, True]),
    )
    schema = Arguments.model_json_schema()
    for key, value in arguments.model_dump(mode="json").items():
        text = value if isinstance(value, str) else spell(value)
        assert repr(typed(text, key, schema)) == repr(value)


KEYWORDS = ["type", "$ref", "anyOf", "enum", "const", "properties", "additionalProperties", "n"]
NONSENSE = st.recursive(
    st.sampled_from([None, True, 1, "#", "#/anyOf/0", "#/type/x", "integer"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=8,
)


@given(NONSENSE)
def test_no_schema_makes_it_raise(schema):
    assert typed("7", "n", schema) in (7, "7")
    assert typed("7", "n", {"properties": {"n": schema}}) in (7, "7")

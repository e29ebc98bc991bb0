"""Predictions made anywhere: as the finish tool takes them, or in LocAgent's form."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import ConfigDict, Field, StrictStr, ValidationError, model_validator

from codescout_jax.envs.localization.answers import Location, to_levels
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.fields import respelled, unread_names
from codescout_jax.tasks.read import Nested, RowModel, explain, is_code_name
from codescout_jax.tasks.rows import Row, read_rows
from codescout_jax.tasks.task import Locations

logger = logging.getLogger(__name__)

_Names = Annotated[list[StrictStr] | None, Nested]
_STRAY_SPACE = re.compile(r"^ | $| [:.]|[:.] ")
_LIST_SPELLINGS = {"found_functions": "found_entities", "found_classes": "found_modules"}
_NAME_SPELLINGS = {
    **dict.fromkeys(("class", "className"), "class_name"),
    **dict.fromkeys(("function", "functionName", "method", "method_name"), "function_name"),
}


class _Location(Location):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, values: Any) -> Any:
        return respelled(values, _NAME_SPELLINGS)


class _LocationRow(RowModel):
    model_config = ConfigDict(extra="allow")

    instance_id: str = Field(min_length=1)
    locations: Annotated[list[_Location] | None, Nested] = None
    found_files: _Names = None
    found_modules: _Names = None
    found_entities: _Names = None

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, values: Any) -> Any:
        return respelled(values, _LIST_SPELLINGS)


@dataclass
class Predictions:
    """The answers in a file of predictions."""

    answers: dict[str, Locations] = field(default_factory=dict)
    """By instance id."""
    repeated: list[str] = field(default_factory=list)
    """Ids with more than one row. The first counts."""


def read_predictions(source: str) -> Predictions:
    """Read a file, folder or hub data set of predictions. One with no rows is an error.

    A warning counts the rows that hold something which can't score because of how it is written.
    """
    answers: dict[str, Locations] = {}
    repeated = set()
    doubtful: dict[str, list[str]] = defaultdict(list)
    for row in read_rows(source):
        fields = _parse(row)
        instance_id = fields.instance_id.strip()
        if instance_id in answers:
            repeated.add(instance_id)
            continue
        answers[instance_id] = _answer(fields, row)
        for doubt in dict.fromkeys(_doubts(fields, answers[instance_id])):
            doubtful[doubt].append(row.place)
    if not answers:
        raise CodeScoutError(f"{source} holds no predictions.")
    for doubt, places in doubtful.items():
        logger.warning("%d prediction(s) have %s (first: %s).", len(places), doubt, places[0])
    return Predictions(answers, sorted(repeated))


def _parse(row: Row) -> _LocationRow:
    try:
        fields = _LocationRow.model_validate(row.values)
    except ValidationError as error:
        raise row.error(explain(error)) from error
    if fields.model_fields_set & _LocationRow.model_fields.keys() == {"instance_id"}:
        raise row.error(
            "a prediction needs `locations`, or `found_files`, `found_modules` and "
            f"`found_entities` (found: {', '.join(row.values)})."
        )
    return fields


def _answer(fields: _LocationRow, row: Row) -> Locations:
    levels = (fields.found_files, fields.found_modules, fields.found_entities)
    found = [frozenset(names or ()) for names in levels]
    if fields.locations and any(found):
        raise row.error("it has both `locations` and `found_*` lists. Keep one form.")
    return to_levels(fields.locations) if fields.locations else Locations(*found)


def _doubts(fields: _LocationRow, answer: Locations) -> Iterator[str]:
    for name in unread_names(fields.model_extra or {}):
        yield (
            f"{name!r:.40}, which is not read. "
            "The lists are `found_files`, `found_modules` and `found_entities`"
        )
    for location in fields.locations or ():
        extra = location.model_extra or {}
        unread = ["name"] if extra.get("name") else unread_names(extra)
        for name in unread:
            yield (
                f"a location with {name!r:.40}, which is not read. "
                "Its fields are `file`, `class_name` and `function_name`"
            )
    if fields.locations and not answer.files:
        yield "an empty file name, which voids the whole answer"
    if any(path.startswith(("./", "/")) or "\\" in path for path in answer.files):
        yield "a path that matches no label. Write it from the repository's root, as `src/a.py`"
    for name in answer.files | answer.modules | answer.functions:
        if _STRAY_SPACE.search(name) or not name.isprintable():
            yield "a stray space or control character in a name, which must match exactly"
    if not all(map(is_code_name, answer.modules | answer.functions)):
        yield "a name that matches no label. Write it as `src/a.py:Class.method`"

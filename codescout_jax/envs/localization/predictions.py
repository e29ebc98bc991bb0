"""Predictions made anywhere: as the finish tool takes them, or in LocAgent's form."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, ValidationError

from codescout_jax.envs.localization.answers import Location, to_levels
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.read import Nested, RowModel, explain
from codescout_jax.tasks.rows import Row, read_rows
from codescout_jax.tasks.task import Locations

_Names = Annotated[list[str] | None, Nested]


class _LocationRow(RowModel):
    instance_id: str = Field(min_length=1)
    locations: Annotated[list[Location] | None, Nested] = None
    found_files: _Names = None
    found_modules: _Names = None
    found_entities: _Names = None


@dataclass
class Predictions:
    """The answers in a file of predictions."""

    answers: dict[str, Locations] = field(default_factory=dict)
    """By instance id."""
    repeated: list[str] = field(default_factory=list)
    """Ids with more than one row. The first counts."""


def read_predictions(source: str) -> Predictions:
    """Read a file, folder or hub data set of predictions. One with no rows is an error."""
    answers: dict[str, Locations] = {}
    repeated = set()
    for row in read_rows(source):
        instance_id, answer = _parse(row)
        if instance_id in answers:
            repeated.add(instance_id)
        answers.setdefault(instance_id, answer)
    if not answers:
        raise CodeScoutError(f"{source} holds no predictions.")
    return Predictions(answers, sorted(repeated))


def _parse(row: Row) -> tuple[str, Locations]:
    try:
        fields = _LocationRow.model_validate(row.values)
    except ValidationError as error:
        raise row.error(explain(error)) from error
    if fields.model_fields_set == {"instance_id"}:
        raise row.error(
            "a prediction needs `locations`, or `found_files`, `found_modules` and "
            f"`found_entities` (found: {', '.join(row.values)})."
        )
    levels = (fields.found_files, fields.found_modules, fields.found_entities)
    found = [frozenset(names or ()) for names in levels]
    if fields.locations and any(found):
        raise row.error("it has both `locations` and `found_*` lists. Keep one form.")
    answer = to_levels(fields.locations) if fields.locations else Locations(*found)
    return fields.instance_id.strip(), answer

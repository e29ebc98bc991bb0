"""Rows in CodeScout's schema become tasks."""

import json
import logging
from collections import defaultdict
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from codescout_jax.config.base import suggest
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.rows import Row, read_rows
from codescout_jax.tasks.task import Locations, Task

logger = logging.getLogger(__name__)

MAX_ISSUE_CHARS = 10_000_000


def _decode_nested(value: Any) -> Any:
    """Tables that can't nest keep a list as JSON text."""
    return json.loads(value) if isinstance(value, str) else value


Nested = BeforeValidator(_decode_nested)


class RowModel(BaseModel):
    """The columns that we read from a row. Others are left alone."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Changes(BaseModel):
    # A misspelt list would silently leave the task without gold.
    model_config = ConfigDict(extra="forbid")

    edited_modules: list[str] | None = None
    edited_entities: list[str] | None = None
    added_modules: Any = None
    added_entities: Any = None


class _FileChange(BaseModel):
    file: str = Field(min_length=1)
    changes: _Changes | None = None


class _TaskRow(RowModel):
    instance_id: str = Field(min_length=1)
    problem_statement: str | None = Field(None, max_length=MAX_ISSUE_CHARS)
    repo: str | None = None
    base_commit: str | None = None
    patch: str | None = None
    use_patch: bool | None = None
    file_changes: Annotated[list[_FileChange] | None, Nested] = None


def read_tasks(source: str, *, need_issue: bool = True) -> list[Task]:
    """The tasks of a file, folder or hub data set (see `read_rows`), in their order.

    Rows with a repeated id are dropped, and so are rows without an issue if `need_issue`.
    A warning counts them.
    """
    tasks: dict[str, Task] = {}
    dropped: dict[str, list[str]] = defaultdict(list)
    for row in read_rows(source):
        task = parse_task(row)
        if need_issue and not task.problem_statement.strip():
            dropped["an empty or missing problem_statement"].append(row.place)
        elif task.instance_id in tasks:
            dropped["the instance_id of an earlier row"].append(row.place)
        else:
            tasks[task.instance_id] = task
    notes = [
        f"Dropped {len(places)} row(s) with {reason} (first: {places[0]})."
        for reason, places in dropped.items()
    ]
    if not tasks:
        raise CodeScoutError(" ".join([f"{source} holds no tasks.", *notes]))
    for note in notes:
        logger.warning(note)
    return list(tasks.values())


def parse_task(row: Row) -> Task:
    """Check a row's columns. Without `use_patch`, only a SWE-smith patch is taken to be the bug."""
    try:
        fields = _TaskRow.model_validate(row.values)
    except ValidationError as error:
        raise row.error(explain(error)) from error
    repo = (fields.repo or "").strip()
    return Task(
        instance_id=fields.instance_id.strip(),
        problem_statement=fields.problem_statement or "",
        repo=repo,
        base_commit=(fields.base_commit or "").strip() or None,
        patch=fields.patch or "",
        use_patch=repo.startswith("swesmith/") if fields.use_patch is None else fields.use_patch,
        gold=None if fields.file_changes is None else _gold(fields.file_changes),
        row=row.values,
    )


def explain(error: ValidationError) -> str:
    """The first problem with a JSON value, in one line."""
    problem = error.errors()[0]
    where = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        present = [str(key) for key in problem["input"]]
        found = f" (found: {', '.join(present[:12])})" if present else ""
        return f"'{where}' is missing{found}."
    if problem["type"] == "extra_forbidden":
        hint = suggest(str(problem["loc"][-1]), list(_Changes.model_fields))
        return f"'{where}' is unknown; {hint}"
    message = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    return f"'{where}': {message}, got {ascii(problem['input'])[:60]}."


def _gold(file_changes: list[_FileChange]) -> Locations:
    changes = [item.changes for item in file_changes if item.changes]
    return Locations(
        files=frozenset(item.file for item in file_changes),
        modules=frozenset(name for change in changes for name in change.edited_modules or ()),
        functions=frozenset(name for change in changes for name in change.edited_entities or ()),
    )

"""Rows in CodeScout's schema become tasks."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from codescout_jax.config.base import suggest
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.fields import decode_nested, is_nan, unread_names, without_nan
from codescout_jax.tasks.harbor import harbor_rows
from codescout_jax.tasks.published import commit_holds_the_bug
from codescout_jax.tasks.rows import Row, read_rows
from codescout_jax.tasks.task import Locations, Task

logger = logging.getLogger(__name__)

MAX_ISSUE_CHARS = 10_000_000

Nested = BeforeValidator(decode_nested)


class RowModel(BaseModel):
    """The columns that we read from a row. Others are left alone."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _missing_values(cls, values: Any) -> Any:
        return without_nan(values)


class _Changes(RowModel):
    # A misspelt list would silently leave the task without gold.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=False)

    edited_modules: list[str] | None = None
    edited_entities: list[str] | None = None
    added_modules: Any = None
    added_entities: Any = None


class _FileChange(_Changes):
    """The lists stand under `changes`, or beside `file`."""

    model_config = ConfigDict(extra="allow")

    file: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    changes: Annotated[_Changes | None, Nested] = None

    def names(self, level: str) -> set[str]:
        """One of the lists, from both places. A name without a path is in this file."""
        given = [*(getattr(self, level) or ()), *(getattr(self.changes, level, None) or ())]
        names = filter(None, map(str.strip, given))
        return {name if ":" in name else f"{self.file}:{name}" for name in names}


class _TaskRow(RowModel):
    instance_id: str = Field(min_length=1)
    problem_statement: str | None = Field(None, max_length=MAX_ISSUE_CHARS)
    repo: str | None = None
    base_commit: str | None = None
    patch: str | None = None
    use_patch: bool | None = None
    file_changes: Annotated[list[_FileChange] | None, Nested] = None


COLUMNS = (*_TaskRow.model_fields, "FAIL_TO_PASS", "PASS_TO_PASS", "test_patch", "image_name")
"""Those that mean something to us. The others are the user's own."""


def read_tasks(source: str, *, need_issue: bool = True) -> list[Task]:
    """The tasks of a file, folder or hub data set (see `read_rows`), or of Harbor's folders.

    Rows with a repeated id are dropped, and so are rows without an issue if `need_issue`.
    A warning counts them.
    """
    return list(stream_tasks(source, need_issue=need_issue))


def stream_tasks(source: str, *, need_issue: bool = True, warn: bool = True) -> Iterator[Task]:
    """As `read_tasks`, for a set that may not fit in memory."""
    ids: set[str] = set()
    dropped: dict[str, list[str]] = defaultdict(list)
    for row in harbor_rows(source) or read_rows(source):
        task = parse_task(row)
        if need_issue and not task.problem_statement.strip():
            dropped["an empty or missing problem_statement"].append(row.place)
        elif task.instance_id in ids:
            dropped["the instance_id of an earlier row"].append(row.place)
        else:
            ids.add(task.instance_id)
            yield task
    notes = [
        f"Dropped {len(places)} row(s) with {reason} (first: {places[0]})."
        for reason, places in dropped.items()
    ]
    if not ids:
        raise CodeScoutError(" ".join([f"{source} holds no tasks.", *notes]))
    for note in notes if warn else ():
        logger.warning(note)


def parse_task(row: Row) -> Task:
    """Check a row's columns. Without `use_patch`, only a SWE-smith patch is taken to be the bug."""
    try:
        fields = _TaskRow.model_validate(row.values)
    except ValidationError as error:
        raise row.error(explain(error)) from error
    repo = (fields.repo or "").strip()
    commit = (fields.base_commit or "").strip() or None
    nan_columns = frozenset(name for name in COLUMNS if is_nan(row.values.get(name)))
    return Task(
        instance_id=fields.instance_id.strip(),
        problem_statement=fields.problem_statement or "",
        repo=repo,
        base_commit=None if commit_holds_the_bug(row.values) else commit,
        patch=fields.patch or "",
        use_patch=repo.startswith("swesmith/") if fields.use_patch is None else fields.use_patch,
        gold=None if fields.file_changes is None else _gold(fields.file_changes, row),
        row=row.values | dict.fromkeys(nan_columns),
        nan_columns=nan_columns,
    )


def is_code_name(name: str) -> bool:
    """Whether it has the form of a module's or a function's label, `path:Name`."""
    path, _, inside = name.partition(":")
    return bool(path and inside) and not inside.startswith(":") and not path.startswith(("./", "/"))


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
    if problem["type"] == "value_error" and isinstance(problem["input"], dict):
        return f"'{where}': {problem['ctx']['error']}.".removeprefix("'': ")
    message = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    return f"'{where}': {message}, got {ascii(problem['input'])[:60]}."


def _gold(file_changes: list[_FileChange], row: Row) -> Locations:
    for item in file_changes:
        has_lists = item.changes or item.edited_entities
        unread = unread_names(item.model_extra or {}, ("change_type", "edit_type"))
        if unread and not has_lists:
            raise row.error(
                f"{unread[0]!r:.40} in `file_changes` is unknown, so {item.file!r:.80} would have "
                "lost labels. Use `changes`, with `edited_modules` and `edited_entities`."
            )
    gold = Locations(
        files=frozenset(item.file for item in file_changes),
        modules=frozenset().union(*(item.names("edited_modules") for item in file_changes)),
        functions=frozenset().union(*(item.names("edited_entities") for item in file_changes)),
    )
    for column, names in (("edited_modules", gold.modules), ("edited_entities", gold.functions)):
        if not names and unread_names({column: row.values.get(column)}):
            raise row.error(
                f"`{column}` is a column. Put it in its file's entry of `file_changes`."
            )
    return gold

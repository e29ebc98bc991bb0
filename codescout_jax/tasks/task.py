"""A task: an issue, a repository state, and what counts as right."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Locations:
    """Code at CodeScout's three levels.

    A file is `path`. A module is `path:Class` or `path:function`. A function is
    `path:Class.method` or `path:function`.
    """

    files: frozenset[str] = frozenset()
    modules: frozenset[str] = frozenset()
    functions: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Task:
    """One problem for an agent, as read from a row in CodeScout's schema."""

    instance_id: str
    problem_statement: str
    repo: str = ""
    base_commit: str | None = None
    patch: str = ""
    use_patch: bool = False
    """True if the patch is the bug, which the agent's copy gets. False if it is the fix."""
    gold: Locations | None = None
    """None for a row without labels."""
    row: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The row as it was read, with any columns of its own."""
    nan_columns: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """Those of our columns that held NaN. `row` has None for them."""


SOURCE_COLUMN = "codescout_source"
"""A mix adds it to its rows."""


def source_of(task: Task) -> str:
    """The name of its source in a mix. Otherwise, empty."""
    return task.row.get(SOURCE_COLUMN) or ""

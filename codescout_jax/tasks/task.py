"""A task: an issue, a repository state, and what counts as right."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Locations:
    """Code at CodeScout's three levels: `path`, `path:Class` or `path:function`, and `path:Class.method`."""

    files: frozenset[str] = frozenset()
    modules: frozenset[str] = frozenset()
    functions: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Task:
    instance_id: str
    problem_statement: str
    repo: str = ""
    base_commit: str | None = None
    patch: str = ""
    use_patch: bool = False
    """The patch puts the bug in, so the agent's copy has it applied. Otherwise the patch is the fix."""
    gold: Locations | None = None
    """None for a row without labels."""
    row: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The row as it was read, with any columns of its own."""

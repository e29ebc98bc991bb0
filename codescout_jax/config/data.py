"""Where tasks and their repositories come from."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from codescout_jax.config.base import Settings
from codescout_jax.config.fixes import MIN_WORDS


class InjectSettings(Settings):
    """Tasks made by putting bugs into working code."""

    inject: tuple[str, ...] = Field(min_length=1)
    """Installed packages or source folders to put bugs into, one bug a task."""
    count: PositiveInt = 64
    """Tasks to make, shared evenly among them."""
    name_function: bool = True
    """The issue names the function that misbehaves. If false, it quotes the function's docstring
    instead."""
    find_tests: bool = False
    """Run the source's own tests, and keep only bugs that break some: repair tasks."""
    symptom: str = ""
    """Make only bugs whose symptom, as the issue words it, holds this text, such as `NameError`."""


class GitSettings(Settings):
    """Tasks from the fixes in git histories, as `codescout tasks from-git` makes them."""

    from_git: tuple[str, ...] = Field(min_length=1)
    """Repositories under `repos.source`: `owner/name` or `owner/name@COMMIT`. Pin commits, or the
    tasks can change."""
    count: PositiveInt = 64
    """Tasks to make, shared evenly among them, newest first. What one lacks, the others make up."""
    min_words: PositiveInt = MIN_WORDS
    """A shorter text is too vague."""

    @field_validator("from_git")
    @classmethod
    def _check_names(cls, sources: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[\w.-]+/[\w.-]+(@[^@:\s]+)?", source) for source in sources):
            raise ValueError(
                "each must be owner/name or owner/name@COMMIT; "
                "a folder or host goes in repos.source"
            )
        if len({source.partition("@")[0] for source in sources}) < len(sources):
            raise ValueError("it names a repository twice")
        return sources


def _source_kind(value: Any) -> str:
    if isinstance(value, GitSettings) or (isinstance(value, dict) and "from_git" in value):
        return "history"
    return "mapping" if isinstance(value, dict | InjectSettings) else "name"


TaskSource = Annotated[
    Annotated[str, Tag("name")]
    | Annotated[InjectSettings, Tag("mapping")]
    | Annotated[GitSettings, Tag("history")],
    Discriminator(_source_kind),
]


class DataSettings(Settings):
    """What a run trains and validates on."""

    train: TaskSource | None = None
    """A parquet or JSON file, `FOLDER[:SPLIT]`, a hub data set `OWNER/NAME[@REVISION][:SPLIT]`,
    a folder of Harbor tasks, bugs to inject, or fixes from git histories."""
    validation: TaskSource | None = None
    """As `train`."""
    holdout: PositiveInt | None = None
    """In place of `validation`: shuffle `train` with seed 42 and validate on this many tasks from
    its end."""

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.holdout and self.validation is not None:
            raise ValueError(
                "`holdout` and `validation` both give validation tasks; set one of them to null"
            )
        return self


class RepoSettings(Settings):
    """Where the tasks' repositories come from, and where they are kept."""

    source: str = "https://github.com/{repo}.git"
    """A URL pattern, or a folder with git repositories at `owner/name`."""
    cache_dir: Path | None = None
    """Where mirrors and snapshots are kept. By default, in the user's cache folder."""
    cache_gb: PositiveFloat = 50.0
    """The cap on snapshots; the least recently used go first."""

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
from codescout_jax.config.env import EnvSettings, RewardSettings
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
    return "mapping" if isinstance(value, dict | InjectSettings) else "text"


TaskSource = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[InjectSettings, Tag("mapping")]
    | Annotated[GitSettings, Tag("history")],
    Discriminator(_source_kind),
]


class SourceSettings(Settings):
    """One entry of a list in `data.train`."""

    name: str = Field(pattern=r"^[\w.-]+$")
    """Its metrics are logged under `source/NAME/` too."""
    tasks: TaskSource
    """As `data.train`."""
    validation: TaskSource | None = None
    """Its own held-out tasks."""
    weight: PositiveFloat = 1.0
    """Its share of the groups, whatever its size."""
    env: EnvSettings | None = None
    """By default, the config's `env`."""
    rewards: tuple[RewardSettings, ...] | None = None
    """By default, the config's `rewards`; or with an `env` of its own, that one's default."""


class CurriculumSettings(Settings):
    """Draw tasks, with replacement, by their latest mean reward. An unseen or middling task weighs
    1. The defaults suit rewards from 0 to 1; localization's reach 3."""

    hard_up_to: float = 0.25
    """A task with no more than this is hard."""
    easy_above: float = 0.75
    """A task with more is easy."""
    hard_weight: PositiveFloat = 0.2
    """The weight of a hard task."""
    easy_weight: PositiveFloat = 0.2
    """The weight of an easy task."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.hard_up_to > self.easy_above:
            raise ValueError("`hard_up_to` is above `easy_above`")
        return self


def _list_or_kind(value: Any) -> str:
    return "list" if isinstance(value, list | tuple) else _source_kind(value)


TrainingSource = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[InjectSettings, Tag("mapping")]
    | Annotated[GitSettings, Tag("history")]
    | Annotated[tuple[SourceSettings, ...], Field(min_length=1), Tag("list")],
    Discriminator(_list_or_kind),
]


class DataSettings(Settings):
    """What a run trains and validates on."""

    train: TrainingSource | None = None
    """A parquet or JSON file, `FOLDER[:SPLIT]`, a hub data set `OWNER/NAME[@REVISION][:SPLIT]`,
    a folder of Harbor tasks, bugs to inject, or fixes from git histories. Or a list of sources."""
    validation: TaskSource | None = None
    """As `train`, but not a list."""
    holdout: PositiveInt | None = None
    """In place of `validation`: shuffle `train` with seed 42 and validate on this many tasks from
    its end."""
    curriculum: CurriculumSettings | None = None
    """In place of shuffled epochs."""

    @property
    def sources(self) -> tuple[SourceSettings, ...]:
        """Those of a mix. Empty for a run with one source."""
        return self.train if isinstance(self.train, tuple) else ()

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.holdout and self.validation is not None:
            raise ValueError(
                "`holdout` and `validation` both give validation tasks; set one of them to null"
            )
        if self.holdout and self.sources:
            raise ValueError("`holdout` is for one source; give each of a list its `validation`")
        if len({source.name for source in self.sources}) < len(self.sources):
            raise ValueError("two sources of `train` have the same name")
        return self


class RepoSettings(Settings):
    """Where the tasks' repositories come from, and where they are kept."""

    source: str = "https://github.com/{repo}.git"
    """A URL pattern, or a folder with git repositories at `owner/name`."""
    cache_dir: Path | None = None
    """Where mirrors and snapshots are kept. By default, in the user's cache folder."""
    cache_gb: PositiveFloat = 50.0
    """The cap on snapshots; the least recently used go first."""

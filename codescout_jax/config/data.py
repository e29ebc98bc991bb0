"""Where tasks and their repositories come from."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Discriminator, Field, PositiveFloat, PositiveInt, Tag, model_validator

from codescout_jax.config.base import Settings


class InjectSettings(Settings):
    inject: tuple[str, ...] = Field(min_length=1)
    """Installed packages or source folders to put bugs into, one bug a task."""
    count: PositiveInt = 64
    """Tasks to make, shared evenly among them."""
    name_function: bool = True
    """The issue names the function that misbehaves. If false, it quotes the function's docstring instead."""
    find_tests: bool = False
    """Run the source's own tests, and keep only bugs that break some: repair tasks."""
    symptom: str = ""
    """Make only bugs whose symptom, as the issue words it, holds this text, such as `NameError`."""


TaskSource = Annotated[
    Annotated[str, Tag("name")] | Annotated[InjectSettings, Tag("mapping")],
    Discriminator(lambda value: "mapping" if isinstance(value, dict | InjectSettings) else "name"),
]


class DataSettings(Settings):
    train: TaskSource | None = None
    """A parquet or JSON file, `FOLDER[:SPLIT]`, a hub data set `OWNER/NAME[@REVISION][:SPLIT]`, or bugs to inject."""
    validation: TaskSource | None = None
    """As `train`."""
    holdout: PositiveInt | None = None
    """In place of `validation`: shuffle `train` with seed 42 and validate on this many tasks from its end."""

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.holdout and self.validation is not None:
            raise ValueError("`holdout` and `validation` both give validation tasks; set one of them to null")
        return self


class RepoSettings(Settings):
    source: str = "https://github.com/{repo}.git"
    """A URL pattern, or a folder with git repositories at `owner/name`."""
    cache_dir: Path | None = None
    """Where mirrors and snapshots are kept. By default, in the user's cache folder."""
    cache_gb: PositiveFloat = 50.0
    """The cap on snapshots; the least recently used go first."""

"""Where tasks and their repositories come from."""

from pathlib import Path

from pydantic import PositiveFloat

from codescout_jax.config.base import Settings


class DataSettings(Settings):
    train: str | None = None
    """A parquet or JSON Lines file, or a hub data set."""
    validation: str | None = None
    """As `train`."""


class RepoSettings(Settings):
    source: str = "https://github.com/{repo}.git"
    """A URL pattern, or a folder with git repositories at `owner/name`."""
    cache_dir: Path | None = None
    """Where mirrors and snapshots are kept. By default, in the user's cache folder."""
    cache_gb: PositiveFloat = 50.0
    """The cap on snapshots; the least recently used go first."""

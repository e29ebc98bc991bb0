"""`codescout.yaml` in an export: how the model was trained, in the shape of a config."""

from pathlib import Path
from typing import Any

import yaml

from codescout_jax.config.load import read_yaml
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import PROVENANCE

FILE_NAME = "codescout.yaml"
FORMAT_VERSION = 1


def write_agent_settings(folder: Path, settings: dict[str, Any], step: int) -> None:
    """`settings` are those of `Config.agent_settings`."""
    values = settings | {PROVENANCE: {"format": FORMAT_VERSION, "step": step}}
    (folder / FILE_NAME).write_text(yaml.safe_dump(values, sort_keys=False))


def read_agent_settings(folder: Path) -> dict[str, Any]:
    """Empty for a model that was not exported by this package."""
    path = folder / FILE_NAME
    if not path.is_file():
        return {}
    values = read_yaml(path)
    provenance = values.pop(PROVENANCE, None)
    found = provenance.get("format") if isinstance(provenance, dict) else None
    if not isinstance(found, int):
        raise CodeScoutError(f"{path} has no {PROVENANCE}.format. Export the model again.")
    if found > FORMAT_VERSION:
        raise CodeScoutError(f"{path} has format {found}. Upgrade codescout-jax to read it.")
    return values

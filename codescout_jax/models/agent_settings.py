"""`codescout.yaml` in an export: the settings that the model was trained under, in the shape of a config."""

from pathlib import Path
from typing import Any

import yaml

from codescout_jax.config.load import PROVENANCE, read_yaml
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError

FILE_NAME = "codescout.yaml"
FORMAT_VERSION = 1

_ALWAYS: dict[str, Any] = {"model": {"template_args"}}
_OF_AN_AGENT: dict[str, Any] = {
    "env": True,
    "rollout": {"max_turns", "context", "max_issue_tokens", "max_new_tokens", "last_turn_reminder"},
    "sandbox": {"max_output_bytes"},
}


def agent_settings(config: Config) -> dict[str, Any]:
    return config.model_dump(
        mode="json", include=_ALWAYS | (_OF_AN_AGENT if config.plays_episodes else {})
    )


def write_agent_settings(folder: Path, config: Config, step: int) -> None:
    values = agent_settings(config)
    values[PROVENANCE] = {"format": FORMAT_VERSION, "step": step}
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

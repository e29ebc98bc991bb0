"""Claim a run's folder: one process at a time, and only with a config that continues that run."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from codescout_jax.config.base import MAY_CHANGE, flatten
from codescout_jax.config.load import load_config, read_yaml
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.files import replacing, sole_writer
from codescout_jax.runs.folder import PROVENANCE, RUN_FORMAT, VALIDATION, RunFolder
from codescout_jax.runs.metric_lines import read_metric_lines
from codescout_jax.runs.origin import ORIGIN, Origin, stored_origin

_PACKAGES = (
    "codescout-jax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "grain",
    "transformers",
    "numpy",
)


@contextmanager
def claim(config: Config) -> Iterator[Origin]:
    """Hold `config.run_dir`, and write the config into it. Yields what a resume must keep."""
    folder = RunFolder(config.run_dir)
    complaint = f"Another process is training in {folder.path}. Stop it, or set another run_dir."
    with sole_writer(folder.path, complaint):
        before = stored_config(folder)
        if before is None:
            _check_unused(folder)
            origin = Origin()
        else:
            _check_same_run(folder, before, config)
            _check_checkpoints(folder, before)
            origin = stored_origin(folder, before)
        write_config(config, origin)
        yield origin


def write_config(config: Config, origin: Origin, sandbox: str | None = None) -> None:
    """Replace the config.yaml of a run that has been claimed."""
    provenance = _provenance(config.model.path) | {ORIGIN: asdict(origin)}
    if sandbox:
        provenance["sandbox"] = sandbox
    values = config.model_dump(mode="json") | {PROVENANCE: provenance}
    with replacing(RunFolder(config.run_dir).config) as draft:
        draft.write_text(yaml.safe_dump(values, sort_keys=False))


def stored_config(folder: RunFolder) -> Config | None:
    """The config of the run in `folder`. None if no run wrote one there."""
    if folder.config.is_file() and PROVENANCE in read_yaml(folder.config):
        return load_config(folder.config)
    return None


def _provenance(model: str) -> dict[str, Any]:
    provenance = {"format": RUN_FORMAT, "python": platform.python_version()}
    provenance |= {name: version(name) for name in _PACKAGES}
    base = Path(model).expanduser()
    if base.is_dir():  # model.path may be relative to where the run began.
        provenance["model_folder"] = str(base.resolve())
    return provenance


def _check_unused(folder: RunFolder) -> None:
    for path in (folder.config, folder.metrics, folder.checkpoints, folder.episodes):
        if path.exists():
            raise CodeScoutError(
                f"{folder.path} has a {path.name} that no run of ours wrote. Set another run_dir."
            )


def _check_same_run(folder: RunFolder, stored: Config, config: Config) -> None:
    before = flatten(stored.model_dump(mode="json"))
    now = flatten(config.model_dump(mode="json"))
    changes = [
        f"\n  {key}: {before.get(key)!r} -> {now.get(key)!r}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not Config.has_trait(key, MAY_CHANGE)
    ]
    if not changes:
        return
    if _has_trained(folder):
        raise CodeScoutError(
            f"{folder.path} holds a run with other settings:{''.join(changes)}\n"
            "Put them back to resume it, or set another run_dir to start a new run."
        )
    # It never made an update, perhaps because of the setting that has now been mended.
    events = (folder.tensorboard / VALIDATION).glob("events.*")
    for stale in (folder.metrics, folder.episode_file(VALIDATION, 0), *events):
        stale.unlink(missing_ok=True)


def _has_trained(folder: RunFolder) -> bool:
    return _last_logged_step(folder) > 0 or any(folder.checkpoints.glob("*"))


def _check_checkpoints(folder: RunFolder, stored: Config) -> None:
    """A run that crashed before its first save starts again. One that lost its saves does not."""
    step = _last_logged_step(folder)
    if not step or folder.saved_steps():
        return
    # A save is written in the background, but is whole before the next one begins.
    saves_begun = (step - 1) // (stored.checkpoint.every + stored.loss.updates_per_batch - 1)
    if saves_begun > 1 or folder.export().exists() or not folder.checkpoints.exists():
        raise CodeScoutError(
            f"{folder.path} was trained to step {step}, but {folder.checkpoints} holds no "
            "checkpoint. Starting again would replace its metrics, episodes and exports. "
            "Put the checkpoints back to resume it, or set another run_dir."
        )


def _last_logged_step(folder: RunFolder) -> int:
    lines = read_metric_lines(folder.metrics, quiet=True)
    return max((line["step"] for line in lines), default=0)

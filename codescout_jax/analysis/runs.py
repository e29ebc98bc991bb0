"""A run folder as pandas frames. It is only read, so the run may still be going."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from codescout_jax.analysis.events import event_files, read_events
from codescout_jax.config.base import flatten
from codescout_jax.config.load import load_config, read_yaml
from codescout_jax.config.root import Config
from codescout_jax.episodes.records import Group
from codescout_jax.episodes.store import read_groups, read_table, skipping_damage
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import PROVENANCE, RunFolder
from codescout_jax.runs.metric_lines import read_metric_lines

BEST_SO_FAR = "reward/best_so_far"
_LOGGED_UNLESS_ZERO = ("tokens/dropped/", "groups/refilled", "engine/retracted")
_EPISODE_COLUMNS = [
    "group",
    "group_key",
    "task_id",
    "ending",
    "reward",
    "untrained",
    "turns",
    "sampled_tokens",
]
_JSON_COLUMNS = ["reward_parts", "stats", "info"]


@dataclass(frozen=True, eq=False)
class Run:
    """A training run, as `load_run` read it."""

    name: str
    path: Path
    metrics: pd.DataFrame = field(repr=False)
    """A row for each stage and step, a column for each metric."""
    config: Config | None = field(default=None, repr=False)
    """None if only the metrics were found."""
    checkpoints: tuple[int, ...] = ()
    provenance: dict[str, Any] = field(default_factory=dict, repr=False)

    def curve(self, metric: str = "reward/mean", stage: str = "rl") -> pd.Series:
        """Raw values by step; empty if the metric was never logged.

        `reward/best_so_far` is the running maximum of `reward/max`.
        """
        if metric == BEST_SO_FAR:
            return self.curve("reward/max", stage).cummax().rename(metric)
        rows = self.metrics[self.metrics["stage"] == stage].set_index("step")
        values = rows.reindex(columns=[metric])[metric].dropna().astype(float)
        if len(values) and metric.startswith(_LOGGED_UNLESS_ZERO):
            return values.reindex(rows.index, fill_value=0.0)
        return values

    def episodes(self) -> pd.DataFrame:
        """A row for each episode: its ending, reward and reward parts, advantage and counts."""
        rows = []
        for (stage, step), path in episode_files(self).items():
            with skipping_damage():
                stored = read_table(path, _EPISODE_COLUMNS + _JSON_COLUMNS).to_pylist()
                rows += [{"stage": stage, "step": step, **_flat_episode(row)} for row in stored]
        if not rows:
            return pd.DataFrame([], columns=["stage", "step", *_EPISODE_COLUMNS, "advantage"])
        return pd.DataFrame(rows)

    def groups(self, step: int, stage: str = "rl") -> list[Group]:
        """The whole episodes of one step, with their messages and tokens."""
        files = episode_files(self)
        if (stage, step) not in files:
            raise CodeScoutError(
                f"{self.path} has no {stage} episodes for step {step}. "
                "episodes() lists what it has."
            )
        return read_groups(files[stage, step])


def load_run(path: str | Path, name: str | None = None) -> Run:
    """From a run folder, or from TensorBoard's event files if there is no metrics.jsonl."""
    path = Path(path).expanduser()
    folder = RunFolder(path)
    # The config is read first, because that refuses a run of a newer format.
    config = load_config(folder.config) if folder.config.is_file() else None
    has_metrics = folder.metrics.is_file()
    lines = read_metric_lines(folder.metrics) if has_metrics else read_events(event_files(path))
    if not (lines or config or has_metrics):
        raise _no_run_error(folder)
    return Run(
        name=name or path.resolve().name,
        path=path,
        metrics=metrics_frame(lines),
        config=config,
        checkpoints=tuple(folder.saved_steps()),
        provenance=read_yaml(folder.config).get(PROVENANCE, {}) if config else {},
    )


def load_runs(paths: Iterable[str | Path]) -> list[Run]:
    """Runs whose folders have the same name are named by their paths."""
    runs = [load_run(path) for path in paths]
    names = [run.name for run in runs]
    return [replace(run, name=str(run.path)) if names.count(run.name) > 1 else run for run in runs]


def config_differences(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each setting or package version on which the runs that have a config disagree."""
    settings = {}
    for run in runs:
        if run.config:
            values = run.config.model_dump(mode="json", exclude={"run_dir"})
            settings[run.name] = flatten(values | {PROVENANCE: run.provenance})
    keys = dict.fromkeys(key for own in settings.values() for key in own)
    differing = {}
    for key in keys:
        row = [own.get(key) for own in settings.values()]
        if any(value != row[0] for value in row):
            differing[key] = row
    return pd.DataFrame(
        list(differing.values()), index=list(differing), columns=list(settings), dtype=object
    )


def seed_families(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs in their order, but those that differ only in `seed` together."""
    families: list[list[Run]] = []

    def belongs(run: Run, family: list[Run]) -> bool:
        configs = [own.config for own in (run, *family) if own.config]
        settings = [config.model_dump(exclude={"run_dir", "seed"}) for config in configs]
        has_own_seeds = len({config.seed for config in configs}) == len(family) + 1
        return has_own_seeds and settings[0] == settings[1]

    for run in runs:
        family = next((family for family in families if belongs(run, family)), None)
        if family:
            family.append(run)
        else:
            families.append([run])
    return families


def metrics_frame(lines: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Logged lines as `Run.metrics` holds them. Infinite values become NaN."""
    frame = pd.DataFrame(lines, columns=None if lines else ["stage", "step"])
    names = frame.columns.drop(["stage", "step"])
    values = frame[names].astype(float).replace([math.inf, -math.inf], math.nan)
    return pd.concat([frame[["stage", "step"]], values], axis=1)


def episode_files(run: Run) -> dict[tuple[str, int], Path]:
    """By stage and step, in order of step."""
    return RunFolder(run.path).episode_files()


def _flat_episode(stored: dict[str, Any]) -> dict[str, Any]:
    """An episode's stored row, with a column for each value that was inside its JSON."""
    row = {column: value for column, value in stored.items() if column not in _JSON_COLUMNS}
    row["advantage"] = json.loads(stored["info"]).get("advantage", math.nan)
    for name, value in json.loads(stored["reward_parts"]).items():
        row[f"reward/{name}"] = value
    return row | json.loads(stored["stats"])


def _no_run_error(folder: RunFolder) -> CodeScoutError:
    file_name = folder.metrics.name
    nearby = sorted(folder.path.glob(f"*/{file_name}"))
    inside = ", ".join(str(file.parent) for file in nearby[:3])
    cure = f"Name a run inside it, such as {inside}." if inside else "Name the run_dir of a run."
    return CodeScoutError(f"{folder.path} has no {file_name} and no TensorBoard scalars. {cure}")

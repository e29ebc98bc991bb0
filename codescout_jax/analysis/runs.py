"""A run folder as pandas frames. It is only read, so the run may still be going."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from codescout_jax.analysis.events import STAGES, event_files, read_events
from codescout_jax.config.base import flatten
from codescout_jax.config.load import load_config, read_yaml
from codescout_jax.config.root import Config
from codescout_jax.episodes.records import Group
from codescout_jax.episodes.store import read_groups, read_table
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import PROVENANCE, RunFolder

BEST_SO_FAR = "reward/best_so_far"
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


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    path: Path
    metrics: pd.DataFrame = field(repr=False)
    """A row for each stage and step, a column for each metric."""
    config: Config | None = field(default=None, repr=False)
    """None if only the metrics were found."""
    checkpoints: tuple[int, ...] = ()
    provenance: dict[str, Any] = field(default_factory=dict, repr=False)

    def curve(self, metric: str = "reward/mean", stage: str = "rl") -> pd.Series:
        """Raw values by step; empty if it was never logged. `reward/best_so_far` is the running `reward/max`."""
        if metric == BEST_SO_FAR:
            return self.curve("reward/max", stage).cummax().rename(metric)
        rows = self.metrics.reindex(columns=["step", metric])[self.metrics["stage"] == stage]
        return rows.set_index("step")[metric].dropna().astype(float)

    def episodes(self) -> pd.DataFrame:
        """A row for each episode: how it ended, its reward and the parts of it, its advantage and its counts."""
        rows = []
        for (stage, step), path in episode_files(self).items():
            for row in read_table(
                path, [*_EPISODE_COLUMNS, "reward_parts", "stats", "info"]
            ).to_pylist():
                parts, stats, info = (
                    json.loads(row.pop(column)) for column in ("reward_parts", "stats", "info")
                )
                row |= {"advantage": info.get("advantage", math.nan)}
                row |= {f"reward/{name}": value for name, value in parts.items()}
                rows.append({"stage": stage, "step": step, **row, **stats})
        return pd.DataFrame(
            rows, columns=None if rows else ["stage", "step", *_EPISODE_COLUMNS, "advantage"]
        )

    def groups(self, step: int, stage: str = "rl") -> list[Group]:
        """The whole episodes of one step, with their messages and tokens."""
        if (stage, step) not in (files := episode_files(self)):
            raise CodeScoutError(
                f"{self.path} has no {stage} episodes for step {step}. episodes() lists what it has."
            )
        return read_groups(files[stage, step])


def load_run(path: str | Path, name: str | None = None) -> Run:
    """From a run folder, or from TensorBoard's event files if there is no metrics.jsonl."""
    path = Path(path).expanduser()
    folder = RunFolder(path)
    config_file = folder.config
    metrics_file = folder.metrics
    config = (
        load_config(config_file) if config_file.is_file() else None
    )  # first: it refuses a newer format
    lines = _read_lines(metrics_file) if metrics_file.is_file() else read_events(event_files(path))
    if not (lines or config or metrics_file.is_file()):
        inside = ", ".join(str(file.parent) for file in sorted(path.glob("*/metrics.jsonl"))[:3])
        raise CodeScoutError(
            f"{path} has no metrics.jsonl and no TensorBoard scalars. "
            + (
                f"Name a run inside it, such as {inside}."
                if inside
                else "Name the run_dir of a run."
            )
        )
    checkpoints = folder.saved_steps()
    provenance = read_yaml(config_file).get(PROVENANCE, {}) if config else {}
    return Run(
        name or path.resolve().name,
        path,
        metrics_frame(lines),
        config,
        tuple(checkpoints),
        provenance,
    )


def load_runs(paths: Iterable[str | Path]) -> list[Run]:
    """Runs whose folders have the same name are named by their paths."""
    runs = [load_run(path) for path in paths]
    names = [run.name for run in runs]
    return [replace(run, name=str(run.path)) if names.count(run.name) > 1 else run for run in runs]


def config_differences(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each setting or package version on which the runs that have a config disagree."""
    settings = {
        run.name: flatten(
            run.config.model_dump(mode="json", exclude={"run_dir"}) | {PROVENANCE: run.provenance}
        )
        for run in runs
        if run.config
    }
    rows = {
        key: [own.get(key) for own in settings.values()]
        for keys in settings.values()
        for key in keys
    }
    differing = {
        key: values for key, values in rows.items() if any(value != values[0] for value in values)
    }
    return pd.DataFrame(
        list(differing.values()), index=list(differing), columns=list(settings), dtype=object
    )


def metrics_frame(lines: Sequence[dict[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(lines, columns=None if lines else ["stage", "step"])
    names = frame.columns.drop(["stage", "step"])
    values = frame[names].astype(float).replace([math.inf, -math.inf], math.nan)
    return pd.concat([frame[["stage", "step"]], values], axis=1)


def episode_files(run: Run) -> dict[tuple[str, int], Path]:
    """By stage and step, in order of step."""
    return RunFolder(run.path).episode_files()


def _read_lines(path: Path) -> list[dict[str, Any]]:
    lines: dict[tuple[str, int], dict[str, Any]] = {}
    for number, text in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        try:
            line = json.loads(text)
        except ValueError:
            if not text.endswith((b"\n", b"\r")) or not text.strip():
                continue  # the last line may still be being written
            line = None
        if not _is_metrics(line):
            raise CodeScoutError(
                f"Line {number} of {path} is not a JSON object of a `stage` ({', '.join(STAGES)}), a whole `step` "
                "and numbers. Mend or remove it."
            )
        lines[line["stage"], line["step"]] = line
    return sorted(lines.values(), key=lambda line: line["step"])


def _is_metrics(line: Any) -> bool:
    return (
        isinstance(line, dict)
        and line.get("stage") in STAGES
        and isinstance(line.get("step"), int)
        and all(
            isinstance(value, int | float | None) for name, value in line.items() if name != "stage"
        )
    )

"""A report on runs, as one HTML file that needs nothing else.

Runs enter it only as JSON, which its script puts on the page as text, never as HTML.
"""

import base64
import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from string import Template
from typing import Any

from codescout_jax.analysis.curves import default_window, look
from codescout_jax.analysis.diagnoses import diagnose
from codescout_jax.analysis.falls import too_short
from codescout_jax.analysis.findings import command
from codescout_jax.analysis.runs import (
    BEST_SO_FAR,
    Run,
    config_differences,
    episode_files,
    seed_families,
)
from codescout_jax.analysis.transcripts import sample_episodes
from codescout_jax.errors import CodeScoutError
from codescout_jax.files import replacing
from codescout_jax.runs.folder import STAGES, RunFolder

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = (
    "dom.js",
    "view.js",
    "charts.js",
    "tooltips.js",
    "transcripts.js",
    "episodes.js",
    "main.js",
)
_EPISODE_CHARACTERS = 3_000_000
"""Shared by the runs of a page."""


def write_report(
    runs: Run | Sequence[Run], out: str | Path, *, steps: Collection[int] = ()
) -> Path:
    """The page has a sample of each run's episodes, and all the episodes of `steps`."""
    runs = [runs] if isinstance(runs, Run) else runs
    out = Path(out).expanduser()
    if not runs or out.is_dir():
        example = RunFolder(out).report
        raise CodeScoutError(
            f"A report needs at least one run, and a file to write, such as {example}."
        )
    absent = set(steps) - {step for run in runs for _, step in episode_files(run)}
    if absent:
        raise CodeScoutError(
            f"No run has episodes for step {min(absent)}. See the files in its episodes/ folder."
        )

    characters = _EPISODE_CHARACTERS // len(runs)
    main_stage = "rl" if any(len(run.curve()) for run in runs) else "sft"
    families = {id(run): index for index, own in enumerate(seed_families(runs)) for run in own}
    data = {
        "runs": [_describe(run, families[id(run)], steps, characters) for run in runs],
        "command": command("report", *(run.path for run in runs), "--out", out, "--step"),
        "window": default_window(runs, main_stage),
        "differences": _difference_rows(runs),
    }
    page = _page(data)
    with replacing(out) as draft:
        draft.write_text(page, "utf-8")
    return out


def _page(data: dict[str, Any]) -> str:
    script = "\n".join((_PAGE / name).read_text("utf-8") for name in _SCRIPTS)
    finite = json.loads(json.dumps(data), parse_constant=lambda _: None)  # Browsers read no NaN.
    # With `<` escaped, no text in the data can end the element that holds it.
    escaped = json.dumps(finite, separators=(",", ":")).replace("<", "\\u003c")
    return Template((_PAGE / "page.html").read_text("utf-8")).substitute(
        style=(_PAGE / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=escaped,
    )


def _difference_rows(runs: Sequence[Run]) -> list[list[str]]:
    differences = config_differences(runs)
    rows = [["Setting", *differences.columns]]
    for key, *values in differences.itertuples():
        rows.append([key, *map(json.dumps, values)])
    return rows


def _curves(run: Run) -> dict[str, dict[str, Any]]:
    """By metric and stage. Twelve digits hold any count, and drop only the noise of rounding."""
    curves: dict[str, dict[str, Any]] = {}
    for metric in (*run.metrics.columns.drop(["stage", "step"]), BEST_SO_FAR):
        stages = ("rl",) if metric == BEST_SO_FAR else STAGES
        for stage in stages:
            curve = run.curve(metric, stage)
            if curve.empty:
                continue
            values = [float(f"{value:.12g}") for value in curve]
            curves.setdefault(metric, {})[stage] = {"steps": curve.index.tolist(), "values": values}
    return curves


def _describe(
    run: Run, family: int, whole_steps: Collection[int], characters: int
) -> dict[str, Any]:
    findings = diagnose(run)
    # Episodes are shown from where each fault began, and from a little later.
    beginnings = {finding.step for finding in findings if finding.step is not None}
    marked = beginnings | {step + 5 for step in beginnings}
    sample = sample_episodes(run, characters, marked, whole_steps)
    colour, dashes = look(family)
    return {
        "name": run.name,
        "family": family,
        "colour": colour,
        "dashes": dashes,
        "too_short": too_short(run, findings),
        "stored": sample.stored,
        "model": run.config.model.path if run.config else None,
        "steps": {stage: int((run.metrics["stage"] == stage).sum()) for stage in STAGES},
        "checkpoints": run.checkpoints,
        "findings": [asdict(finding) for finding in findings],
        "curves": _curves(run),
        "episodes": sample.episodes,
    }

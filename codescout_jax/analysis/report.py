"""One HTML file that needs nothing else. Runs enter it only as JSON, which its script puts on the page as text."""

import base64
import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from string import Template
from typing import Any

from codescout_jax.analysis.curves import COLOURS, default_window
from codescout_jax.analysis.diagnoses import diagnose
from codescout_jax.analysis.events import STAGES
from codescout_jax.analysis.runs import BEST_SO_FAR, Run, config_differences, episode_files
from codescout_jax.analysis.transcripts import sample_episodes
from codescout_jax.errors import CodeScoutError
from codescout_jax.files import replacing

_PAGE = Path(__file__).with_name("page")
_EPISODE_CHARACTERS = 3_000_000
"""Shared by the runs of a page."""


def write_report(
    runs: Run | Sequence[Run], out: str | Path, *, steps: Collection[int] = ()
) -> Path:
    """The page has a sample of each run's episodes, and all the episodes of `steps`."""
    runs, out = [runs] if isinstance(runs, Run) else runs, Path(out).expanduser()
    if not runs or out.is_dir():
        raise CodeScoutError(
            f"A report needs at least one run, and a file to write, such as {out / 'report.html'}."
        )
    if absent := set(steps) - {step for run in runs for _, step in episode_files(run)}:
        raise CodeScoutError(
            f"No run has episodes for step {min(absent)}. See the files in its episodes/ folder."
        )
    differences = config_differences(runs)
    data = {
        "runs": [
            _describe(run, index, steps, _EPISODE_CHARACTERS // len(runs))
            for index, run in enumerate(runs)
        ],
        "window": default_window(runs, "rl" if any(len(run.curve()) for run in runs) else "sft"),
        "differences": [
            ["Setting", *differences.columns],
            *([key, *map(json.dumps, values)] for key, *values in differences.itertuples()),
        ],
    }
    script = "\n".join(
        (_PAGE / name).read_text("utf-8")
        for name in ("dom.js", "charts.js", "episodes.js", "main.js")
    )
    finite = json.loads(json.dumps(data), parse_constant=lambda _: None)  # browsers read no NaN
    page = Template((_PAGE / "page.html").read_text("utf-8")).substitute(
        style=(_PAGE / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(finite, separators=(",", ":")).replace(
            "<", "\\u003c"
        ),  # so nothing can end its element
    )
    with replacing(out) as draft:
        draft.write_text(page, "utf-8")
    return out


def _describe(
    run: Run, index: int, whole_steps: Collection[int], characters: int
) -> dict[str, Any]:
    findings = diagnose(run)
    curves: dict[str, dict[str, Any]] = {}
    for metric in (*run.metrics.columns.drop(["stage", "step"]), BEST_SO_FAR):
        for stage in ("rl",) if metric == BEST_SO_FAR else STAGES:
            if len(curve := run.curve(metric, stage)):
                values = [float(f"{value:.5g}") for value in curve]
                curves.setdefault(metric, {})[stage] = {
                    "steps": curve.index.tolist(),
                    "values": values,
                }
    marked = {
        finding.step + offset
        for finding in findings
        if finding.step is not None
        for offset in (0, 5)
    }
    return {
        "name": run.name,
        "colour": COLOURS[index % len(COLOURS)],
        "model": run.config.model.path if run.config else None,
        "steps": {stage: int((run.metrics["stage"] == stage).sum()) for stage in STAGES},
        "checkpoints": run.checkpoints,
        "findings": [asdict(finding) for finding in findings],
        "curves": curves,
        "episodes": sample_episodes(run, characters, marked, whole_steps),
    }

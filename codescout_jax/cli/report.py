"""`codescout report`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from codescout_jax.runs.folder import VALIDATION, RunFolder

if TYPE_CHECKING:
    from codescout_jax.analysis import Finding, Run


@click.command()
@click.argument("run_dirs", nargs=-1, required=True, metavar="RUN_DIR...")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The page to write. "
    "By default report.html, in the run's folder or, for several runs, in this one.",
)
@click.option(
    "--step",
    "steps",
    type=int,
    multiple=True,
    help="Show every episode of this step. May be repeated.",
)
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print the findings as JSON. A page is written only with --out.",
)
def command(
    run_dirs: tuple[str, ...], out: Path | None, steps: tuple[int, ...], as_json: bool
) -> None:
    """Write curves, diagnoses and episodes as one HTML page. The runs may still be going."""
    from codescout_jax.analysis import diagnose, load_runs, write_report
    from codescout_jax.analysis.falls import too_short

    runs = load_runs(run_dirs)
    if out or not as_json:
        folder = runs[0].path if len(runs) == 1 and runs[0].path.is_dir() else Path()
        out = write_report(runs, out or RunFolder(folder).report, steps=steps)
    findings = [diagnose(run) for run in runs]
    notes = [too_short(run, own) for run, own in zip(runs, findings, strict=True)]
    if as_json:
        described = [
            {"run": given, "findings": [_as_json(finding) for finding in own]}
            | ({"note": note} if note else {})
            for given, own, note in zip(run_dirs, findings, notes, strict=True)
        ]
        click.echo(json.dumps(described))
        return
    for given, run, own, note in zip(run_dirs, runs, findings, notes, strict=True):
        _print_findings(given, own)
        if note:
            click.echo(f"  {note}")
        _print_baseline(run)
    click.echo(f"Wrote {out}")


def _as_json(finding: "Finding") -> dict[str, object]:
    return asdict(finding) | {"message": finding.message}


def _print_findings(run_dir: str, findings: list["Finding"]) -> None:
    noun = "finding" if len(findings) == 1 else "findings"
    click.echo(f"{run_dir}: {len(findings) or 'no'} {noun}")
    for finding in findings:
        click.echo(f"  {finding.code}: {finding.message}")


def _print_baseline(run: "Run") -> None:
    if len(run.curve("bm25/f1/file", VALIDATION)):
        scores = f"{_latest_f1(run, '')}; bm25 on the same tasks: {_latest_f1(run, 'bm25/')}"
        click.echo(f"  Validation F1 (file / module / function): {scores}")


def _latest_f1(run: "Run", prefix: str) -> str:
    levels = ("file", "module", "function")
    curves = [run.curve(f"{prefix}f1/{level}", VALIDATION) for level in levels]
    return " / ".join(f"{curve.iloc[-1]:.3f}" if len(curve) else "?" for curve in curves)

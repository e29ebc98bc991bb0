"""`codescout train`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from codescout_jax.console import format_table
from codescout_jax.runs.folder import VALIDATION, RunFolder

_COLUMNS = {
    "reward/mean": "reward",
    "f1/file": "file F1",
    "f1/module": "module F1",
    "f1/function": "function F1",
    "validation/loss": "loss",
}


@click.command()
@click.option(
    "--config",
    "name",
    metavar="NAME_OR_FILE",
    help="A YAML file, or a recipe's name. With --from, by default that run's own.",
)
@click.option(
    "--from",
    "parent",
    metavar="RUN[:STEP]",
    help="Begin with that run's weights, optimizer state and place in the data. It is only read.",
)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(name: str | None, parent: str | None, overrides: tuple[str, ...]) -> None:
    """Train with SFT, RL or both. The same command resumes an interrupted run."""
    from codescout_jax.config.load import load_config
    from codescout_jax.runtime.devices import start_jax
    from codescout_jax.runtime.signals import StopRequest

    if parent and not name:
        name = str(RunFolder.with_step(parent)[0].config)
    if not name:
        raise click.UsageError("Missing option '--config'.")
    config = load_config(name, overrides)
    start_jax(config.server_gpus)

    from codescout_jax.runs.branch import branch
    from codescout_jax.runtime import hosts
    from codescout_jax.training.train import train

    if parent:
        hosts.from_leader(lambda: branch(parent, config))
    with StopRequest() as stop:
        result = train(config, stop)
    if not result.finished:
        message = f"Stopped after step {result.step}. The same command resumes from there."
        click.echo(message, err=True)
        sys.exit(128 + (stop.signal or 0))
    _print_validations([line for line in result.lines if line["stage"] == VALIDATION])
    click.echo(f"Finished at step {result.step}. To see the curves:")
    logs = RunFolder(config.run_dir).tensorboard
    click.echo("  " + shlex.join([_program("tensorboard"), "--logdir", str(logs)]))


def _print_validations(lines: list[dict[str, Any]]) -> None:
    if not lines:
        return
    names = [name for name in _COLUMNS if all(line.get(name) is not None for line in lines)]
    rows = [["Validation", *(_COLUMNS[name] for name in names)]]
    for line in lines:
        rows.append([f"step {line['step']}", *(f"{line[name]:.3f}" for name in names)])
    latest = lines[-1]
    has_baseline = latest.get("bm25/f1/file") is not None
    if has_baseline:
        scores = [latest.get(f"bm25/{name}") for name in names]
        rows.append(["bm25", *("" if score is None else f"{score:.3f}" for score in scores)])

    click.echo("\n" + format_table(rows, align_right=True))
    if has_baseline and not _beats_baseline(latest, names):
        click.echo("On these tasks, the model does no better than a keyword search (bm25).")
    click.echo()


def _beats_baseline(line: dict[str, Any], names: list[str]) -> bool:
    lead = sum(line[name] - line[f"bm25/{name}"] for name in names if name.startswith("f1/"))
    return lead >= 1e-9


def _program(name: str) -> str:
    """The program's name, or its path if the virtual environment is not activated."""
    own = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(own) or not own.exists():
        return name
    return str(own.relative_to(Path.cwd()) if own.is_relative_to(Path.cwd()) else own)

"""`codescout train`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from codescout_jax.runs.folder import RunFolder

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
    required=True,
    metavar="NAME_OR_FILE",
    help="A YAML file, or a recipe's name.",
)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(name: str, overrides: tuple[str, ...]) -> None:
    """Train with SFT, RL or both. The same command resumes an interrupted run."""
    from codescout_jax.config.load import load_config
    from codescout_jax.runtime.devices import start_jax
    from codescout_jax.runtime.signals import StopRequest

    config = load_config(name, overrides)
    start_jax(config.server_gpus)

    from codescout_jax.training.train import train

    with StopRequest() as stop:
        result = train(config, stop)
    if not result.finished:
        click.echo(
            f"Stopped after step {result.step}. The same command resumes from there.", err=True
        )
        sys.exit(128 + (stop.signal or 0))
    _print_validations([line for line in result.lines if line["stage"] == "eval"])
    click.echo(f"Finished at step {result.step}. To see the curves:")
    click.echo(
        "  "
        + shlex.join(
            [_program("tensorboard"), "--logdir", str(RunFolder(config.run_dir).tensorboard)]
        )
    )


def _print_validations(lines: list[dict[str, Any]]) -> None:
    if not lines:
        return
    names = [name for name in _COLUMNS if all(line.get(name) is not None for line in lines)]
    click.echo(f"\n{'Validation':<12}" + "".join(f"{_COLUMNS[name]:>13}" for name in names))
    for line in lines:
        click.echo(f"step {line['step']:<7}" + "".join(f"{line[name]:>13.3f}" for name in names))
    _print_baseline(lines[-1], names)
    click.echo()


def _print_baseline(line: dict[str, Any], names: list[str]) -> None:
    if line.get("bm25/f1/file") is None:
        return
    cells = [f"{line[f'bm25/{name}']:.3f}" if f"bm25/{name}" in line else "" for name in names]
    click.echo(f"{'bm25':<12}" + "".join(f"{cell:>13}" for cell in cells))
    lead = sum(line[name] - line[f"bm25/{name}"] for name in names if name.startswith("f1/"))
    if lead < 1e-9:
        click.echo("On these tasks, the model does no better than a keyword search (bm25).")


def _program(name: str) -> str:
    """As the user must type it: the environment may not be activated."""
    own = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(own) or not own.exists():
        return name
    return str(own.relative_to(Path.cwd()) if own.is_relative_to(Path.cwd()) else own)

"""`codescout sweep`: train a grid of runs."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from codescout_jax.training.sweeps import Point

_CODESCOUT = (sys.executable, "-m", "codescout_jax")


@click.command()
@click.option("--config", "name", required=True, metavar="NAME_OR_FILE", help="As for `train`.")
@click.argument("axes", nargs=-1, metavar="[KEY=A,B]...")
@click.option(
    "--slurm",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a Slurm array script to this file, and train nothing.",
)
@click.option("--index", type=click.IntRange(min=0), help="Train only this run, counted from 0.")
def command(name: str, axes: tuple[str, ...], slurm: Path | None, index: int | None) -> None:
    """Train each combination of the values, in a folder under run_dir. The same command resumes.

    Runs with the same SFT stage share it. One that fails does not stop the others.
    """
    from codescout_jax.training.sweeps import grid

    points = grid(name, axes)
    if slurm:
        slurm.write_text(_array_script(name, axes, len(points)))
        click.echo(f"Wrote {len(points)} runs. Add your resources to it, then: sbatch {slurm}")
        return
    if index is not None and index >= len(points):
        raise click.BadParameter(f"the grid has {len(points)} runs", param_hint="--index")
    chosen = points if index is None else [points[index]]
    failed = []
    for number, point in enumerate(chosen, 1):
        click.echo(f"Run {number} of {len(chosen)}: {point.folder}", err=True)
        if not _train_point(name, point):
            failed.append(str(point.folder))
    if failed:
        raise click.ClickException(f"These runs failed: {', '.join(failed)}.")
    click.echo("To compare them:")
    click.echo("  " + shlex.join(["codescout", "report", *(str(own.folder) for own in chosen)]))


def _train_point(name: str, point: "Point") -> bool:
    from filelock import FileLock

    from codescout_jax.runs.folder import RunFolder

    start = point.warm_start
    if start is None:
        return _train("--config", name, *point.overrides)
    start.folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{start.folder}.lock"):  # Other jobs of an array wait for it.
        if not RunFolder(start.folder).export().exists() and not _train_point(name, start):
            return False
    return _train("--config", name, "--from", str(start.folder), *point.overrides)


def _train(*arguments: str) -> bool:
    """A stop reaches the run, which saves. It then ends the sweep too."""
    # In a session of its own, so that Ctrl-C reaches it once: twice would not wait for the save.
    with subprocess.Popen([*_CODESCOUT, "train", *arguments], start_new_session=True) as run:
        stops = []

        def pass_on(number: int, _: object) -> None:
            stops.append(number)
            run.send_signal(number)

        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        handlers = {number: signal.signal(number, pass_on) for number in numbers}
        run.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if stops:
        sys.exit(128 + stops[0])
    return run.returncode == 0


def _array_script(name: str, axes: tuple[str, ...], count: int) -> str:
    sweep = shlex.join([*_CODESCOUT, "sweep", "--config", name, *axes])
    lines = [
        "#!/bin/bash",
        f"#SBATCH --array=0-{count - 1}",
        "#SBATCH --requeue",
        f"cd {shlex.quote(str(Path.cwd()))} || exit",
        f'exec {sweep} --index "$SLURM_ARRAY_TASK_ID"',
    ]
    return "\n".join(lines) + "\n"

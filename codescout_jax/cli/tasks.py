"""`codescout tasks`: make and label tasks."""

from pathlib import Path

import click

_OUT = click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A .jsonl file.")


@click.group()
def command() -> None:
    """Make tasks from source or from a git history, and label them."""


@command.command()
@click.argument("sources", nargs=-1, required=True)
@_OUT
@click.option("--count", type=click.IntRange(min=1), default=64, show_default=True, help="Tasks to make.")
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed and source give the same tasks.")
@click.option(
    "--name-function/--no-name-function", default=True, help="Name the function, or only quote its docstring."
)
@click.option(
    "--repos",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the repositories in this folder, to use as repos.source on any machine. By default, in the cache.",
)
def inject(sources: tuple[str, ...], out: Path, count: int, seed: int, name_function: bool, repos: Path | None) -> None:
    """Put one bug a task into SOURCES: folders of Python source, or installed packages. They are not changed."""
    from codescout_jax.config.data import InjectSettings
    from codescout_jax.curation.inject import inject_rows
    from codescout_jax.tasks.rows import write_rows

    settings = InjectSettings(inject=sources, count=count, name_function=name_function)
    written = write_rows(inject_rows(settings, seed, cache_dir=None, store=repos), out)
    click.echo(f"Wrote {written} tasks. Train with data.train={out}" + (f" repos.source={repos}" if repos else ""))

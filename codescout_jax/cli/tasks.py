"""`codescout tasks`: make, label and check tasks."""

import re
import shlex
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from codescout_jax.cli.grading import IMAGES, grading_options, make_grader

if TYPE_CHECKING:
    from sandboxes.repositories import Repositories

_FIX = r"\b((bug|hot)?fix(e[sd]|ing)?|bug|crash(es)?|regression)\b(?!.*\b(typos?|lint|flake8|formatting)\b)"
_REPOS = click.option("--repos", help="A URL pattern with {repo}, or a folder of repositories. By default, GitHub.")
_OUT = click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A .jsonl file.")


@click.group()
def command() -> None:
    """Make tasks from source or from a git history, label them, and check them."""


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
@click.option("--find-tests", is_flag=True, help="Run the source's tests and keep bugs that break some: repair tasks.")
@grading_options
def inject(
    sources: tuple[str, ...],
    out: Path,
    count: int,
    seed: int,
    name_function: bool,
    repos: Path | None,
    find_tests: bool,
    **grading: Any,
) -> None:
    """Put one bug a task into SOURCES: folders of Python source, or installed packages. They are not changed."""
    from codescout_jax.config.data import InjectSettings
    from codescout_jax.curation.inject import inject_rows
    from codescout_jax.tasks.rows import write_rows

    settings = InjectSettings(inject=sources, count=count, name_function=name_function, find_tests=find_tests)
    grader = make_grader(str(repos) if repos else None, **grading) if find_tests else None
    _check_output(out)
    written = write_rows(inject_rows(settings, seed, cache_dir=None, store=repos, grader=grader), out)
    click.echo(f"Wrote {written} tasks. Train with data.train={out}" + (f" repos.source={repos}" if repos else ""))


@command.command()
@click.option("--tasks", required=True, help="A task file, folder or hub data set.")
@_OUT
@_REPOS
def label(tasks: str, out: Path, repos: str | None) -> None:
    """Write the rows with `file_changes` computed from each patch, by CodeScout's rules."""
    from codescout_jax.curation.drops import Drops
    from codescout_jax.curation.label import label_rows
    from codescout_jax.tasks.rows import read_rows, write_rows

    _check_output(out, tasks)
    drops = Drops()
    written = write_rows(label_rows(read_rows(tasks), _repositories(repos), drops), out)
    for line in drops.lines():
        click.echo(line, err=True)
    click.echo(f"Wrote {written} labelled tasks to {out}")


@command.command()
@click.option("--tasks", required=True, help="A task file, folder or hub data set, with FAIL_TO_PASS and PASS_TO_PASS.")
@_OUT
@_REPOS
@click.option(
    "--repeats", type=click.IntRange(min=1), default=3, show_default=True, help="Runs with the bug, and runs without."
)
@IMAGES
@grading_options
def check(tasks: str, out: Path, repos: str | None, repeats: int, **grading: Any) -> None:
    """Keep the repair tasks whose tests fail with the bug and pass without it, every time.

    Each decision goes, with its reason, to a .log file beside --out. The same command resumes from that file.
    """
    import asyncio

    from codescout_jax.curation.check import UNCHECKED, check_tasks
    from codescout_jax.curation.drops import Drops
    from codescout_jax.tasks.read import read_tasks
    from codescout_jax.tasks.rows import write_rows

    _check_output(out, tasks)
    candidates, grader, log = read_tasks(tasks), make_grader(repos, **grading), out.with_name(f"{out.name}.log")
    grader.workspaces.check_writable(candidates)
    setup = repr(sorted((name, value) for name, value in grading.items() if name != "workers"))
    decisions = asyncio.run(check_tasks(candidates, grader, repeats, log, setup))
    drops = Drops()
    for decision in decisions:
        if decision.reason:
            drops.add(decision.reason, f"{decision.instance_id} {decision.detail and f'({decision.detail})'}".strip())
    for line in drops.lines():
        click.echo(line, err=True)
    if all(decision.reason == UNCHECKED for decision in decisions):
        raise click.ClickException("No task could be set up, so nothing was written.")
    kept = write_rows((task.row for task, made in zip(candidates, decisions, strict=True) if not made.reason), out)
    click.echo(f"Kept {kept} of {len(candidates)} tasks in {out}. Each decision is in {log}")


@command.command("from-git")
@click.argument("repository")
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for train.jsonl and validation.jsonl.",
)
@_REPOS
@click.option("--revision", default="HEAD", show_default=True, help="The branch, tag or commit whose history is read.")
@click.option("--pattern", default=_FIX, show_default=True, help="Matches the subject of a fix, in any letter case.")
@click.option("--count", type=click.IntRange(min=2), help="Stop at this many tasks, the newest.")
@click.option(
    "--validation-from",
    type=click.DateTime(["%Y-%m-%d"]),
    help="Fixes from this day on (UTC) are for validation. By default, the newest tenth.",
)
def from_git(
    repository: str,
    out: Path,
    repos: str | None,
    revision: str,
    pattern: str,
    count: int | None,
    validation_from: datetime | None,
) -> None:
    """Turn the bug-fix commits of REPOSITORY, a folder or OWNER/NAME, into labelled tasks, split by date."""
    from codescout_jax.curation.drops import Drops
    from codescout_jax.curation.history import fix_rows, name_folder, split_by_date
    from codescout_jax.tasks.rows import write_rows

    try:
        fix = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}", param_hint="--pattern") from error
    if repos is None and Path(repository).is_dir():
        repos, repository = name_folder(Path(repository), out)
    git_dir, head = _repositories(repos).resolve(repository, revision)
    drops = Drops()
    rows = list(islice(fix_rows(git_dir, repository, head, fix, drops), count))
    for line in drops.lines():
        click.echo(line, err=True)
    if not rows:
        raise click.ClickException(f"No commit of {repository} makes a task. Try a wider --pattern, or a full clone.")
    overrides = [f"repos.source={repos}"] if repos else []
    for name, split in zip(("train", "validation"), split_by_date(rows, validation_from), strict=True):
        write_rows(split, path := out / f"{name}.jsonl")
        click.echo(f"{name}: {len(split)} tasks, {split[0]['created_at'][:10]} to {split[-1]['created_at'][:10]}")
        overrides.append(f"data.{name}={path}")
    click.echo(f"Train with {shlex.join(overrides)}")


def _check_output(out: Path, tasks: str = "") -> None:
    """Before the work, which can take hours."""
    if out.suffix not in (".jsonl", ".ndjson"):
        raise click.ClickException(f"The output is JSON Lines: name it {out.stem}.jsonl, not {out.name}.")
    if tasks and Path(tasks).exists() and out.exists() and out.samefile(tasks):
        raise click.UsageError("--out is the input, and the rows that are dropped would be lost. Name a new file.")


def _repositories(source: str | None) -> "Repositories":
    from codescout_jax.config.data import RepoSettings
    from sandboxes.repositories import Repositories

    defaults = RepoSettings()
    return Repositories(source or defaults.source, defaults.cache_dir, int(defaults.cache_gb * 2**30))

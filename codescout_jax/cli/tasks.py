"""`codescout tasks`: make, label and check tasks."""

import re
import shlex
from datetime import datetime
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from codescout_jax.cli.grading import IMAGES, grading_options, make_grader
from codescout_jax.config.fixes import FIX_PATTERN, MIN_WORDS

if TYPE_CHECKING:
    from collections.abc import Iterator

    from codescout_jax.curation.drops import Drops
    from codescout_jax.curation.history.rewriting import Rewriter
    from codescout_jax.tasks.task import Task
    from sandboxes.repositories import Repositories

_REPOS = click.option(
    "--repos", help="A URL pattern with {repo}, or a folder of repositories. By default, GitHub."
)
_OUT = click.option(
    "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A .jsonl file."
)


@click.group()
def command() -> None:
    """Make tasks from source or from a git history, label them, and check them."""


@command.command()
@click.argument("sources", nargs=-1, required=True)
@_OUT
@click.option(
    "--count", type=click.IntRange(min=1), default=64, show_default=True, help="Tasks to make."
)
@click.option(
    "--seed",
    type=int,
    default=0,
    show_default=True,
    help="The same seed and source give the same tasks.",
)
@click.option(
    "--name-function/--no-name-function",
    default=True,
    help="Name the function, or only quote its docstring.",
)
@click.option(
    "--repos",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the repositories in this folder, to use as repos.source on any machine. "
    "By default, in the cache.",
)
@click.option(
    "--find-tests",
    is_flag=True,
    help="Run the source's tests and keep bugs that break some: repair tasks.",
)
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
    """Put one bug a task into SOURCES: folders of Python source, or installed packages.

    They are not changed.
    """
    from codescout_jax.config.data import InjectSettings
    from codescout_jax.curation.inject import inject_rows
    from codescout_jax.tasks.rows import write_rows

    settings = InjectSettings(
        inject=sources, count=count, name_function=name_function, find_tests=find_tests
    )
    grader = make_grader(str(repos) if repos else None, **grading) if find_tests else None
    _check_output(out)
    rows = inject_rows(settings, seed, cache_dir=None, store=repos, grader=grader)
    written = write_rows(rows, out)
    repos_override = f" repos.source={repos}" if repos else ""
    click.echo(f"Wrote {written} tasks. Train with data.train={out}{repos_override}")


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
@click.option(
    "--tasks",
    required=True,
    help="A task file, folder or hub data set, with FAIL_TO_PASS and PASS_TO_PASS; "
    "or a folder of Harbor tasks.",
)
@_OUT
@_REPOS
@click.option(
    "--repeats",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    help="Runs with the bug, and runs without.",
)
@click.option("--limit", type=click.IntRange(min=1), help="Check only the first tasks, this many.")
@click.option(
    "--repo",
    "only",
    multiple=True,
    metavar="PATTERN",
    help="Check only tasks whose `repo` holds this text or matches it, with *. Can be repeated.",
)
@click.option(
    "--prune",
    is_flag=True,
    help="Take out tests that are flaky or fail without the bug, and keep their task.",
)
@IMAGES
@grading_options
def check(
    tasks: str,
    out: Path,
    repos: str | None,
    repeats: int,
    limit: int | None,
    only: tuple[str, ...],
    prune: bool,
    **grading: Any,
) -> None:
    """Keep the repair tasks whose tests fail with the bug and pass without it, every time.

    Of Harbor tasks, keep those that can be played here, and whose solutions pass.

    Each decision goes, with its reason, to a .log file beside --out. The same command resumes from
    that file.
    """
    import asyncio

    from codescout_jax.curation.check import UNCHECKED, check_tasks
    from codescout_jax.curation.drops import Drops
    from codescout_jax.tasks.read import stream_tasks
    from codescout_jax.tasks.rows import write_rows

    _check_output(out, tasks)

    def candidates(warn: bool) -> "Iterator[Task]":
        for task in stream_tasks(tasks, warn=warn):
            if not only or any(fnmatch(task.repo.lower(), f"*{own.lower()}*") for own in only):
                yield task

    grader = make_grader(repos, **grading)
    log = out.with_name(f"{out.name}.log")
    # An option that is newer than the log's format counts only when it is on.
    uncounted = {"workers"} if grading["test_network"] else {"workers", "test_network"}
    setup = repr(sorted(option for option in grading.items() if option[0] not in uncounted))
    chosen = islice(candidates(warn=True), limit)
    decisions = asyncio.run(check_tasks(chosen, grader, repeats, log, setup, prune))
    if not decisions:
        raise click.ClickException(f"No task of {tasks} has a `repo` like {', '.join(only)}.")
    drops = Drops()
    for decision in decisions:
        if decision.reason:
            detail = f" ({decision.detail})" if decision.detail else ""
            drops.add(decision.reason, decision.instance_id + detail)
    for line in drops.lines():
        click.echo(line, err=True)
    if all(decision.reason == UNCHECKED for decision in decisions):
        raise click.ClickException("No task could be set up, so nothing was written.")
    decided = zip(islice(candidates(warn=False), limit), decisions, strict=True)
    kept = write_rows((own.row_of(task) for task, own in decided if not own.reason), out)
    pruned = [len(decision.pruned) for decision in decisions if decision.pruned]
    if pruned:
        click.echo(f"Pruned {sum(pruned)} tests from {len(pruned)} tasks.", err=True)
    click.echo(f"Kept {kept} of {len(decisions)} tasks in {out}. Each decision is in {log}")


@command.command("from-git")
@click.argument("repositories", nargs=-1, required=True)
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for train.jsonl and validation.jsonl.",
)
@_REPOS
@click.option(
    "--revision",
    default="HEAD",
    show_default=True,
    help="The branch, tag or commit whose history is read.",
)
@click.option(
    "--pattern",
    default=FIX_PATTERN,
    show_default=True,
    help="Matches the subject, the `Fixes #N` or the changelog entry of a fix, in any letter case.",
)
@click.option(
    "--count",
    type=click.IntRange(min=2),
    help="Stop at this many tasks, the newest, shared evenly among repositories.",
)
@click.option(
    "--validation-from",
    type=click.DateTime(["%Y-%m-%d"]),
    help="Fixes from this day on (UTC) are for validation. By default, the newest tenth.",
)
@click.option(
    "--min-words",
    type=click.IntRange(min=1),
    default=MIN_WORDS,
    show_default=True,
    help="A shorter text is too vague.",
)
@click.option(
    "--issues",
    multiple=True,
    metavar="[OWNER/NAME=]FILE",
    help="The JSON of `gh issue list --state all --json number,title,body,url`. Can be repeated.",
)
@click.option(
    "--endpoint",
    metavar="URL",
    help="An OpenAI-compatible base URL. "
    "Its model is sent each fix's patch, and rewrites it as a symptom report.",
)
@click.option(
    "--model", help="The name of the endpoint's model. A key goes in CODESCOUT_ENDPOINT_KEY."
)
@click.option(
    "--repair",
    is_flag=True,
    help="Make repair tasks, of the commits that change code and tests. Their tests are run. "
    "--pattern and --min-words then hold only if you give them.",
)
@grading_options
def from_git(
    repositories: tuple[str, ...],
    out: Path,
    repos: str | None,
    revision: str,
    pattern: str,
    count: int | None,
    validation_from: datetime | None,
    min_words: int,
    issues: tuple[str, ...],
    endpoint: str | None,
    model: str | None,
    repair: bool,
    **grading: Any,
) -> None:
    """Turn the bug fixes of REPOSITORIES into labelled tasks, split by date.

    Each is a folder, a URL or OWNER/NAME[@REVISION].
    """
    from codescout_jax.curation.drops import Drops
    from codescout_jax.curation.history.issues import Tracker, read_issues
    from codescout_jax.curation.history.locations import common_source, locate, origin_names
    from codescout_jax.curation.history.mining import History, Rules, fix_rows
    from codescout_jax.curation.history.repairs import with_tests
    from codescout_jax.curation.history.selection import describe, in_turn, split_by_date
    from codescout_jax.tasks.rows import write_rows

    if repair:  # The tests tell what a commit does, whatever its message says.
        pattern = pattern if _is_given("pattern") else ""
        min_words = min_words if _is_given("min_words") else 1
    rules = Rules(_compile_pattern(pattern), min_words, endpoint is not None, repair)
    drops = Drops()
    rewriter = _rewriter(endpoint, model, out, min_words, drops)
    found = [locate(repository, repos, revision, out) for repository in repositories]
    source = common_source(found, out)
    trackers = {}
    for each in found:
        names = (each.repo, *origin_names(each.git_dir))
        trackers[each.repo] = Tracker({name.lower() for name in names})
    read_issues(issues, trackers, drops)

    histories = [History(each.repo, each.git_dir, each.head, trackers[each.repo]) for each in found]
    stream = in_turn(fix_rows(history, rules, drops) for history in histories)
    if repair:
        stream = with_tests(stream, make_grader(source, **grading), drops)
    rows = list(islice(rewriter.rewrite(stream) if rewriter else stream, count))
    for line in drops.lines():
        click.echo(line, err=True)
    if not rows:
        raise click.ClickException(
            f"No commit of {', '.join(trackers)} makes a task. "
            "Try a wider --pattern, a lower --min-words, --issues, --endpoint, or a full clone."
        )
    for line in describe(rows, list(trackers)):
        click.echo(line, err=True)
    if issues and all(row["text_source"] != "issue" for row in rows):
        click.echo(
            "No task has a text from --issues. gh lists closed issues only with --state all.",
            err=True,
        )

    overrides = [f"repos.source={source}"] if source else []
    if repair:
        overrides.append("env.kind=repair")
        overrides += [f"sandbox.python={grading['python']}"] if grading["python"] else []
    train, validation = split_by_date(rows, validation_from)
    for name, split in (("train", train), ("validation", validation)):
        path = out / f"{name}.jsonl"
        write_rows(split, path)
        first_day = split[0]["created_at"][:10]
        last_day = split[-1]["created_at"][:10]
        click.echo(f"{name}: {len(split)} tasks, {first_day} to {last_day}")
        overrides.append(f"data.{name}={path}")
    click.echo(f"Train with {shlex.join(overrides)}")


def _is_given(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is not click.core.ParameterSource.DEFAULT


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        message = f"not a regular expression: {error}"
        raise click.BadParameter(message, param_hint="--pattern") from error


def _rewriter(
    url: str | None, model: str | None, out: Path, min_words: int, drops: "Drops"
) -> "Rewriter | None":
    if url is None and model is None:
        return None
    if not url or not model:
        raise click.UsageError(
            "--endpoint and --model go together: the server's URL, and the name of its model."
        )
    from pydantic import ValidationError

    from codescout_jax.config.evaluation import EvalSettings
    from codescout_jax.curation.history.rewriting import Rewriter

    try:
        checked = EvalSettings(endpoint=url).endpoint
    except ValidationError as error:
        # Pydantic's whole message would repeat a password in the URL.
        cause = error.errors()[0]["ctx"]["error"]
        raise click.BadParameter(str(cause), param_hint="--endpoint") from None
    return Rewriter(str(checked), model, out, min_words, drops)


def _check_output(out: Path, tasks: str = "") -> None:
    """Refuse a bad --out before the work begins, as that can take hours."""
    if out.suffix not in (".jsonl", ".ndjson"):
        raise click.ClickException(
            f"The output is JSON Lines: name it {out.stem}.jsonl, not {out.name}."
        )
    if tasks and Path(tasks).exists() and out.exists() and out.samefile(tasks):
        raise click.UsageError(
            "--out is the input, and the rows that are dropped would be lost. Name a new file."
        )


def _repositories(source: str | None) -> "Repositories":
    from codescout_jax.config.data import RepoSettings
    from sandboxes.repositories import Repositories

    defaults = RepoSettings()
    cache_bytes = int(defaults.cache_gb * 2**30)
    return Repositories(source or defaults.source, defaults.cache_dir, cache_bytes)

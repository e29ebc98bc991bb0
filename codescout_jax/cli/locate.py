"""`codescout locate`."""

import codecs
import json
import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, BinaryIO

import click

if TYPE_CHECKING:
    from codescout_jax.config.root import Config
    from codescout_jax.evaluation.lines import CodeLocation

_NO_ANSWER = {
    "finished": "The model named no location.",
    "no_tool_call": "The model stopped without an answer. Was it trained for this task?",
    "turn_limit": "The model used up its turns without an answer. Raise rollout.max_turns.",
    "context_limit": "The model filled its context without an answer. Raise rollout.context.",
}


@click.command()
@click.option(
    "--model", required=True, help="A hub name, a model's folder, a run's folder, or bm25."
)
@click.option(
    "--repo",
    required=True,
    metavar="DIR",
    help="The code to search, as it is now. It is only read.",
)
@click.option(
    "--issue", required=True, type=click.File("rb"), help="A text file, or - for standard input."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(
    model: str, repo: str, issue: BinaryIO, as_json: bool, overrides: tuple[str, ...]
) -> None:
    """Find the code that an issue is about, with line numbers."""
    from codescout_jax.evaluation.locate import locate

    text = _read_issue(issue)
    # SIGTERM becomes an exception, so that the temporary copy of the code is removed.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        answer = locate(model, repo, text, overrides, _prepare_jax)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if not answer.locations:
        click.echo(_NO_ANSWER[answer.ending], err=True)
    if as_json:
        click.echo(json.dumps(asdict(answer)))
        return
    for place in answer.locations:
        click.echo(_describe(place))


def _prepare_jax(config: "Config") -> None:
    from codescout_jax.evaluation.subjects import prepare_jax

    prepare_jax(config.model, config.engine, config.eval)


def _describe(place: "CodeLocation") -> str:
    lines = f":{place.start_line}-{place.end_line}" if place.start_line else ""
    name = ".".join(filter(None, (place.class_name, place.function_name)))
    warning = "DOES NOT EXIST: " if place.exists is False else ""
    note = f"({warning}{place.note})" if place.note else ""
    text = "  ".join(filter(None, (place.file + lines, name, note)))
    # A model wrote the names, and a terminal would obey any escape codes in them.
    return text if text.isprintable() else ascii(text)


def _read_issue(file: BinaryIO) -> str:
    from codescout_jax.tasks.read import MAX_ISSUE_CHARS

    data = file.read(4 * MAX_ISSUE_CHARS + 4)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError as error:
        raise click.ClickException(
            f"The issue is not UTF-8 text ({error}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise click.ClickException(
            "The issue holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")

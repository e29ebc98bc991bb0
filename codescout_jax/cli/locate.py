"""`codescout locate`."""

import codecs
import json
import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, BinaryIO

import click

from codescout_jax.console import printable

if TYPE_CHECKING:
    from codescout_jax.chat.messages import Message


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
@click.option("--transcript", is_flag=True, help="Also show the search, on standard error.")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(
    model: str,
    repo: str,
    issue: BinaryIO,
    as_json: bool,
    transcript: bool,
    overrides: tuple[str, ...],
) -> None:
    """Find the code that an issue is about, with line numbers."""
    from codescout_jax.serving.answers import NO_ANSWER, describe
    from codescout_jax.serving.scout import CommandScout, check_query

    text = _read_issue(issue)
    check_query(text)
    # SIGTERM becomes an exception, so that the temporary copy of the code is removed.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with CommandScout(model, repo, overrides, watch=False) as scout:
            answer, messages = scout.search(text)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if transcript:
        _show(messages)
    if not answer.locations:
        click.echo(NO_ANSWER[answer.ending], err=True)
    if as_json:
        click.echo(json.dumps(asdict(answer)))
        return
    for place in answer.locations:
        click.echo(describe(place))


def _show(messages: list["Message"]) -> None:
    if not messages:
        click.echo("The keyword search takes no turns, so there is no transcript.", err=True)
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        texts = [message.get("reasoning_content"), message["content"]]
        texts += [
            f"{own['name']} {json.dumps(own['arguments'], ensure_ascii=False)}" for own in calls
        ]
        lines = [f"--- {message['role']}", *filter(None, texts)]
        click.echo(printable("\n".join(lines)), err=True)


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

"""`codescout inspect`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from codescout_jax.errors import CodeScoutError

if TYPE_CHECKING:
    from codescout_jax.chat.template import Chat
    from codescout_jax.config.root import Config
    from codescout_jax.data.conversations import Conversation

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command()
@click.argument("file")
@click.option(
    "--model",
    help="A hub name or folder, for its tokenizer and chat template. No weights are fetched.",
)
@click.option(
    "--config",
    "name",
    metavar="NAME_OR_FILE",
    help="Take the model and the `sft` settings from a recipe.",
)
@click.option("--history", type=click.Choice(["verbatim", "template"]), help="As sft.history.")
@click.option(
    "--row",
    "rows",
    type=click.IntRange(min=0),
    multiple=True,
    help="Only this row, from 0. Repeatable.",
)
@click.option(
    "--as-sft", is_flag=True, help="Encode stored episodes again from their messages, as RFT does."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def command(
    file: str,
    model: str | None,
    name: str | None,
    history: Any,
    rows: tuple[int, ...],
    as_sft: bool,
    as_json: bool,
) -> None:
    """Show conversations or stored episodes, with the trained tokens highlighted."""
    if not model and not name:
        raise click.UsageError("Give --model, or --config to use a recipe's.")
    from codescout_jax.config.load import load_config
    from codescout_jax.data.encoding import demonstration
    from codescout_jax.episodes.view import view

    config = load_config(name) if name else None
    sft = config.sft if config else None
    chat, results = _load_chat(model, config), []
    for conversation in _chosen(file, set(rows)):
        place, episode, limit = conversation.row.place, conversation.stored, None
        if episode is None or (as_sft and not conversation.flaw):
            episode = demonstration(
                chat, place, *conversation.parse(), history or (sft.history if sft else "verbatim")
            )
            limit = config.sft_tokens if config and sft else None
        elif as_sft:
            episode.calls, episode.untrained = [], conversation.flaw
        elif any(
            call.text and chat.encoder.decode(call.sampled) != call.text for call in episode.calls
        ):
            raise CodeScoutError(
                f"{place} was sampled with another tokenizer. Give its own --model, or --as-sft."
            )
        shown = {"source": place} | view(episode, chat.encoder.decode, limit)
        if as_json:
            results.append(shown)
        else:
            _print(shown)
    if as_json:
        click.echo(json.dumps(results))


def _load_chat(model: str | None, config: "Config | None") -> "Chat":
    from codescout_jax.chat.template import Chat
    from codescout_jax.config.model import ModelSettings
    from codescout_jax.models.source import ModelSource
    from codescout_jax.runs.agent_settings import read_agent_settings

    settings = config.model if config and not model else ModelSettings(path=str(model))
    folder = Path(settings.path).expanduser()
    if not folder.is_dir():  # A folder needs only its tokenizer files.
        folder = ModelSource.open(settings, weights=False).folder
    trained_with = read_agent_settings(folder).get("model", {}).get("template_args")
    return Chat.load(folder, config.model.template_args if config else trained_with)


def _chosen(file: str, rows: set[int]) -> Iterator["Conversation"]:
    from codescout_jax.data.conversations import read_conversations

    count = 0
    for count, conversation in enumerate(read_conversations(file), 1):
        if not rows or count - 1 in rows:
            yield conversation
        if rows and count > max(rows):
            return
    if rows or not count:
        raise CodeScoutError(
            f"{file} has {count} rows" + (f", so there is no row {max(rows)}." if rows else ".")
        )


def _print(shown: dict[str, Any]) -> None:
    """Brackets as well as colour, so that the mask survives a pipe."""
    title = f"{shown['source']}: {shown['trained_tokens']} of {shown['tokens']} tokens trained"
    click.secho(
        _visible(title + (f" ({shown['untrained']})" if shown["untrained"] else "")), bold=True
    )
    for turn in shown["turns"]:
        if turn["rewound_tokens"]:
            click.secho(
                f"\n[a branch: without the last {turn['rewound_tokens']} tokens above]", fg="yellow"
            )
        click.secho(_visible(turn["context_text"]), dim=True, nl=False)
        if turn["trained_text"]:
            click.secho(f"⟦{_visible(turn['trained_text'])}⟧", fg="green", bold=True, nl=False)
        click.secho(_visible(turn["untrained_text"]), fg="red", nl=False)
    click.echo("\n")


def _visible(text: str) -> str:
    """Tool output is full of escape codes, which could recolour the mask."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)

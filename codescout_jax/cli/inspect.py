"""`codescout inspect`."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from codescout_jax.console import printable
from codescout_jax.errors import CodeScoutError

if TYPE_CHECKING:
    from codescout_jax.chat.template import Chat
    from codescout_jax.config.model import ModelSettings
    from codescout_jax.data.conversations import Conversation, Reading
    from codescout_jax.episodes.records import Episode

logger = logging.getLogger(__name__)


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
    from codescout_jax.config.sft import SftSettings
    from codescout_jax.data.conversations import Ignored
    from codescout_jax.episodes.view import view

    config = load_config(name) if name else None
    chat = _load_chat(model, config.model if config else None)
    sft = SftSettings()
    max_tokens = None
    if config and config.sft:
        # Rows that training would filter out have a mask too.
        sft = config.sft.model_copy(update={"min_reward": None, "reward_part": None})
        max_tokens = config.sft_tokens
    if history:
        sft = sft.model_copy(update={"history": history})

    results = []
    ignored = Ignored()
    for index, conversation in _chosen(file, rows):
        place = conversation.row.place
        unused: list[str] = []
        if conversation.stored is None or as_sft:
            reading = conversation.read(sft)
            ignored.add(reading)
            unused = sorted(reading.ignored)
            mask = view(_encoded(reading, chat), chat.encoder.decode, max_tokens)
        else:
            _check_tokenizer(conversation.stored, chat, place)
            mask = view(conversation.stored, chat.encoder.decode)
        shown = {"source": place, "row": index, "ignored": unused} | mask
        if as_json:
            results.append(shown)
        else:
            _print(shown)
    for line in ignored.lines():
        logger.warning(line)
    if as_json:
        click.echo(json.dumps(results))


def _encoded(reading: "Reading", chat: "Chat") -> "Episode":
    """The row as SFT trains on it, before any cut to length. One that is left out has no calls."""
    from codescout_jax.data.encoding import demonstration
    from codescout_jax.episodes.records import Episode

    written = reading.written
    if reading.left_out:
        return Episode(written.name, untrained=reading.left_out)
    return demonstration(chat, written.name, written.messages, written.tools, written.history)


def _load_chat(model: str | None, of_recipe: "ModelSettings | None") -> "Chat":
    """`--model` replaces the recipe's tokenizer, but not its template arguments."""
    from codescout_jax.chat.template import Chat
    from codescout_jax.config.model import ModelSettings
    from codescout_jax.models.source import ModelSource
    from codescout_jax.runs.agent_settings import read_agent_settings

    settings = of_recipe if of_recipe and not model else ModelSettings(path=str(model))
    folder = Path(settings.path).expanduser()
    if not folder.is_dir():  # A folder needs only its tokenizer files.
        folder = ModelSource.open(settings, weights=False).folder
    trained_with = read_agent_settings(folder).get("model", {}).get("template_args")
    return Chat.load(folder, of_recipe.template_args if of_recipe else trained_with)


def _chosen(file: str, rows: tuple[int, ...]) -> Iterator[tuple[int, "Conversation"]]:
    from codescout_jax.data.conversations import ChosenRows

    chosen = ChosenRows(file, rows)
    for index, conversation in chosen:
        yield index, conversation
        if rows and index == max(rows):
            return  # The rest of the file, which may be long, is not read.
    if chosen.missing is not None:
        raise CodeScoutError(
            f"{file} has {chosen.rows_read} rows, so there is no row {chosen.missing}."
        )
    if not chosen.rows_read:
        raise CodeScoutError(f"{file} has 0 rows.")


def _check_tokenizer(episode: "Episode", chat: "Chat", place: str) -> None:
    if any(call.text and chat.encoder.decode(call.sampled) != call.text for call in episode.calls):
        raise CodeScoutError(
            f"{place} was sampled with another tokenizer. Give its own --model, or --as-sft."
        )


def _print(shown: dict[str, Any]) -> None:
    """Trained text gets brackets as well as colour, so that the mask survives a pipe."""
    title = shown["source"]
    if f", row {shown['row']}" not in title:
        title += f" (row {shown['row']})"
    title += f": {shown['trained_tokens']} of {shown['tokens']} tokens trained"
    if shown["untrained"]:
        title += f" ({shown['untrained']})"
    click.secho(printable(title), bold=True)
    for turn in shown["turns"]:
        rewound = turn["rewound_tokens"]
        if rewound:
            click.secho(f"\n[a branch: without the last {rewound} tokens above]", fg="yellow")
        click.secho(printable(turn["context_text"]), dim=True, nl=False)
        if turn["trained_text"]:
            click.secho(f"⟦{printable(turn['trained_text'])}⟧", fg="green", bold=True, nl=False)
        click.secho(printable(turn["untrained_text"]), fg="red", nl=False)
    click.echo("\n")

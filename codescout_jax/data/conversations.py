"""Conversations to learn from, read as a stream: users' rows, or the episodes that a run stored."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codescout_jax.chat.conversations import MESSAGE_COLUMNS, Reader
from codescout_jax.config.sft import SftSettings
from codescout_jax.data.encoding import Written
from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.episodes.store import is_episode_file, read_groups
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import VALIDATION, RunFolder
from codescout_jax.tasks.rows import Row, read_rows
from codescout_jax.tasks.shards import find_files

logger = logging.getLogger(__name__)

_ROUNDING = 1e-9  # A reward is a sum of floats.


@dataclass(frozen=True)
class Reading:
    """What SFT makes of a row."""

    written: Written
    left_out: str | None = None
    """Why it isn't trained on."""
    ignored: Collection[str] = ()
    """What the row holds that is not used."""


@dataclass(frozen=True)
class Conversation:
    """One row of SFT data.

    It is checked only as far as it is used, so a row that a subset leaves out can't stop a run.
    """

    row: Row
    stored: Episode | None = None
    """The episode that it came from, with the ids that its own model sampled."""

    def read(self, settings: SftSettings, unread: Collection[str] = ()) -> Reading:
        """The row in our own form, whichever layout it has, without the fields in `unread`."""
        place = self.row.place
        reason = self._reason_to_skip(settings)
        if reason:
            return Reading(Written(place, ()), reason)
        if self.stored:
            stored = self.stored
            return Reading(Written(place, stored.messages, stored.tools, settings.history))
        reader = Reader(unread)
        try:
            messages, tools = reader.row(self.row.values)
        except CodeScoutError as error:
            raise self.row.error(str(error)) from error
        turns = [message for message in messages if message["role"] == "assistant"]
        if turns and not any(turn.get("train", True) for turn in turns):
            reason = "every assistant turn is flagged as not trained"
        return Reading(Written(place, messages, tools, settings.history), reason, reader.ignored)

    def reward(self, part: str | None = None) -> float:
        """The whole reward, or the part of it that is named."""
        name = part or "reward"
        holder = self.row.values.get("reward_parts") if part else self.row.values
        values = holder if isinstance(holder, dict) else {}
        try:
            reward = float(values[name])
        except (KeyError, TypeError, ValueError):
            reward = math.nan
        if math.isnan(reward):
            key = "reward_part" if part else "min_reward"
            if name in values:
                found = f"It is {values[name]!r:.40}"
            else:
                found = f"There are: {', '.join(values) or 'none'}"
            raise self.row.error(f"sft.{key} needs a number under `{name}`. {found}.")
        return reward

    @property
    def flaw(self) -> str | None:
        """Why a stored episode's messages can't stand for what its model did."""
        if not self.stored:
            return None
        if self.stored.ending == Ending.FAILED:
            return "lost to the infrastructure"
        if "proxy/forks" in self.stored.stats:
            return "recorded by the proxy, whose messages are only for display"
        turns = [message for message in self.stored.messages if message["role"] == "assistant"]
        calls = [call for turn in turns for call in turn.get("tool_calls") or ()]
        if any(not call["function"]["name"] for call in calls):
            return "a tool call could not be read"
        return None if turns else "no assistant turn"

    def _reason_to_skip(self, settings: SftSettings) -> str | None:
        flaw = self.flaw
        if flaw or settings.min_reward is None:
            return flaw
        is_low = self.reward(settings.reward_part) < settings.min_reward - _ROUNDING
        return "reward under sft.min_reward" if is_low else None


class Ignored:
    """A tally of what rows hold that is not used."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, reading: Reading) -> None:
        """Count a row."""
        for what in sorted(reading.ignored):
            self._counts[what] += 1
            self._first.setdefault(what, reading.written.name)

    def lines(self) -> list[str]:
        """One warning for each kind."""
        return [
            f"Ignored in {count} {'row' if count == 1 else 'rows'}: {what} "
            f"(first: {self._first[what]})."
            for what, count in self._counts.most_common()
        ]


class ChosenRows:
    """One pass over the rows that `indices` names, or over all if it is empty, in file order."""

    def __init__(self, source: str | Path, indices: Iterable[int]) -> None:
        self._source = source
        self._indices = set(indices)
        self.rows_read = 0
        """So far, chosen or not."""

    def __iter__(self) -> Iterator[tuple[int, Conversation]]:
        for index, conversation in enumerate(read_conversations(self._source)):
            self.rows_read = index + 1
            if not self._indices or index in self._indices:
                yield index, conversation

    @property
    def missing(self) -> int | None:
        """After the pass: the highest index asked for, if the source has no such row."""
        highest = max(self._indices, default=-1)
        return highest if highest >= self.rows_read else None


def read_conversations(source: str | Path) -> Iterator[Conversation]:
    """From what `read_rows` takes, a run's folder, its folder of episodes, or one episode file."""
    index = 0
    for path in _files(source):
        first = index
        is_stored = is_episode_file(path)
        for conversation in _stored_episodes(path) if is_stored else _written_rows(path):
            row = conversation.row
            if not row.place:
                # Rows that have no line are numbered as `sft.rows` and `inspect --row` take them.
                place = f"{source}, row {index} in {path.name}" if first else f"{path}, row {index}"
                task = f" ({conversation.stored.task_id})" if conversation.stored else ""
                row = Row(row.values, place + task)
            yield Conversation(row, conversation.stored)
            index += 1


def _stored_episodes(path: Path) -> Iterator[Conversation]:
    for group in read_groups(path):
        for episode in group.episodes:
            values = {"reward": episode.reward, "reward_parts": episode.reward_parts}
            yield Conversation(Row(values, place=""), episode)


def _written_rows(path: Path) -> Iterator[Conversation]:
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    for row in read_rows(path):
        yield Conversation(Row(_without_padding(row.values), place="") if is_parquet else row)


def _files(source: str | Path) -> list[Path]:
    """The source's files. From a folder of episodes, those of validations are left out."""
    folder = Path(source).expanduser()
    episodes = RunFolder(folder).episodes
    if episodes.is_dir():
        folder = episodes
    files = sorted(folder.glob("*.parquet")) if folder.is_dir() else []
    if not any(map(is_episode_file, files)):
        return find_files(str(source))
    if folder == RunFolder(folder.parent).episodes:
        for path in [path for path in files if not is_episode_file(path)]:
            logger.warning(
                "Skipped %s: it is no readable episode file. Restore or remove it.", path
            )
            files.remove(path)
    of_training = [path for path in files if not path.name.startswith(f"{VALIDATION}-")]
    if not of_training:
        raise CodeScoutError(
            f"{folder} holds only validation episodes. To use them all the same, name one file."
        )
    left_out = len(files) - len(of_training)
    if left_out:
        logger.info("%s: %d files of validation episodes are not read.", folder, left_out)
    return of_training


def _without_padding(value: Any, key: str = "") -> Any:
    """Remove the nulls that Parquet adds: it gives each object the keys of all in its column."""
    if isinstance(value, dict):
        is_message = key in MESSAGE_COLUMNS  # A message's content may truly be null.
        return {
            name: _without_padding(item, name)
            for name, item in value.items()
            if is_message or item is not None
        }
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], tuple):  # Arrow reads a map as a list of pairs.
        return {name: _without_padding(item) for name, item in value}
    return [_without_padding(item, key) for item in value]

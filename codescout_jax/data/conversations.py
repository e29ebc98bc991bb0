"""Conversations to learn from, read as a stream: users' rows, or the episodes that a run stored."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codescout_jax.chat.conversations import normalize_messages, normalize_tools
from codescout_jax.chat.messages import Message, Tool
from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.episodes.store import is_episode_file, read_groups
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import RunFolder
from codescout_jax.tasks.rows import Row, read_rows
from codescout_jax.tasks.shards import find_files

logger = logging.getLogger(__name__)

_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")


@dataclass(frozen=True)
class Conversation:
    """One row. It is checked only as far as it is used, so a row that a subset leaves out can't stop a run."""

    row: Row
    stored: Episode | None = None
    """The episode that it came from, with the ids that its own model sampled."""

    def parse(self) -> tuple[list[Message], list[Tool]]:
        if self.stored:
            return self.stored.messages, self.stored.tools
        values = self.row.values
        column = next((name for name in _MESSAGE_COLUMNS if values.get(name) is not None), None)
        if column is None:
            raise self.row.error(
                f"it has no `messages` or `conversations`. Its fields are: {', '.join(values)}."
            )
        try:
            messages = normalize_messages(values[column])
            if (
                values.get("system") and messages[0]["role"] != "system"
            ):  # ShareGPT keeps it in a column
                messages = (
                    normalize_messages([{"role": "system", "content": values["system"]}]) + messages
                )
            return messages, normalize_tools(values.get("tools"))
        except CodeScoutError as error:
            raise self.row.error(str(error)) from error

    def reward(self, part: str | None = None) -> float:
        name, values = (
            (part, self.row.values.get("reward_parts")) if part else ("reward", self.row.values)
        )
        values = values if isinstance(values, dict) else {}
        try:
            reward = float(values[name])
        except (KeyError, TypeError, ValueError):
            reward = math.nan
        if math.isnan(reward):
            key = "reward_part" if part else "min_reward"
            found = (
                f"It is {values[name]!r:.40}"
                if name in values
                else f"There are: {', '.join(values) or 'none'}"
            )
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
        if any(
            not call["function"]["name"] for turn in turns for call in turn.get("tool_calls") or ()
        ):
            return "a tool call could not be read"
        return None if turns else "no assistant turn"


def read_conversations(source: str | Path) -> Iterator[Conversation]:
    """From anything that `read_rows` takes, or from a run's folder, its episodes/ folder or one episode file."""
    for path in _files(source):
        if is_episode_file(path):
            episodes = (episode for group in read_groups(path) for episode in group.episodes)
            for number, episode in enumerate(episodes, 1):
                values = {"reward": episode.reward, "reward_parts": episode.reward_parts}
                yield Conversation(
                    Row(values, f"{path}, episode {number} ({episode.task_id})"), episode
                )
        else:
            with path.open("rb") as file:
                is_parquet = file.read(4) == b"PAR1"
            for row in read_rows(path):
                yield Conversation(
                    Row(_without_padding(row.values), row.place) if is_parquet else row
                )


def _files(source: str | Path) -> list[Path]:
    folder = Path(source).expanduser()
    episodes = RunFolder(folder).episodes
    folder = episodes if episodes.is_dir() else folder
    files = sorted(folder.glob("*.parquet")) if folder.is_dir() else []
    if not (files and is_episode_file(files[0])):
        return find_files(str(source))
    played = [path for path in files if not path.name.startswith("eval-")]
    if not played:
        raise CodeScoutError(
            f"{folder} holds only validation episodes. To use them all the same, name one file."
        )
    if len(played) < len(files):
        logger.info(
            "%s: %d files of validation episodes are not read.", folder, len(files) - len(played)
        )
    return played


def _without_padding(value: Any, key: str = "") -> Any:
    """Parquet gives each object of a column the keys of all the others, as nulls, which nobody wrote."""
    if isinstance(value, dict):
        is_message = key in _MESSAGE_COLUMNS  # whose content may truly be null
        return {
            name: _without_padding(item, name)
            for name, item in value.items()
            if is_message or item is not None
        }
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        return {name: _without_padding(item) for name, item in value}
    return [_without_padding(item, key) for item in value] if isinstance(value, list) else value

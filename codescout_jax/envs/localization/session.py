"""One localization episode: run the agent's tool calls, and grade its answer."""

import shlex
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field

from codescout_jax.chat.messages import Message, Reply, Tool, ToolCall
from codescout_jax.config.env import LocalizationSettings
from codescout_jax.envs.localization.answers import Location, score_levels, to_levels
from codescout_jax.envs.localization.search import (
    MAX_QUERY_CHARS,
    Indexes,
    describe_hits,
    location_of,
)
from codescout_jax.envs.localization.terminal import Command, Terminal
from codescout_jax.envs.protocol import Outcome
from codescout_jax.envs.rewards import Attempt, Rewards, TurnTokens
from codescout_jax.envs.tools import TOOL_COUNTERS, InvalidCallError, parse_call, tool_message
from codescout_jax.episodes.records import Ending
from codescout_jax.search.ranking import Ranker
from codescout_jax.tasks.task import Locations, Task
from sandboxes.protocol import WORKDIR
from sandboxes.threads import call_in_thread


class _Search(BaseModel):
    query: str = Field(max_length=MAX_QUERY_CHARS)


class _Finish(BaseModel):
    locations: list[Location]


class LocalizationSession:
    """A read-only terminal, `search` if it is on, and one answer."""

    def __init__(
        self,
        task: Task,
        terminal: Terminal,
        indexes: Indexes,
        *,
        messages: list[Message],
        tools: list[Tool],
        rewards: Rewards,
        settings: LocalizationSettings,
    ) -> None:
        self.messages = messages
        self.tools = tools
        self.tree = terminal.shell.tree
        self._task = task
        self._terminal = terminal
        self._indexes = indexes
        self._rewards = rewards
        self._settings = settings
        self._arguments: dict[str, type[BaseModel]] = {"terminal": terminal.arguments}
        if settings.search:
            self._arguments["search"] = _Search
        self._arguments["localization_finish"] = _Finish

        self._counts = dict.fromkeys(TOOL_COUNTERS, 0.0)
        self._outputs: list[str] = []
        self._ranker: Ranker | None = None
        self._searches = 0
        self._first_hit: Location | None = None
        self._answer: list[Location] | None = None
        self._void: str | None = None

    async def step(self, reply: Reply) -> list[Message] | Ending:
        """Run the reply's tool calls. An answer ends the episode, as does a reply with no call."""
        if not reply.tool_calls:
            return Ending.NO_TOOL_CALL
        self._counts["tools/calls"] += len(reply.tool_calls)
        calls = [self._parse(call, index) for index, call in enumerate(reply.tool_calls)]
        finish = next((call for call in calls if isinstance(call, _Finish)), None)
        if finish:
            self._answer = finish.locations
            self._void = _broken_rule(reply, finish.locations)
            return Ending.FINISHED
        # The calls share a shell, so they run in order: a `cd` holds for the next call.
        return [tool_message(await self._run(call)) for call in calls]

    async def grade(
        self,
        ending: Ending,
        turns: int,
        messages: Sequence[Message] = (),
        tokens: Sequence[TurnTokens] = (),
    ) -> Outcome:
        """Score the answer. One that is missing, or that broke a rule, counts as empty."""
        given = [location.model_dump(exclude_none=True) for location in self._answer or ()]
        found = Locations() if self._void else to_levels(self._answer or ())
        paths_exist = await self._all_exist({entry["file"] for entry in given})
        stats = self._counts | {
            "tools/novelty": _novelty(self._outputs),
            "answer/given": float(self._answer is not None),
            "answer/void": float(self._void is not None),
            "answer/wrong_paths": float(not paths_exist),
        }
        if self._settings.search:
            copied = self._first_hit is not None and found == to_levels([self._first_hit])
            stats |= {"tools/searches": float(self._searches), "answer/first_hit": float(copied)}
        for level, score in score_levels(found, self._task.gold or Locations()).items():
            stats |= {f"{measure}/{level}": value for measure, value in score._asdict().items()}
        attempt = Attempt(self._task, ending, turns, found, stats, messages, tokens)
        parts = await self._rewards.parts(attempt)
        info: dict[str, Any] = {"locations": given}
        if self._void:
            # Kept apart, so that predictions written from `locations` score as the episode did.
            info = {"locations": [], "void": {"reason": self._void, "locations": given}}
        # As in CodeScout, an episode out of turns lowers its group's mean, but has no loss.
        untrained = "turn_limit" if ending is Ending.TURN_LIMIT else None
        return Outcome(sum(parts.values()), parts, stats, info, untrained, answer=found)

    def _parse(self, call: ToolCall, index: int) -> BaseModel | str:
        """The call's arguments, or what to tell the agent."""
        limit = self._settings.max_calls_per_turn
        try:
            if index >= limit and not self._settings.as_codescout:
                raise InvalidCallError(f"Not run: a turn can have at most {limit} tool calls.")
            return parse_call(call, self._arguments)
        except InvalidCallError as error:
            return self._refuse(error)

    def _refuse(self, error: InvalidCallError) -> str:
        self._counts["tools/invalid"] += 1
        return f"Error: {error}"

    async def _run(self, call: BaseModel | str) -> str:
        try:
            if isinstance(call, Command):
                output = await self._terminal.run(call, self._counts)
            elif isinstance(call, _Search):
                output = await self._search(call.query)
            else:
                return str(call)
        except InvalidCallError as error:
            return self._refuse(error)
        self._outputs.append(output)
        return output

    async def _search(self, query: str) -> str:
        if self._ranker is None:
            index = await self._indexes.of_snapshot(self.tree)
            self._ranker = Ranker(index, self._task.problem_statement)
        search = partial(self._ranker.search, query, self._settings.search_hits)
        hits = await call_in_thread(search, "search")
        self._searches += 1
        if hits and self._first_hit is None:
            self._first_hit = location_of(hits[0])
        return describe_hits(hits)

    async def _all_exist(self, paths: set[str]) -> bool:
        """Whether all are files, spelled as labels are: `./a.py` and `/testbed/a.py` are not."""
        if any(part in ("", ".", "..") for path in paths for part in path.split("/")):
            return False
        if not paths:
            return True
        tests = " && ".join(f"-f {shlex.quote(f'{WORKDIR}/{path}')}" for path in paths)
        result = await self._terminal.shell.run(f"[[ {tests} ]]")
        return result.exit_code == 0


def _novelty(outputs: Sequence[str]) -> float:
    """The mean, over calls, of the share of a call's lines that no earlier call showed."""
    seen: set[str] = set()
    shares = []
    for output in outputs:
        lines = set(filter(_is_content, output.splitlines()))
        shares.append(len(lines - seen) / len(lines) if lines else 0.0)
        seen |= lines
    return fmean(shares) if shares else 0.0


def _is_content(line: str) -> bool:
    """Bracketed lines are the tool's own notes, such as `[no output]`."""
    is_note = line.startswith("[") and line.endswith("]")
    return bool(line.strip()) and not is_note


def _broken_rule(reply: Reply, answer: Sequence[Location]) -> str | None:
    if len(reply.tool_calls) > 1:
        return "the answer was not the only tool call of its turn"
    if reply.trailing:
        return "text followed the answer"
    if answer and not to_levels(answer).files:
        return "a file name was empty"
    return None

"""The localization environment: a read-only shell, and one answer that is scored against the task's labels."""

import logging
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from pydantic import BaseModel

from codescout_jax.chat.messages import Message, Reply, Tool, ToolCall
from codescout_jax.config.env import LocalizationSettings, RewardSettings
from codescout_jax.envs.localization.answers import Location, multilevel_localization_f1_reward, score_levels, to_levels
from codescout_jax.envs.localization.searcher import scripted_search
from codescout_jax.envs.prompts import Prompts
from codescout_jax.envs.protocol import Outcome
from codescout_jax.envs.rewards import Attempt, Rewards
from codescout_jax.envs.tools import TOOL_COUNTERS, InvalidCallError, parse_call, run_command, tool_message
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.episodes.records import Ending
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Locations, Task
from sandboxes.shell import WORKDIR, Shell

logger = logging.getLogger(__name__)


class _Terminal(BaseModel):
    command: str


class _Finish(BaseModel):
    locations: list[Location]


_TOOLS: dict[str, type[BaseModel]] = {"terminal": _Terminal, "localization_finish": _Finish}
_DEFAULT_REWARD = "multilevel_localization_f1_reward"


class LocalizationEnv:
    demonstrate = staticmethod(scripted_search)

    def __init__(
        self, settings: LocalizationSettings, rewards: Sequence[RewardSettings], workspaces: Workspaces
    ) -> None:
        self._settings, self._workspaces = settings, workspaces
        example = Attempt(Task("example", "An issue."), Ending.FINISHED, 1, Locations(), {})
        built_in = {_DEFAULT_REWARD: multilevel_localization_f1_reward}
        self._rewards = Rewards(rewards or [RewardSettings(fn=_DEFAULT_REWARD)], dict(built_in), example)
        self._prompts = Prompts(Path(__file__).with_name("prompts"), settings.prompts, _TOOLS)
        self._variables = {"workdir": WORKDIR, "turns": settings.prompt_turns, "max_calls": settings.max_calls_per_turn}
        self.last_turn_reminder = self._prompts.render("reminder", **self._variables)
        if not any(example.task.problem_statement in message["content"] for message in self._opening(example.task)):
            raise CodeScoutError(f"The prompts in {settings.prompts} never show the issue. Put in {{{{ issue }}}}.")

    def check(self, tasks: Sequence[Task]) -> None:
        if unlabelled := [task.instance_id for task in tasks if task.gold is None]:
            raise CodeScoutError(
                f"{len(unlabelled)} of {len(tasks)} tasks have no `file_changes` (first: {unlabelled[0]}), so no "
                "answer could be scored. Compute them from the patches with `codescout tasks label`."
            )
        if empty := [task.instance_id for task in tasks if task.gold == Locations()]:
            if len(empty) == len(tasks):
                raise CodeScoutError("Every task's `file_changes` is empty. Compute them with `codescout tasks label`.")
            logger.warning("%d task(s) have empty `file_changes` and always score 0 (first: %s).", len(empty), empty[0])
        self._workspaces.check()

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator["LocalizationSession"]:
        async with self._workspaces.shell(task) as shell:
            yield LocalizationSession(
                task, shell, self._opening(task), self._prompts.tools, self._rewards, self._settings.max_calls_per_turn
            )

    def _opening(self, task: Task) -> list[Message]:
        return self._prompts.opening(issue=task.problem_statement, **self._variables)


class LocalizationSession:
    def __init__(
        self, task: Task, shell: Shell, messages: list[Message], tools: list[Tool], rewards: Rewards, max_calls: int
    ) -> None:
        self.messages, self.tools = messages, tools
        self._task, self._shell, self._rewards, self._max_calls = task, shell, rewards, max_calls
        self._counts = dict.fromkeys(TOOL_COUNTERS, 0.0)
        self._answer: list[Location] | None = None
        self._void: str | None = None

    async def step(self, reply: Reply) -> list[Message] | Ending:
        if not reply.tool_calls:
            return Ending.NO_TOOL_CALL
        self._counts["tools/calls"] += len(reply.tool_calls)
        calls = [self._parse(call, index) for index, call in enumerate(reply.tool_calls)]
        if finish := next((call for call in calls if isinstance(call, _Finish)), None):
            self._answer, self._void = finish.locations, _broken_rule(reply, finish.locations)
            return Ending.FINISHED
        # One shell, so one after another: a `cd` holds for the next call.
        return [tool_message(await self._run(call)) for call in calls]

    async def grade(self, ending: Ending, turns: int) -> Outcome:
        given = [location.model_dump(exclude_none=True) for location in self._answer or ()]
        found = Locations() if self._void else to_levels(self._answer or ())
        stats = self._counts | {
            "answer/given": float(self._answer is not None),
            "answer/void": float(self._void is not None),
            "answer/wrong_paths": float(not await self._all_exist({entry["file"] for entry in given})),
        }
        for level, score in score_levels(found, self._task.gold or Locations()).items():
            stats |= {f"{measure}/{level}": value for measure, value in score._asdict().items()}
        parts = self._rewards.parts(Attempt(self._task, ending, turns, found, stats))
        # A void answer is kept apart, so that predictions written from `locations` score as the episode did.
        info = (
            {"locations": [], "void": {"reason": self._void, "locations": given}}
            if self._void
            else {"locations": given}
        )
        untrained = "turn_limit" if ending is Ending.TURN_LIMIT else None
        return Outcome(sum(parts.values()), parts, stats, dict(info), untrained)

    def _parse(self, call: ToolCall, index: int) -> BaseModel | str:
        """The call's arguments, or what to tell the agent."""
        try:
            if index >= self._max_calls:
                raise InvalidCallError(f"Not run: a turn can have at most {self._max_calls} tool calls.")
            return parse_call(call, _TOOLS)
        except InvalidCallError as error:
            self._counts["tools/invalid"] += 1
            return f"Error: {error}"

    async def _run(self, call: BaseModel | str) -> str:
        return await run_command(self._shell, call.command, self._counts) if isinstance(call, _Terminal) else str(call)

    async def _all_exist(self, paths: set[str]) -> bool:
        """As labels spell them: `./a.py` and `/testbed/a.py` are not paths of the repository."""
        if any(part in ("", ".", "..") for path in paths for part in path.split("/")):
            return False
        tests = " && ".join(f"-f {shlex.quote(f'{WORKDIR}/{path}')}" for path in paths)
        return not paths or (await self._shell.run(f"[[ {tests} ]]")).exit_code == 0


def _broken_rule(reply: Reply, answer: Sequence[Location]) -> str | None:
    if len(reply.tool_calls) > 1:
        return "the answer was not the only tool call of its turn"
    if reply.trailing:
        return "text followed the answer"
    if answer and not to_levels(answer).files:
        return "a file name was empty"
    return None

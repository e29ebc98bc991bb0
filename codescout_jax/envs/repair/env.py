"""The repair environment: a writable shell and an editor. The edits are graded as a patch."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from pydantic import BaseModel

from codescout_jax.chat.messages import Message, Reply, ToolCall
from codescout_jax.config.env import RepairSettings, RewardSettings
from codescout_jax.envs.localization.predictions import read_predictions
from codescout_jax.envs.prompts import Prompts
from codescout_jax.envs.protocol import Outcome
from codescout_jax.envs.repair.editor import Editor, EditorCall
from codescout_jax.envs.repair.fixer import scripted_repair
from codescout_jax.envs.repair.grading import Grader
from codescout_jax.envs.repair.verdict import named_tests, repair_rewards
from codescout_jax.envs.rewards import Attempt, TurnTokens
from codescout_jax.envs.tools import (
    TOOL_COUNTERS,
    InvalidCallError,
    parse_call,
    run_command,
    tool_message,
)
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.episodes.records import Ending
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.tasks.published import NEED_THE_INTERNET
from codescout_jax.tasks.task import Locations, Task
from sandboxes.changes import to_patch
from sandboxes.protocol import WORKDIR
from sandboxes.shell import Shell

logger = logging.getLogger(__name__)

_NAMES_KEPT = 20


class _Bash(BaseModel):
    command: str


_TOOLS: dict[str, type[BaseModel]] = {"bash": _Bash, "str_replace_editor": EditorCall}


class RepairEnv:
    """Change a repository so that its failing tests pass."""

    demonstrate = staticmethod(scripted_repair)

    def __init__(
        self, settings: RepairSettings, rewards: Sequence[RewardSettings], workspaces: Workspaces
    ) -> None:
        self.settings = settings
        self.workspaces = workspaces
        self.grader = Grader(workspaces, settings)
        self.rewards = repair_rewards(rewards)
        self.prompts = Prompts(Path(__file__).with_name("prompts"), settings.prompts, _TOOLS)
        self._scouted = read_predictions(settings.scout).answers if settings.scout else {}
        self._variables = {
            "workdir": WORKDIR,
            "turns": settings.prompt_turns,
            "max_calls": settings.max_calls_per_turn,
            "seconds": f"{workspaces.limits.seconds:g}",
        }
        self.last_turn_reminder = self.prompts.render("reminder", **self._variables)
        placeholders = {"issue": "<the issue>", "locations": ["<a location>"]}
        example = str(self.prompts.opening(**placeholders, **self._variables))
        if "<the issue>" not in example:
            raise CodeScoutError(
                f"The prompts in {settings.prompts} never show the issue. Put in {{{{ issue }}}}."
            )
        if settings.scout and "<a location>" not in example:
            raise CodeScoutError(
                f"env.scout is set, but the prompts in {settings.prompts} never show `locations`."
            )

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse tasks with no test to fix, and a machine that can't run their tests."""
        hopeless = [task.instance_id for task in tasks if not named_tests(task).to_fix]
        if hopeless:
            raise CodeScoutError(
                f"{len(hopeless)} of {len(tasks)} tasks have an empty FAIL_TO_PASS "
                f"(first: {hopeless[0]}), so they can't be resolved. "
                "Filter them out with `codescout tasks check`."
            )
        unscouted = [task.instance_id for task in tasks if task.instance_id not in self._scouted]
        if self.settings.scout and unscouted:
            if len(unscouted) == len(tasks):
                raise CodeScoutError(
                    f"env.scout: {self.settings.scout} has none of these tasks. "
                    "Run the scout on them."
                )
            logger.warning(
                "%d task(s) have no scout's prediction (first: %s).", len(unscouted), unscouted[0]
            )
        offline = sorted(NEED_THE_INTERNET.intersection(task.instance_id for task in tasks))
        if offline and not self.settings.test_network:
            logger.warning("Without env.test_network, these get no score: %s.", ", ".join(offline))
        self.workspaces.check_writable(tasks)

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator["RepairSession"]:
        """One episode, in a writable sandbox. The prompt has the scout's locations, if any."""
        locations = _most_specific(self._scouted.get(task.instance_id, Locations()))
        messages = self.prompts.opening(
            issue=task.problem_statement, locations=locations, **self._variables
        )
        async with self.workspaces.shell(task, writable=True) as shell:
            yield RepairSession(self, task, shell, messages)


class RepairSession:
    """One repair episode: run the agent's tool calls, and grade the files that it leaves."""

    def __init__(self, env: RepairEnv, task: Task, shell: Shell, messages: list[Message]) -> None:
        self.messages = messages
        self.tools = env.prompts.tools
        self._env = env
        self._task = task
        self._shell = shell
        self._editor = Editor(shell, env.workspaces.limits.output_bytes)
        self._counts = dict.fromkeys(TOOL_COUNTERS, 0.0)

    async def step(self, reply: Reply) -> list[Message] | Ending:
        """Run the reply's tool calls in order. A reply with none ends the episode."""
        if not reply.tool_calls:
            return Ending.FINISHED
        self._counts["tools/calls"] += len(reply.tool_calls)
        return [
            tool_message(await self._run(call, index))
            for index, call in enumerate(reply.tool_calls)
        ]

    async def grade(
        self,
        ending: Ending,
        turns: int,
        messages: Sequence[Message] = (),
        tokens: Sequence[TurnTokens] = (),
    ) -> Outcome:
        """An episode that was cut short is graded and trained like any other: its edits stand."""
        changes, left_out = await self._shell.finish()
        patch = await asyncio.to_thread(to_patch, self._shell.tree, changes)
        try:
            verdict = await self._env.grader.grade(self._task, patch)
        except InfrastructureError as error:
            error.patch = patch  # Another harness may be able to grade it.
            raise
        stats = self._counts | {
            "resolved": float(verdict.resolved),
            "tests/fail_to_pass": verdict.progress,
            "tests/pass_to_pass": verdict.maintenance,
            "tests/cut_short": float(bool(verdict.cut_short)),
            "tests/void": float(bool(verdict.void)),
            "patch/files": float(len(changes)),
            "patch/ignored": float(len(verdict.ignored)),
            "patch/left_out": float(len(left_out)),
        }
        attempt = Attempt(self._task, ending, turns, verdict, stats, messages, tokens)
        parts = await self._env.rewards.parts(attempt)
        notes = {
            "not_passed": _first_names(verdict.not_passed),
            "ignored": _first_names(verdict.ignored),
            "left_out": _first_names(left_out),
            "cut_short": verdict.cut_short,
            "void": _printable(verdict.void),
        }
        info = {"patch": patch} | {key: value for key, value in notes.items() if value}
        return Outcome(sum(parts.values()), parts, stats, info, answer=verdict)

    async def _run(self, call: ToolCall, index: int) -> str:
        limit = self._env.settings.max_calls_per_turn
        try:
            if index >= limit:
                raise InvalidCallError(f"Not run: a turn can have at most {limit} tool calls.")
            arguments = parse_call(call, _TOOLS)
            if isinstance(arguments, EditorCall):
                return await self._editor.run(arguments)
        except InvalidCallError as error:
            self._counts["tools/invalid"] += 1
            return f"Error: {error}"
        assert isinstance(arguments, _Bash)
        return await run_command(self._shell, arguments.command, self._counts)


def _most_specific(locations: Locations) -> list[str]:
    """Leaves out `a.py:C` and `a.py` if `a.py:C.f` is there, since it implies them."""
    names = locations.files | locations.modules | locations.functions

    def is_implied(name: str) -> bool:
        return any(other.startswith((f"{name}:", f"{name}.")) for other in names)

    return sorted(name for name in names if not is_implied(name))


def _first_names(names: Sequence[str]) -> list[str]:
    return [_printable(name) for name in names[:_NAMES_KEPT]]


def _printable(name: str) -> str:
    """A file's name need not be UTF-8, but an episode's record must be."""
    return name.encode(errors="replace").decode()

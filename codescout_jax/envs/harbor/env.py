"""The Harbor environment: a shell in the task's machine, and the reward that its tests write."""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from pydantic import BaseModel

from codescout_jax.chat.messages import Message, Reply, ToolCall
from codescout_jax.config.env import HarborSettings, RewardSettings
from codescout_jax.envs.harbor.checks import check_soundness, receipt
from codescout_jax.envs.harbor.definition import Definition, read_definition
from codescout_jax.envs.harbor.machines import UnplayableError
from codescout_jax.envs.harbor.solutions import solution_command
from codescout_jax.envs.harbor.trial import Trial, start_trial
from codescout_jax.envs.isolation import run_in_own_thread
from codescout_jax.envs.prompts import Prompts
from codescout_jax.envs.protocol import Outcome
from codescout_jax.envs.rewards import Attempt, Rewards, TurnTokens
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
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 5


class _Bash(BaseModel):
    command: str


def verifier(attempt: Attempt, name: str | None = None) -> float:
    """What the task's tests wrote, or the entry `name` of their reward.json."""
    if name is None:
        return attempt.stats["harbor/reward"]
    if attempt.answer and name not in attempt.answer:
        raise CodeScoutError(
            f"The tests of {attempt.task.instance_id} wrote no reward named {name!r}, "
            f"only {', '.join(attempt.answer)}."
        )
    return float(attempt.answer.get(name, 0))


class HarborEnv:
    """Do what a task's instruction says, in a terminal."""

    def __init__(
        self, settings: HarborSettings, rewards: Sequence[RewardSettings], workspaces: Workspaces
    ) -> None:
        self.settings = settings
        self.workspaces = workspaces
        example = Attempt(Task("example", "Do it."), Ending.FINISHED, 1, {}, {"harbor/reward": 0})
        entries = rewards or [RewardSettings(fn="verifier")]
        self.rewards = Rewards(entries, {"verifier": verifier}, example)
        self.prompts = Prompts(Path(__file__).with_name("prompts"), settings.prompts, ["bash"])
        self._variables = {
            "turns": settings.prompt_turns,
            "max_calls": settings.max_calls_per_turn,
            "seconds": f"{workspaces.limits.seconds:g}",
        }
        self.last_turn_reminder = self.prompts.render("reminder", **self._variables)
        if "<the issue>" not in str(self.prompts.opening(issue="<the issue>", **self._variables)):
            raise CodeScoutError(
                f"The prompts in {settings.prompts} never show the task. Put in {{{{ issue }}}}."
            )
        self._definitions: dict[tuple[str, ...], Definition] = {}

    def check(self, tasks: Sequence[Task]) -> None:
        """Name every task that can't be played here, by its reason."""
        self.check_machine()
        faults = self._faults_on_paper(tasks)
        if not faults and self.settings.check_solutions:
            faults = run_in_own_thread(self._faults_in_play(tasks))
        if faults:
            raise CodeScoutError(_describe(faults, len(tasks)))

    def check_machine(self) -> None:
        """Raise if no Harbor task could be played here."""
        self.workspaces.check()
        if not self.workspaces.isolation.has_own_paths:
            raise CodeScoutError(
                f"Harbor tasks need paths such as /app, which {self.workspaces.isolation} can't "
                "give. Use sandbox.isolation=bubblewrap or container, or restricted as root."
            )

    async def check_task(self, task: Task) -> None:
        """Raises UnplayableError. Once a task is found sound, it is not played for that again."""
        definition = await asyncio.to_thread(self._definition, task)
        keep = self.settings.keep_processes
        known = receipt(self.workspaces, task, keep_processes=keep)
        if known and known.exists():
            return
        await check_soundness(self.workspaces, definition, keep_processes=keep)
        if known:
            known.parent.mkdir(parents=True, exist_ok=True)
            known.touch()

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator["HarborSession"]:
        """One episode, in a machine of its own."""
        messages = self.prompts.opening(issue=task.problem_statement, **self._variables)
        try:
            definition = await asyncio.to_thread(self._definition, task)
            async with start_trial(self.workspaces, definition, definition.machine) as trial:
                yield HarborSession(self, task, trial, messages)
        except (InfrastructureError, UnplayableError) as error:
            raise InfrastructureError(f"{task.instance_id}: {error}") from error

    def demonstrator(self, task: Task) -> Callable[[list[Message]], Reply]:
        """A script that types the task's solution. Without one, it does nothing."""
        solution = self._definition(task).solution
        command = solution_command(solution) if solution else None

        def script(messages: list[Message]) -> Reply:
            if command is None or any(message["role"] == "tool" for message in messages):
                return Reply("Done.")
            return Reply(tool_calls=(ToolCall("bash", {"command": command}),))

        return script

    def _definition(self, task: Task) -> Definition:
        key = (task.instance_id, str(task.row))
        if key not in self._definitions:
            self._definitions[key] = read_definition(
                task,
                can_build=self.workspaces.isolation.builder is not None,
                has_images=self.workspaces.settings.images is not None,
            )
        return self._definitions[key]

    def _faults_on_paper(self, tasks: Sequence[Task]) -> dict[str, UnplayableError]:
        faults = {}
        for task in tasks:
            try:
                self._definition(task)
            except UnplayableError as fault:
                faults[task.instance_id] = fault
        return faults

    async def _faults_in_play(self, tasks: Sequence[Task]) -> dict[str, UnplayableError]:
        logger.info("Checking %d Harbor tasks with their solutions.", len(tasks))
        faults = {}
        waiting = iter(tasks)

        async def work() -> None:
            for task in waiting:
                try:
                    await self.check_task(task)
                except UnplayableError as fault:
                    faults[task.instance_id] = fault

        await asyncio.gather(*(work() for _ in os.sched_getaffinity(0)))
        return faults


class HarborSession:
    """One episode: run the agent's commands, and then the task's tests."""

    def __init__(self, env: HarborEnv, task: Task, trial: Trial, messages: list[Message]) -> None:
        self.messages = messages
        self.tools = env.prompts.tools
        self._env = env
        self._task = task
        self._trial = trial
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
        """An episode that was cut short is graded and trained like any other."""
        graded = await self._trial.grade(keep_processes=self._env.settings.keep_processes)
        stats = self._counts | {
            "harbor/reward": graded.reward,
            "resolved": float(graded.reward >= 1),
        }
        attempt = Attempt(self._task, ending, turns, graded.rewards, stats, messages, tokens)
        parts = await self._env.rewards.parts(attempt)
        info = {"rewards": graded.rewards, "tests": graded.output}
        return Outcome(sum(parts.values()), parts, stats, info, answer=graded.rewards)

    async def _run(self, call: ToolCall, index: int) -> str:
        limit = self._env.settings.max_calls_per_turn
        try:
            if index >= limit:
                raise InvalidCallError(f"Not run: a turn can have at most {limit} tool calls.")
            arguments = parse_call(call, {"bash": _Bash})
        except InvalidCallError as error:
            self._counts["tools/invalid"] += 1
            return f"Error: {error}"
        assert isinstance(arguments, _Bash)
        return await run_command(self._trial.shell, arguments.command, self._counts)


def _describe(faults: dict[str, UnplayableError], total: int) -> str:
    by_reason = defaultdict(list)
    for name in sorted(faults):
        by_reason[faults[name].reason].append(name)
    lines = [f"{len(faults)} of {total} Harbor tasks can't be played here:"]
    for names in by_reason.values():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {', '.join(names[:_NAMES_SHOWN])}{more}: {faults[names[0]]}")
    lines.append(
        "Sandboxes have no network, and only Docker or Podman (sandbox.isolation=container) can "
        "build. `codescout tasks check` keeps the tasks that can be played, and lists all others."
    )
    return "\n".join(lines)

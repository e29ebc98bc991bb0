"""Launch the user's agent for each rollout, grade it, and report as an outside agent would.

A report's id says which place in the task order it is for, so a resumed run launches only what is
missing.
"""

import asyncio
import json
import logging
import math
import os
import secrets
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

from codescout_jax.episodes.records import Ending, Episode, Group
from codescout_jax.errors import InfrastructureError
from codescout_jax.proxy import calls, reports
from codescout_jax.proxy.commands import Finished, located, run_command, tail
from codescout_jax.proxy.completions import AttemptCalls, Completions
from codescout_jax.proxy.server import Server
from codescout_jax.proxy.setup import ProxySetup
from codescout_jax.proxy.store import Store
from codescout_jax.proxy.wire import MAX_NAME_CHARS, MAX_SCORE, RefusalError, Report
from codescout_jax.rollout.runner import FAILURE_WINDOW, check_failures, together
from codescout_jax.tasks.task import Task
from sandboxes.errors import SandboxError
from sandboxes.repositories import Repositories
from sandboxes.threads import call_in_thread, in_thread

logger = logging.getLogger(__name__)

_ANTHROPIC_SETTINGS = {"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"}
_SECRETS = ("CODESCOUT_PROXY_KEY", "SGLANG_ADMIN_API_KEY")


class Launcher:
    """Runs `env.agent` and `env.grader` on the run's tasks, each attempt in a new folder."""

    def __init__(
        self,
        setup: ProxySetup,
        task_at: Callable[[int], Task],
        server: Server,
        completions: Completions,
        store: Store,
        key: str,
    ) -> None:
        """`key` lasts only as long as this process, so an agent that prints it leaks nothing."""
        self._setup = setup
        self._env = setup.env
        self._settings = setup.rollout
        self._server = server
        self._completions = completions
        self._store = store
        self._key = key
        self._agent = located(self._env.agent, "env.agent")
        self._grader = located(self._env.grader, "env.grader")
        self._slots = asyncio.Semaphore(self._settings.concurrency)
        self._episodes_per_batch = setup.rollout.group_size * setup.batching.groups
        self._recent: deque[Episode] = deque(maxlen=FAILURE_WINDOW * self._episodes_per_batch)
        self._places = count()
        self._groups: set[asyncio.Task[Any]] = set()
        self._task_at = task_at

    def running(self) -> int:
        """How many groups are being played.

        Raises the error that has ended any of them, and stops a run in which too much fails.
        """
        for group in [group for group in self._groups if group.done()]:
            self._groups.remove(group)
            group.result()
        # Failures finish first, so they are measured against the whole window, not against what
        # has finished.
        failed = sum(episode.ending == Ending.FAILED for episode in self._recent)
        if failed > self._settings.max_failure_rate * FAILURE_WINDOW * self._episodes_per_batch:
            check_failures([Group("", list(self._recent))], self._settings.max_failure_rate)
        return len(self._groups)

    async def start_group(self, after: asyncio.Future[None] | None = None) -> None:
        """Start the rollouts that have no report yet, of the next task that has any."""
        missing: list[str] = []
        while not missing:
            place = next(self._places)
            names = [f"launched-{place}-{rollout}" for rollout in range(self._settings.group_size)]
            missing = [name for name in names if not await self._store.run(reports.is_filed, name)]

        async def play() -> None:
            if after:
                await asyncio.shield(after)
            await together(self._play_and_file(place, name) for name in missing)

        group = asyncio.create_task(play())
        group.add_done_callback(lambda _: self._server.changed.set())
        self._groups.add(group)

    async def validate(self, tasks: Sequence[Task]) -> list[Group]:
        """One episode of each task. Their calls are not stored."""
        episodes = await together(self._play(task, None) for task in tasks)
        return [Group(episode.task_id, [episode]) for episode in episodes]

    async def close(self) -> None:
        """Cancel the groups in play. What has no report is launched again on resume."""
        for group in self._groups:
            group.cancel()
        await asyncio.gather(*self._groups, return_exceptions=True)

    async def _play_and_file(self, place: int, name: str) -> None:
        task = self._task_at(place)
        size = self._settings.group_size
        task_id = task.instance_id[: MAX_NAME_CHARS - 24]  # Leaves room for the place in the key.
        key = f"{task_id}#{place}"
        episode = await self._play(task, {"id": name, "group": key, "task": task_id})
        self._recent.append(episode)
        if episode.ending == Ending.FAILED:
            error = episode.info["error"]
            await self._store.run(
                reports.file_failure, name, task_id, key, self._server.step, size, error
            )

    async def _play(self, task: Task, filing: dict[str, Any] | None) -> Episode:
        """Play one episode, in up to `rollout.attempts` attempts.

        `filing` holds the fields of its report. Without it, this is a validation episode, and is
        not recorded.
        """
        validation_sampling = None if filing else self._setup.validation_sampling
        size = self._settings.group_size
        async with self._slots:
            for _ in range(self._settings.attempts):
                tag = f"attempt={secrets.token_hex(8)}"
                attempt_calls = AttemptCalls(validation_sampling)
                self._completions.calls_by_attempt[tag] = attempt_calls
                try:
                    score, info = await self._attempt(task, tag, attempt_calls)
                    if filing:
                        report = Report(score=score, tags=[tag], **filing)
                        await self._store.run(reports.file_report, report, "task", size, info)
                    kept = attempt_calls.validation_calls
                    return Episode(task.instance_id, kept, reward=score, info=info)
                except (InfrastructureError, RefusalError) as error:
                    failure = str(error)
                    logger.warning("An attempt at %s failed: %s", task.instance_id, failure)
                    await self._store.run(calls.drop_tagged, tag, "infrastructure")
                finally:
                    del self._completions.calls_by_attempt[tag]
        return Episode(task.instance_id, ending=Ending.FAILED, info={"error": failure})

    async def _attempt(
        self, task: Task, tag: str, attempt_calls: AttemptCalls
    ) -> tuple[float, dict[str, Any]]:
        """Run the agent, whose calls carry `tag`, and then the grader. The score, and its info."""
        scratch = tempfile.TemporaryDirectory(
            prefix="codescout-attempt-", ignore_cleanup_errors=True
        )
        try:
            work = Path(scratch.name, "work")
            issue = Path(scratch.name, "issue.txt")
            task_file = Path(scratch.name, "task.json")
            if task.repo:
                await self._copy_repository(task, work)
            work.mkdir(exist_ok=True)
            issue.write_bytes(task.problem_statement.encode(errors="replace"))
            shared = {name: value for name, value in os.environ.items() if name not in _SECRETS}
            shared |= {"PWD": str(work), "CODESCOUT_TASK_ID": task.instance_id.replace("\0", "")}
            url = f"{self._server.url}/tags/{tag}"
            endpoint = {
                **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
                "OPENAI_API_KEY": self._key,
            }
            # With settings of its own, the agent may be using Claude as a helper.
            if not shared.keys() & _ANTHROPIC_SETTINGS:
                endpoint |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": self._key}

            seconds = self._settings.episode_timeout_seconds
            agent = await run_command("agent", self._agent, work, shared | endpoint, issue, seconds)
            if attempt_calls.failure:
                raise InfrastructureError(
                    f"The proxy failed one of the agent's calls. {attempt_calls.failure}"
                )
            if not attempt_calls.answered:
                raise InfrastructureError(
                    "The agent never called the model at OPENAI_BASE_URL or ANTHROPIC_BASE_URL. "
                    f"{self._describe_exit(agent)}"
                )

            # Written only after the agent has ended, because it may hold the answer.
            task_file.write_text(json.dumps(task.row, default=str))
            facts = {
                "CODESCOUT_TASK_FILE": str(task_file),
                "CODESCOUT_AGENT_STATUS": str(agent.status),
            }
            seconds = self._env.grader_timeout_seconds
            grader = await run_command(
                "grader", self._grader, work, shared | facts, agent.output, seconds
            )
            score = self._score(grader)
            return score, {"agent_status": agent.status, "agent_output": self._tail(agent.output)}
        except (OSError, SandboxError) as error:
            raise InfrastructureError(f"Can't run the attempt: {error}") from error
        finally:
            await asyncio.to_thread(scratch.cleanup)

    async def _copy_repository(self, task: Task, work: Path) -> None:
        patch = task.patch if task.use_patch else ""
        snapshot = partial(self._repositories.snapshot, task.repo, task.base_commit, patch)
        async with in_thread(snapshot, "snapshot") as tree:
            await call_in_thread(lambda: shutil.copytree(tree, work, symlinks=True), "copy")

    @cached_property
    def _repositories(self) -> Repositories:
        repos = self._setup.repos
        return Repositories(repos.source, repos.cache_dir, int(repos.cache_gb * 2**30))

    def _score(self, grader: Finished) -> float:
        if grader.status:
            raise InfrastructureError(
                "The grader failed; it must exit 0 whatever the score. "
                f"{self._describe_exit(grader)}"
            )
        line = self._tail(grader.output).rpartition("\n")[2]
        try:
            score = float(line)
        except ValueError:
            score = math.nan
        if math.isnan(score) or abs(score) > MAX_SCORE:
            raise InfrastructureError(
                f"The grader's last line must be a finite number, not {line!r:.200}."
            )
        return score

    def _describe_exit(self, finished: Finished) -> str:
        printed = self._tail(finished.errors) or self._tail(finished.output)
        return f"It exited with {finished.status}: {printed}"

    def _tail(self, path: Path) -> str:
        return tail(path).replace(self._key, "[key]")

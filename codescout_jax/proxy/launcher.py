"""Launch the user's agent for each task and rollout, grade it, and file its report as an outside agent would.

A report's id says which place in the task order it is for, so a resumed run launches only what is missing.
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
from functools import cached_property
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

_SECRETS = ("CODESCOUT_PROXY_KEY", "SGLANG_ADMIN_API_KEY")


class Launcher:
    def __init__(
        self,
        setup: ProxySetup,
        task_at: Callable[[int], Task],
        server: Server,
        completions: Completions,
        store: Store,
        key: str,
    ) -> None:
        """`key` lasts only as long as this process, so an agent that prints it gives nothing away."""
        self._setup, self._env, self._settings = setup, setup.env, setup.rollout
        self._server, self._completions, self._store, self._key = server, completions, store, key
        self._agent, self._grader = (
            located(self._env.agent, "env.agent"),
            located(self._env.grader, "env.grader"),
        )
        self._slots = asyncio.Semaphore(self._settings.concurrency)
        self._batch = setup.rollout.group_size * setup.batching.groups
        self._recent: deque[Episode] = deque(maxlen=FAILURE_WINDOW * self._batch)
        self._places = count()
        self._groups: set[asyncio.Task[Any]] = set()
        self._task_at = task_at

    def running(self) -> int:
        """The groups being played. Raises what has ended any of them, and stops a run in which too much fails."""
        for group in [group for group in self._groups if group.done()]:
            self._groups.remove(group)
            group.result()
        # Failures finish first, so they are measured against the whole window, not against what has finished.
        failed = sum(episode.ending == Ending.FAILED for episode in self._recent)
        if failed > self._settings.max_failure_rate * FAILURE_WINDOW * self._batch:
            check_failures([Group("", list(self._recent))], self._settings.max_failure_rate)
        return len(self._groups)

    async def start_group(self) -> None:
        missing: list[str] = []
        while not missing:
            place = next(self._places)
            names = [f"launched-{place}-{rollout}" for rollout in range(self._settings.group_size)]
            missing = [name for name in names if not await self._store.run(reports.is_filed, name)]
        group = asyncio.create_task(together(self._play_and_file(place, name) for name in missing))
        group.add_done_callback(lambda _: self._server.changed.set())
        self._groups.add(group)

    async def validate(self, tasks: Sequence[Task]) -> list[Group]:
        episodes = await together(self._play(task, None) for task in tasks)
        return [Group(episode.task_id, [episode]) for episode in episodes]

    async def close(self) -> None:
        for group in self._groups:
            group.cancel()
        await asyncio.gather(
            *self._groups, return_exceptions=True
        )  # what has no report is launched again on resume

    async def _play_and_file(self, place: int, name: str) -> None:
        task, size = self._task_at(place), self._settings.group_size
        task_id = task.instance_id[: MAX_NAME_CHARS - 24]
        key = f"{task_id}#{place}"
        episode = await self._play(task, {"id": name, "group": key, "task": task_id})
        self._recent.append(episode)
        if episode.ending == Ending.FAILED:
            error = episode.info["error"]
            await self._store.run(
                reports.file_failure, name, task_id, key, self._server.step, size, error
            )

    async def _play(self, task: Task, filing: dict[str, Any] | None) -> Episode:
        """With `filing`, the fields of its report. Without, it is a validation episode, and is not recorded."""
        async with self._slots:
            for _ in range(self._settings.attempts):
                tag, attempt = (
                    f"attempt={secrets.token_hex(8)}",
                    AttemptCalls(None if filing else self._setup.validation_sampling),
                )
                self._completions.attempts[tag] = attempt
                try:
                    score, info = await self._attempt(task, tag, attempt)
                    if filing:
                        report, size = (
                            Report(score=score, tags=[tag], **filing),
                            self._settings.group_size,
                        )
                        await self._store.run(reports.file_report, report, "task", size, info)
                    return Episode(task.instance_id, attempt.calls, reward=score, info=info)
                except (InfrastructureError, RefusalError) as error:
                    failure = str(error)
                    logger.warning("An attempt at %s failed: %s", task.instance_id, failure)
                    await self._store.run(calls.drop_tagged, tag, "infrastructure")
                finally:
                    del self._completions.attempts[tag]
        return Episode(task.instance_id, ending=Ending.FAILED, info={"error": failure})

    async def _attempt(
        self, task: Task, tag: str, attempt: AttemptCalls
    ) -> tuple[float, dict[str, Any]]:
        scratch = tempfile.TemporaryDirectory(
            prefix="codescout-attempt-", ignore_cleanup_errors=True
        )
        try:
            work, issue, row = (
                Path(scratch.name, name) for name in ("work", "issue.txt", "task.json")
            )
            if task.repo:
                await self._copy_repository(task, work)
            work.mkdir(exist_ok=True)
            issue.write_bytes(task.problem_statement.encode(errors="replace"))
            shared = {name: value for name, value in os.environ.items() if name not in _SECRETS}
            shared |= {"PWD": str(work), "CODESCOUT_TASK_ID": task.instance_id.replace("\0", "")}
            url = f"{self._server.url}/tags/{tag}/v1"
            endpoint = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": self._key}

            seconds = self._settings.episode_timeout_seconds
            agent = await run_command("agent", self._agent, work, shared | endpoint, issue, seconds)
            if attempt.failure:
                raise InfrastructureError(
                    f"The proxy failed one of the agent's calls. {attempt.failure}"
                )
            if not attempt.answered:
                raise InfrastructureError(
                    f"The agent never called the model at OPENAI_BASE_URL. {self._ending(agent)}"
                )

            row.write_text(
                json.dumps(task.row, default=str)
            )  # only now, since it may hold the answer
            facts = {"CODESCOUT_TASK_FILE": str(row), "CODESCOUT_AGENT_STATUS": str(agent.status)}
            seconds = self._env.grader_timeout_seconds
            grader = await run_command(
                "grader", self._grader, work, shared | facts, agent.output, seconds
            )
            return self._score(grader), {
                "agent_status": agent.status,
                "agent_output": self._tail(agent.output),
            }
        except (OSError, SandboxError) as error:
            raise InfrastructureError(f"Can't run the attempt: {error}") from error
        finally:
            await asyncio.to_thread(scratch.cleanup)

    async def _copy_repository(self, task: Task, work: Path) -> None:
        repositories, patch = self._repositories, task.patch if task.use_patch else ""
        async with in_thread(
            lambda: repositories.snapshot(task.repo, task.base_commit, patch), "snapshot"
        ) as tree:
            await call_in_thread(lambda: shutil.copytree(tree, work, symlinks=True), "copy")

    @cached_property
    def _repositories(self) -> Repositories:
        repos = self._setup.repos
        return Repositories(repos.source, repos.cache_dir, int(repos.cache_gb * 2**30))

    def _score(self, grader: Finished) -> float:
        if grader.status:
            raise InfrastructureError(
                f"The grader failed; it must exit 0 whatever the score. {self._ending(grader)}"
            )
        line = self._tail(grader.output).rpartition("\n")[2]
        try:
            score = float(line)
        except ValueError:
            score = math.nan
        if not abs(score) <= MAX_SCORE:
            raise InfrastructureError(
                f"The grader's last line must be a finite number, not {line!r:.200}."
            )
        return score

    def _ending(self, finished: Finished) -> str:
        return f"It exited with {finished.status}: {self._tail(finished.errors) or self._tail(finished.output)}"

    def _tail(self, path: Path) -> str:
        return tail(path).replace(self._key, "[key]")

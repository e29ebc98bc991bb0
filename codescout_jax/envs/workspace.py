"""A task's repository in a sandbox: what joins settings and tasks to the `sandboxes` package."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.tasks.task import Task
from sandboxes.errors import SandboxError
from sandboxes.programs import find_program
from sandboxes.repositories import Repositories
from sandboxes.shell import CommandResult, Limits, Shell, open_shell
from sandboxes.threads import in_thread

logger = logging.getLogger(__name__)


class Workspaces:
    def __init__(self, repos: RepoSettings, sandbox: SandboxSettings) -> None:
        try:
            self._repositories = Repositories(repos.source, repos.cache_dir, int(repos.cache_gb * 2**30))
        except SandboxError as error:
            raise CodeScoutError(str(error)) from error
        self._isolated = sandbox.isolation != "none"
        self._limits = Limits(
            seconds=sandbox.timeout_seconds,
            memory_bytes=sandbox.memory_mb * 2**20,
            processes=sandbox.max_processes,
            scratch_bytes=sandbox.scratch_mb * 2**20,
            output_bytes=sandbox.max_output_bytes,
        )

    def check(self) -> None:
        """Start a sandbox and search in it, so that a machine that can't is found out before step 1."""
        if not self._isolated:
            logger.warning("sandbox.isolation is none: the model's commands run on this machine, as you.")
        try:
            find_program("git")
            with ThreadPoolExecutor(1) as thread:  # The caller's thread may have an event loop already.
                result = thread.submit(lambda: asyncio.run(self._trial_search())).result()
        except SandboxError as error:
            raise CodeScoutError(str(error)) from error
        if result.output != "haystack:needle\n":
            raise CodeScoutError(
                f"rg does not work in the sandbox: {result.render()}. Install ripgrep itself, not a wrapper script, "
                "with `apt-get install ripgrep` or `conda install -c conda-forge ripgrep`."
            )

    @asynccontextmanager
    async def shell(self, task: Task) -> AsyncIterator[Shell]:
        """A shell in the task's snapshot, which is read-only at /testbed."""
        patch = task.patch if task.use_patch else ""
        try:
            async with (
                in_thread(lambda: self._repositories.snapshot(task.repo, task.base_commit, patch), "snapshot") as tree,
                open_shell(tree, self._limits, isolated=self._isolated) as shell,
            ):
                yield shell
        except SandboxError as error:
            raise InfrastructureError(f"{task.instance_id}: {error}") from error

    async def _trial_search(self) -> CommandResult:
        limits = replace(self._limits, seconds=Limits.seconds, output_bytes=Limits.output_bytes)
        with tempfile.TemporaryDirectory() as folder:
            tree = Path(folder)
            (tree / "haystack").write_text("needle\n")
            (tree / "haystack").chmod(0o644)
            tree.chmod(0o755)
            async with open_shell(tree, limits, isolated=self._isolated) as shell:
                return await shell.run("rg needle")

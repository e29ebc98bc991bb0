"""A task's repository in a sandbox: what joins settings and tasks to the `sandboxes` package."""

import asyncio
import functools
import logging
import sys
import tempfile
from collections.abc import AsyncIterator, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tenacity import (
    AsyncRetrying,
    before_sleep_log,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
)

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.tasks.task import Task
from sandboxes.errors import SandboxError
from sandboxes.images import Images
from sandboxes.launch import sandbox_user
from sandboxes.layers import OverlayError
from sandboxes.programs import find_program
from sandboxes.repositories import Repositories, cache_root
from sandboxes.roots import PythonEnvironment, Root
from sandboxes.shell import CommandResult, Limits, Shell, open_shell
from sandboxes.threads import call_in_thread, in_thread

logger = logging.getLogger(__name__)
T = TypeVar("T")

_CREATION_ATTEMPTS = 5
_CREATION_WAIT = wait_exponential(2, min=2, max=30)


def open_repositories(repos: RepoSettings) -> Repositories:
    """The repositories that a config's `repos` section describes."""
    try:
        return Repositories(repos.source, repos.cache_dir, int(repos.cache_gb * 2**30))
    except SandboxError as error:
        raise CodeScoutError(str(error)) from error


class Workspaces:
    """Gives each episode its task's files and a shell. All episodes share the snapshots."""

    def __init__(self, repos: RepoSettings, sandbox: SandboxSettings) -> None:
        self._repositories = open_repositories(repos)
        self.cache_root = cache_root(repos.cache_dir)
        self._isolated = sandbox.isolation != "none"
        self._interpreter = Path(sys.executable)
        if sandbox.python:
            self._interpreter = sandbox.python.expanduser().absolute()
        self._images: Images | None = None
        if sandbox.images:
            self._images = Images(sandbox.images, self.cache_root / "images")
        self._layer = sandbox.layer
        self.limits = Limits(
            seconds=sandbox.timeout_seconds,
            memory_bytes=sandbox.memory_mb * 2**20,
            processes=sandbox.max_processes,
            scratch_bytes=sandbox.scratch_mb * 2**20,
            disk_bytes=sandbox.disk_mb * 2**20,
            output_bytes=sandbox.max_output_bytes,
        )

    def check(self) -> None:
        """Start a sandbox and search in it, so that a machine that can't fails before step 1."""
        if not self._isolated:
            logger.warning(
                "sandbox.isolation is none: the model's commands run on this machine, as you."
            )
        try:
            find_program("git")
            result = _run_in_own_thread(self._trial("rg needle"))
        except SandboxError as error:
            raise CodeScoutError(str(error)) from error
        if result.output != "haystack:needle\n":
            raise CodeScoutError(
                f"rg does not work in the sandbox: {result.render()}. "
                "Install ripgrep itself, not a wrapper script, "
                "with `apt-get install ripgrep` or `conda install -c conda-forge ripgrep`."
            )

    def check_writable(self, tasks: Iterable[Task]) -> None:
        """As `check`. The tasks' tests also need pytest, or the programs that unpack images."""
        self.check()
        images = {self._image(task) for task in tasks}
        try:
            for image in filter(None, images):
                assert self._images
                if not self._isolated:
                    raise CodeScoutError(
                        "Images need sandbox.isolation=bubblewrap. "
                        "Set that, or sandbox.images=null."
                    )
                self._images.check(image)
            if "" in images:  # A task without an image runs in `sandbox.python`.
                self._check_pytest()
        except SandboxError as error:
            raise CodeScoutError(str(error)) from error

    @asynccontextmanager
    async def snapshot(self, task: Task, owner: int | None = None) -> AsyncIterator[Path]:
        """The files that the task's sandbox shows. They are shared, so never write to them."""
        patch = task.patch if task.use_patch else ""
        take_snapshot = self._repositories.snapshot
        lease = functools.partial(take_snapshot, task.repo, task.base_commit, patch, owner)
        try:
            async with in_thread(lease, "snapshot") as tree:
                yield tree
        except SandboxError as error:
            raise InfrastructureError(f"{task.instance_id}: {error}") from error

    @asynccontextmanager
    async def shell(
        self, task: Task, *, writable: bool = False, seconds: float | None = None
    ) -> AsyncIterator[Shell]:
        """A shell in the task's snapshot, at /testbed.

        A writable one has its own files, and can run them.
        """
        owner = sandbox_user() if writable and self._isolated else None
        limits = replace(self.limits, seconds=seconds or self.limits.seconds)
        async with self.snapshot(task, owner) as tree, AsyncExitStack() as stack:
            if writable:
                retrying = AsyncRetrying(
                    retry=retry_if_exception_type(SandboxError),
                    stop=stop_after_attempt(_CREATION_ATTEMPTS),
                    wait=_CREATION_WAIT,
                    before_sleep=before_sleep_log(logger, logging.WARNING),
                    reraise=True,
                )
                yield await retrying(self._open_writable, stack, tree, limits, self._image(task))
            else:
                read_only = open_shell(tree, limits, isolated=self._isolated)
                yield await stack.enter_async_context(read_only)

    async def _open_writable(
        self, stack: AsyncExitStack, tree: Path, limits: Limits, image: str
    ) -> Shell:
        def find_root() -> Root:
            if self._images and image:
                return self._images.root(image, tree)
            return self._python.root(tree)

        root = await call_in_thread(find_root, "root")
        opening = functools.partial(open_shell, tree, limits, isolated=self._isolated, root=root)
        try:
            return await stack.enter_async_context(opening(layer=self._layer))
        except OverlayError as error:
            if self._layer == "overlay":
                logger.warning(
                    "No overlay can be mounted here (%s), "
                    "so each sandbox holds a copy of its repository in memory. "
                    "sandbox.layer=copy asks for that without this warning.",
                    error,
                )
            self._layer = "copy"
            return await stack.enter_async_context(opening(layer="copy"))

    @functools.cached_property
    def _python(self) -> PythonEnvironment:
        return PythonEnvironment(self._interpreter)

    def _image(self, task: Task) -> str:
        return str(task.row.get("image_name") or "").strip() if self._images else ""

    def _check_pytest(self) -> None:
        result = _run_in_own_thread(self._trial("python3 -c 'import pytest'", with_python=True))
        if result.exit_code != 0:
            raise CodeScoutError(
                f"{self._interpreter} can't import pytest in the sandbox: {result.render()}\n"
                "Install pytest in that environment itself (not with --user), "
                "and let every user read its files."
            )

    async def _trial(self, command: str, with_python: bool = False) -> CommandResult:
        """Run a command in a new sandbox, whose one file is `haystack`."""
        limits = replace(self.limits, seconds=Limits.seconds, output_bytes=Limits.output_bytes)
        with tempfile.TemporaryDirectory() as folder:
            tree = Path(folder)
            (tree / "haystack").write_text("needle\n")
            (tree / "haystack").chmod(0o644)
            tree.chmod(0o755)
            root = self._python.root(tree) if with_python else None
            async with open_shell(tree, limits, isolated=self._isolated, root=root) as shell:
                return await shell.run(command)


def _run_in_own_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    with ThreadPoolExecutor(1) as thread:  # The caller's thread may have an event loop already.
        return thread.submit(asyncio.run, coroutine).result()

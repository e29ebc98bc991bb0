"""A task's repository in a sandbox: what joins settings and tasks to the `sandboxes` package."""

import functools
import logging
import sys
import threading
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from tenacity import (
    AsyncRetrying,
    before_sleep_log,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
)

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.isolation import Isolation, find_isolation
from codescout_jax.envs.repair.suites import held_back, uses_pytest
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.tasks.published import implied_image, needs_image, paths_in, stated_image
from codescout_jax.tasks.task import Task
from sandboxes.images import Images
from sandboxes.programs import find_program
from sandboxes.protocol import Limits, SandboxError, Spec
from sandboxes.repositories import Repositories, cache_root
from sandboxes.shell import Shell
from sandboxes.surroundings import Surroundings
from sandboxes.threads import call_in_thread, in_thread

logger = logging.getLogger(__name__)

_CREATION_ATTEMPTS = 5
_CREATION_WAIT = wait_exponential(2, min=2, max=30)


def open_repositories(repos: RepoSettings) -> Repositories:
    """The repositories that a config's `repos` section describes."""
    try:
        return Repositories(repos.source, repos.cache_dir, int(repos.cache_gb * 2**30))
    except SandboxError as error:
        raise CodeScoutError(str(error)) from error


def sandbox_of(env: object) -> str | None:
    """The back end that an environment's workspaces have come to use, for the record."""
    parts = getattr(env, "__dict__", {}).values()
    chosen = (part._isolation for part in parts if isinstance(part, Workspaces))
    return next(map(str, filter(None, chosen)), None)


class Workspaces:
    """Gives each episode its task's files and a shell. All episodes share the snapshots."""

    def __init__(self, repos: RepoSettings, sandbox: SandboxSettings) -> None:
        self._repositories = open_repositories(repos)
        self.cache_root = cache_root(repos.cache_dir)
        self.settings = sandbox
        self.interpreter = (sandbox.python or Path(sys.executable)).expanduser().absolute()
        images = None
        if sandbox.images:
            cap_bytes = int(sandbox.images_gb * 2**30)
            images = Images(sandbox.images, self.cache_root / "images", cap_bytes)
        self._surroundings = Surroundings(self.interpreter, images)
        self._isolation: Isolation | None = None
        self._choosing = threading.Lock()
        self.limits = Limits(
            seconds=sandbox.timeout_seconds,
            memory_bytes=sandbox.memory_mb * 2**20,
            processes=sandbox.max_processes,
            scratch_bytes=sandbox.scratch_mb * 2**20,
            disk_bytes=sandbox.disk_mb * 2**20,
            output_bytes=sandbox.max_output_bytes,
        )

    @property
    def isolation(self) -> Isolation:
        """The back end. The first use blocks, if several have to be tried."""
        with self._choosing:
            if self._isolation is None:
                try:
                    self._isolation = find_isolation(self.settings, self._surroundings)
                except SandboxError as error:
                    raise CodeScoutError(str(error)) from error
            return self._isolation

    def check(self) -> None:
        """Start a sandbox and search in it, so that a machine that can't fails before step 1."""
        if self.settings.isolation == "none":
            logger.warning(
                "sandbox.isolation is none: the model's commands run on this machine, as you. "
                "They can read the answers, in the task file and the git mirrors, so a reward may "
                "mean nothing. sandbox.isolation=auto also works inside a container."
            )
        try:
            find_program("git")
            result = self.isolation.trial("rg needle", self.limits)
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
        tasks = list(tasks)
        images = {self.image(task) for task in tasks}
        try:
            for image in filter(None, images):
                self.check_image(image)
            if any(self.image(task) is None and uses_pytest(task) for task in tasks):
                self._check_pytest()
        except SandboxError as error:
            raise CodeScoutError(str(error)) from error

    def check_image(self, name: str) -> None:
        """Raise if the back end can't have this image, without fetching it."""
        if not self.isolation.has_own_paths:
            raise CodeScoutError(
                f"Images need a sandbox with paths of its own, which {self.isolation} can't give. "
                "Use sandbox.isolation=bubblewrap or container, or set sandbox.images=null."
            )
        is_users_own = ":" in self.isolation.name  # It fetches images for itself.
        if self._surroundings.images and not is_users_own:
            self._surroundings.images.check(name)

    @asynccontextmanager
    async def snapshot(
        self, task: Task, owner: int | None = None, without: Sequence[str] = ()
    ) -> AsyncIterator[Path]:
        """The files that the task's sandbox shows. They are shared, so never write to them."""
        patch = task.patch if task.use_patch else ""
        take_snapshot = self._repositories.snapshot
        lease = functools.partial(take_snapshot, task.repo, task.base_commit, patch, owner, without)
        try:
            async with in_thread(lease, "snapshot") as tree:
                yield tree
        except SandboxError as error:
            raise InfrastructureError(f"{task.instance_id}: {error}") from error

    @asynccontextmanager
    async def shell(
        self,
        task: Task,
        *,
        writable: bool = False,
        seconds: float | None = None,
        network: bool = False,
    ) -> AsyncIterator[Shell]:
        """A shell in the task's snapshot, at /testbed.

        A writable one has its own files, and can run them.
        """
        isolation = await self._chosen()
        owner = isolation.owner(writable=writable)
        limits = replace(self.limits, seconds=seconds or self.limits.seconds)
        image = self.image(task) if writable else None
        hidden = held_back(task) if writable else ()
        async with self.snapshot(task, owner, hidden) as tree:
            withheld = frozenset([*hidden, *paths_in(task.patch if task.use_patch else "")])
            spec = Spec(limits, tree, writable, image, withheld, network)
            async with self.start(spec) as shell:  # `snapshot` names the task in any error.
                yield shell

    @asynccontextmanager
    async def start(self, spec: Spec) -> AsyncIterator[Shell]:
        """Any sandbox. A writable one is tried several times, since it may fetch an image."""
        isolation = await self._chosen()
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(SandboxError),
            stop=stop_after_attempt(_CREATION_ATTEMPTS if spec.writable else 1),
            wait=_CREATION_WAIT,
            before_sleep=before_sleep_log(logger, logging.WARNING),
            reraise=True,
        )
        async with AsyncExitStack() as stack:

            async def enter() -> Shell:
                return await stack.enter_async_context(isolation.shell(spec))

            yield await retrying(enter)

    async def _chosen(self) -> Isolation:
        return self._isolation or await call_in_thread(lambda: self.isolation, "root")

    def image(self, task: Task) -> str | None:
        """None for a task that runs in `sandbox.python`. A published one must be told to."""
        if self.settings.images is None:
            return None
        stated = stated_image(task)
        if stated or self.settings.python:
            return stated
        implied = implied_image(task)
        if not implied and needs_image(task):
            raise CodeScoutError(
                f"{task.instance_id} needs an image, and its row names none. Add `image_name`; of "
                "SWE-rebench, use the split `filtered`. Or name an environment that has its "
                "dependencies, in sandbox.python (--python)."
            )
        return implied

    def _check_pytest(self) -> None:
        result = self.isolation.trial("python3 -c 'import pytest'", self.limits, writable=True)
        if result.exit_code != 0:
            raise CodeScoutError(
                f"{self.interpreter} can't import pytest in the sandbox: "
                f"{result.render()}\nInstall pytest in that environment itself (not with --user), "
                "and let every user read its files."
            )

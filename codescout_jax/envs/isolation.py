"""The sandbox back end that a config names, or the strongest that works on this machine."""

import asyncio
import inspect
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from codescout_jax.config.plugins import resolve
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.rewards import checked_arguments
from codescout_jax.errors import CodeScoutError
from sandboxes.containers import Containers
from sandboxes.local.apptainer import Apptainer
from sandboxes.local.backend import LocalBackend
from sandboxes.local.bubblewrap import Bubblewrap
from sandboxes.local.host import Host
from sandboxes.local.restricted import Restricted
from sandboxes.local.shell import LocalShell
from sandboxes.local.supervisor import sandbox_user
from sandboxes.portable import PortableShell
from sandboxes.programs import find_program
from sandboxes.protocol import Backend, CommandResult, Limits, SandboxError, Spec
from sandboxes.shell import Shell
from sandboxes.surroundings import Surroundings

logger = logging.getLogger(__name__)
T = TypeVar("T")

_ENGINES = ("docker", "podman", "apptainer")


@dataclass(frozen=True)
class Isolation:
    """A back end, and how to name it."""

    name: str
    """As `sandbox.isolation` would."""
    backend: Backend
    detail: str = ""
    has_own_paths: bool = True
    """Whether a sandbox can have an image, or files anywhere but in /testbed and /tmp."""

    def __str__(self) -> str:
        return f"{self.name} ({self.detail})" if self.detail else self.name

    @property
    def builder(self) -> Containers | None:
        """What can build a Dockerfile."""
        return self.backend if isinstance(self.backend, Containers) else None

    def owner(self, *, writable: bool) -> int | None:
        """Who must own a snapshot, if not we: an overlay lets only a file's owner write to it."""
        return sandbox_user() if writable and self.name == "bubblewrap" else None

    @asynccontextmanager
    async def shell(self, spec: Spec) -> AsyncIterator[Shell]:
        """A sandbox of the back end, as a whole shell."""
        async with self.backend.start(spec) as sandbox:
            if isinstance(sandbox, LocalShell):
                yield sandbox
            else:
                yield await PortableShell.open(sandbox, spec)

    def trial(self, command: str, limits: Limits, *, writable: bool = False) -> CommandResult:
        """Run a command in a new sandbox, whose one file is `haystack`."""
        limits = replace(limits, seconds=Limits.seconds, output_bytes=Limits.output_bytes)

        async def run(tree: Path) -> CommandResult:
            async with self.shell(Spec(limits, tree, writable)) as shell:
                return await shell.run(command)

        with tempfile.TemporaryDirectory() as folder:
            tree = Path(folder)
            (tree / "haystack").write_text("needle\n")
            (tree / "haystack").chmod(0o644)
            tree.chmod(0o755)
            owner = self.owner(writable=writable)
            if owner is not None:
                os.chown(tree, owner, owner)
            return run_in_own_thread(run(tree))


def find_isolation(settings: SandboxSettings, surroundings: Surroundings) -> Isolation:
    """Where there is a choice, each is tried in turn. `none` is never among them."""
    engines = _ENGINES if settings.engine == "auto" else (settings.engine,)
    names = {"auto": ("bubblewrap", *engines, "restricted"), "container": engines}.get(
        settings.isolation, (settings.isolation,)
    )
    if len(names) == 1:
        return _named(names[0], settings, surroundings)
    find_program("rg")  # Every one of them needs it.
    problems = []
    for name in names:
        try:
            isolation = _named(name, settings, surroundings)
            result = isolation.trial("cat haystack 2>/dev/null", Limits())
            if result.output != "needle\n":
                raise SandboxError(f"Its commands don't see their files: {result.render()}")
        except SandboxError as error:
            problems.append(f"{name}: {error}")
            continue
        logger.info("Sandboxes use %s.", isolation)
        for problem in problems:
            logger.debug("Not used: %s", problem)
        return isolation
    listed = "".join(f"\n  {problem}" for problem in problems)
    raise SandboxError(f"With sandbox.isolation={settings.isolation}, nothing works here:{listed}")


def _named(name: str, settings: SandboxSettings, surroundings: Surroundings) -> Isolation:
    if name == "bubblewrap":
        return Isolation(name, LocalBackend(Bubblewrap(settings.layer), surroundings))
    if name == "restricted":
        jail = Restricted()
        return Isolation(name, LocalBackend(jail, surroundings), jail.describe(), jail.has_chroot)
    if name == "none":
        return Isolation(name, LocalBackend(Host(), surroundings), has_own_paths=False)
    if name == "apptainer":
        return Isolation("container", LocalBackend(Apptainer(), surroundings), name)
    if name in _ENGINES:
        return Isolation("container", Containers(name, surroundings), name)
    return Isolation(name, _users_own(name, settings))


def _users_own(name: str, settings: SandboxSettings) -> Backend:
    what = f"The sandbox back end '{name}'"
    make = resolve(name, {}, "sandbox back end")
    backend = make(**checked_arguments(make, settings.args, what))
    if not inspect.isroutine(getattr(backend, "start", None)):
        raise CodeScoutError(f"{what} lacks `start`. See Backend in sandboxes.protocol.")
    return backend


def run_in_own_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    """The caller's thread may have an event loop already."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()

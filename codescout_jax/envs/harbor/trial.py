"""One attempt at a Harbor task: set its machine up, and afterwards run its tests."""

import json
import math
import posixpath
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from shlex import join, quote
from typing import Any

from codescout_jax.envs.harbor.definition import Definition, Script
from codescout_jax.envs.harbor.machines import OLD_PATH, Machine
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.errors import InfrastructureError
from codescout_jax.tasks.harbor import folder_digest
from sandboxes.archives import only_under, pack_entries
from sandboxes.protocol import CommandResult, SandboxError, Spec
from sandboxes.shell import Shell
from sandboxes.threads import call_in_thread

_OWN_SECONDS = 120
_MAX_REWARD_BYTES = 2**16
_NAMES_AT_ONCE = 100


@dataclass(frozen=True)
class Graded:
    """What the tests wrote."""

    rewards: dict[str, float]
    output: str

    @property
    def reward(self) -> float:
        """The one named `reward`, or else the mean."""
        return self.rewards.get("reward", sum(self.rewards.values()) / len(self.rewards))


class Trial:
    """A task's machine, running. Make it with `start_trial`."""

    def __init__(
        self, workspaces: Workspaces, definition: Definition, machine: Machine, shell: Shell
    ) -> None:
        self.shell = shell
        self._workspaces = workspaces
        self._definition = definition
        self._machine = machine
        self._workdir = "/"

    async def set_up(self) -> None:
        """Make Harbor's folders, copy the files in, and give the agent's shell its place."""
        folders = ["/logs/agent", "/logs/verifier", "/logs/artifacts", self._machine.workdir or "."]
        await self._own(f"mkdir -p -- {join(folders)}")
        self._workdir = (await self._own(f"cd -- {quote(folders[-1])} && pwd")).removesuffix("\n")
        await self._copy_in(self._machine.files)
        await self.shell.run(self._prelude({}))

    async def solve(self) -> CommandResult:
        """Run the task's own solution."""
        assert self._definition.solution
        await self._copy_in([(self._definition.solution.folder.resolve(), "/solution")])
        return await self._run(self._definition.solution, "/solution/solve.sh")

    async def grade(self, *, keep_processes: bool) -> Graded:
        """Raises InfrastructureError if the tests write no reward."""
        if not keep_processes:
            await self.shell.kill()  # One of them could read the tests, or write the reward.
        definition = self._definition
        if definition.verifier is None:
            return await self._test()
        artifacts = await self._artifacts()
        async with start_trial(self._workspaces, definition, definition.verifier) as apart:
            await apart._unpack(artifacts)
            return await apart._test()

    async def _test(self) -> Graded:
        definition = self._definition
        fresh = "/logs/verifier" if definition.has_tests_built_in else "/logs/verifier /tests"
        await self._own(
            f"chmod u+rwx /logs; chmod -R u+rwX {fresh}; rm -rf {fresh} && mkdir -p /logs/verifier"
        )
        if not definition.has_tests_built_in:
            await self._copy_in([(definition.tests.folder.resolve(), "/tests")])
        result = await self._run(definition.tests, "/tests/test.sh")
        output = result.render()[-2000:]
        if result.timed_out:  # What they had written by then may not be their last word.
            raise InfrastructureError(
                f"The tests did not end in their {definition.tests.seconds:g} s."
            )
        spare = _spare_file()
        for name in ("reward.json", "reward.txt"):
            path = f"/logs/verifier/{name}"
            copied = await self.shell.execute(f"[ -f {path} ] && cp {path} {spare}", 60)
            if copied.exit_code == 0:
                return Graded(_parse_rewards(name, await self._get(spare)), output)
        raise InfrastructureError(
            "The tests wrote no /logs/verifier/reward.txt or reward.json. "
            f"They said: {output[-500:]}"
        )

    async def _artifacts(self) -> bytes:
        """As an archive. One that the agent did not make is left out."""
        artifacts = self._definition.artifacts
        places = [self._absolute(artifact.source) for artifact in artifacts]
        spare = _spare_file()
        commands = []
        for artifact, place in zip(artifacts, places, strict=True):
            skipped = join(f"--exclude={pattern}" for pattern in artifact.exclude)
            commands.append(f"tar -c --ignore-failed-read {skipped} {quote(place)} >>{spare}")
        await self.shell.execute("; ".join(commands), _OWN_SECONDS)
        archive = await self._get(spare, self._workspaces.limits.scratch_bytes)
        # As root in a container, the agent could have replaced tar.
        return await call_in_thread(lambda: only_under(places, archive), "files")

    async def _run(self, script: Script, path: str) -> CommandResult:
        # Not in the agent's shell, whose functions and PATH could stand in for any program.
        command = f"{self._prelude(script.variables)}; chmod +x {path} && {path}"
        return await self.shell.execute(command, script.seconds)

    def _prelude(self, more: Mapping[str, str]) -> str:
        steps = [f"cd -- {quote(self._workdir)}"]
        for name, value in {**self._machine.variables, **more}.items():
            spliced = '"$PATH"'.join(map(quote, value.split(OLD_PATH)))
            steps.append(f"export {quote(name)}={spliced}")
        return "; ".join(steps)

    async def _copy_in(self, files: Iterable[tuple[Path, str]]) -> None:
        if not files:
            return
        placed = [(source, self._absolute(target)) for source, target in files]
        folders = await self._folders_among([place for source, place in placed if source.is_file()])
        for index, (source, place) in enumerate(placed):
            if source.is_file() and place in folders:  # As with cp, it goes inside.
                placed[index] = (source, posixpath.join(place, source.name))
            folders.update(map(str, PurePosixPath(place).parents), [place] * source.is_dir())
        await self._unpack(await call_in_thread(lambda: pack_entries(placed), "files"))

    async def _folders_among(self, places: list[str]) -> set[str]:
        folders: set[str] = set()
        for start in range(0, len(places), _NAMES_AT_ONCE):
            some = places[start : start + _NAMES_AT_ONCE]
            signs = await self._own(f'for p in {join(some)}; do [ -d "$p" ]; printf $?; done')
            folders.update(place for place, sign in zip(some, signs, strict=False) if sign == "0")
        return folders

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._workdir, path))

    async def _unpack(self, archive: bytes) -> None:
        spare = _spare_file()
        try:
            await self.shell.put(spare, archive)
        except OSError as error:
            raise InfrastructureError(
                f"Can't copy the task's files in ({error}). Raise sandbox.scratch_mb."
            ) from error
        await self._own(f"tar -xf {spare} -C / --no-same-owner && rm {spare}")

    async def _get(self, path: str, limit: int = _MAX_REWARD_BYTES) -> bytes:
        try:
            return await self.shell.get(path, limit)
        except OSError as error:
            raise InfrastructureError(f"Can't read {path} in the sandbox: {error}") from error

    async def _own(self, command: str) -> str:
        result = await self.shell.execute(command, _OWN_SECONDS)
        if result.exit_code != 0:
            raise InfrastructureError(f"`{command[:80]}` fails: {result.render()[-300:]}")
        return result.output


@asynccontextmanager
async def start_trial(
    workspaces: Workspaces, definition: Definition, machine: Machine
) -> AsyncIterator[Trial]:
    """The agent's machine or the verifier's, for the length of the block."""
    limits = workspaces.limits
    limits = replace(limits, memory_bytes=max(limits.memory_bytes, machine.memory_bytes))
    try:
        image = await image_of(workspaces, machine)
        async with workspaces.start(Spec(limits, None, True, image)) as shell:
            trial = Trial(workspaces, definition, machine, shell)
            await trial.set_up()
            yield trial
    except SandboxError as error:
        raise InfrastructureError(str(error)) from error


async def image_of(workspaces: Workspaces, machine: Machine) -> str | None:
    """It is built if need be, once for each state of its folder."""
    context = machine.build
    builder = workspaces.isolation.builder
    if context is None or builder is None:
        return machine.image
    return await call_in_thread(
        lambda: builder.build(context, folder_digest(context), machine.build_seconds), "root"
    )


def _spare_file() -> str:
    """A name that the agent can't have taken."""
    return f"/tmp/.harbor-{secrets.token_hex(8)}"


def _parse_rewards(name: str, content: bytes) -> dict[str, float]:
    try:
        values = json.loads(content) if name.endswith(".json") else float(content)
    except (ValueError, RecursionError):
        values = None
    named: dict[str, Any] = values if isinstance(values, dict) else {"reward": values}
    are_numbers = all(
        isinstance(own, int | float) and abs(own) < math.inf for own in named.values()
    )
    if not named or not are_numbers:
        raise InfrastructureError(f"The tests' {name} holds {content[:80]!r}, which is no reward.")
    return {key: float(value) for key, value in named.items()}

"""The shell that an agent keeps for an episode."""

import asyncio
import fcntl
import logging
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from sandboxes.changes import Changes, find_changes, write_changes
from sandboxes.errors import SandboxError
from sandboxes.inside import Files
from sandboxes.launch import Sandbox, launch
from sandboxes.layers import WORKDIR, Layer
from sandboxes.limits import MAX_COMMAND_BYTES, MAX_PRINTED_BYTES, Limits
from sandboxes.output import CommandResult, HeadAndTail
from sandboxes.roots import Root
from sandboxes.threads import call_in_thread, in_thread

__all__ = ["WORKDIR", "CommandResult", "Limits", "Shell", "open_shell"]

logger = logging.getLogger(__name__)
T = TypeVar("T")

_WATCH_SECONDS = 0.25
_KILL_SECONDS = 5.0
_WORKDIR_MENTION = re.compile(rf"(?<![\w./-]){WORKDIR}(?![\w.-])")
_RESTARTED = "the shell was restarted; its folder, variables and /tmp are reset"


@asynccontextmanager
async def open_shell(
    tree: Path,
    limits: Limits,
    *,
    isolated: bool = True,
    root: Root | None = None,
    layer: Layer | None = None,
) -> AsyncIterator["Shell"]:
    """A shell with `tree` at /testbed, which is read-only unless it has a `layer`.

    None of its processes outlives the block.
    """
    shell = Shell(tree, limits, isolated, root or Root(), layer)
    try:
        await shell._start()
        yield shell
    finally:
        await shell._close()


class Shell:
    """Runs commands one at a time, keeping the folder, variables and functions between them.

    It is made by `open_shell`.
    """

    def __init__(
        self, tree: Path, limits: Limits, isolated: bool, root: Root, layer: Layer | None
    ) -> None:
        self.tree = tree
        self._limits = limits
        self._isolated = isolated
        self._root = root
        self._layer = layer
        self._lifetime = AsyncExitStack()
        self._sandbox: Sandbox
        self._turn = asyncio.Lock()
        self._running: set[asyncio.Task[CommandResult]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._stopped_for = ""
        self._closed = False

    async def run(self, command: str) -> CommandResult:
        """Run one command. Whatever it does is a result.

        SandboxError means that the machine failed, not the agent.
        """
        if self._closed:
            raise SandboxError("This shell is closed. Run commands inside its `async with` block.")
        if "\0" in command:
            return CommandResult("", None, note="not run: the command holds a NUL byte")
        if _is_too_long(command):
            note = f"not run: the command is over {MAX_COMMAND_BYTES} bytes"
            return CommandResult("", None, note=note)
        # It runs in a task of its own, so that a cancelled command is still killed and its reply is
        # not left for the next.
        cancelled = asyncio.Event()
        running = asyncio.create_task(self._run_in_turn(command, cancelled))
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    @property
    def files(self) -> Files:
        """/testbed and /tmp of a writable shell."""
        return Files(self._sandbox.areas, self._sandbox.owner)

    async def apply(self, changes: Changes) -> None:
        """Write changes to /testbed.

        Do it before the first command, since a running one could swap links in.
        """
        owner = self._sandbox.owner
        await self._with_testbed(lambda testbed: write_changes(testbed, changes, owner))

    async def finish(self) -> tuple[Changes, list[str]]:
        """End every process, then compare /testbed with `tree` from outside, by `find_changes`."""
        self._closed = True
        async with self._turn:
            return await self._halt_and_compare()

    async def _halt_and_compare(self) -> tuple[Changes, list[str]]:
        if self._watcher and self._watcher.cancel():
            await asyncio.wait([self._watcher])
        await call_in_thread(self._sandbox.halt, "leave")
        return await self._with_testbed(
            lambda testbed: find_changes(self.tree, testbed, self._root.prebuilt)
        )

    async def _with_testbed(self, work: Callable[[Path], T]) -> T:
        # The thread gets its own descriptor, which stays open even if we are cancelled.
        descriptor = os.dup(self._sandbox.areas["testbed"])

        def work_and_close() -> T:
            try:
                return work(Path(f"/proc/self/fd/{descriptor}"))
            except OSError as error:
                raise SandboxError(f"Can't read or write a sandbox's files: {error}") from error
            finally:
                os.close(descriptor)

        return await asyncio.shield(call_in_thread(work_and_close, "files"))

    async def _run_in_turn(self, command: str, cancelled: asyncio.Event) -> CommandResult:
        async with self._turn:
            if cancelled.is_set():
                return CommandResult("", None, note="cancelled")
            notes = []
            if self._stopped_for:
                notes.append(f"background jobs were killed: {self._stopped_for}")
            self._stopped_for = ""
            if self._sandbox.process.poll() is not None:
                notes.append(await self._restart())
            if self._watcher is None or self._watcher.done():
                self._watcher = asyncio.create_task(self._watch_usage())

            output = HeadAndTail(self._limits.output_bytes)
            exit_code = await self._exchange(command, output, cancelled)
            stopped_for = self._stopped_for
            self._stopped_for = ""
            text = output.text().replace(self._sandbox.workdir, WORKDIR)
            if stopped_for:
                notes.append(f"killed: {stopped_for}")
            if exit_code is None:
                notes.append(await self._restart())
            return CommandResult(
                output=text,
                exit_code=None if stopped_for else exit_code,
                timed_out=stopped_for == self._timeout_reason,
                truncated=output.truncated,
                note="; ".join(notes),
            )

    async def _exchange(
        self, command: str, output: HeadAndTail, cancelled: asyncio.Event
    ) -> int | None:
        """Send a command and collect its output. The exit code, or None if no reply came."""
        loop = asyncio.get_running_loop()
        sandbox = self._sandbox
        if sandbox.workdir != WORKDIR:
            # With no isolation there are no mounts, but prompts still say /testbed.
            command = _WORKDIR_MENTION.sub(lambda _: sandbox.workdir, command)
        payload = command.encode(errors="replace") or b":"
        pipe_bytes = fcntl.fcntl(sandbox.output, fcntl.F_GETPIPE_SZ)

        def read() -> None:
            with suppress(BlockingIOError):
                chunk = os.read(sandbox.output, max(pipe_bytes, 2**16))
                output.add(chunk)
                if not chunk:
                    loop.remove_reader(sandbox.output)
                elif output.total > MAX_PRINTED_BYTES:
                    loop.remove_reader(sandbox.output)
                    self._stop("too much output")

        async def ask() -> bytes:
            try:
                await loop.sock_sendall(sandbox.control, b"%d\n%b" % (len(payload), payload))
                return await loop.sock_recv(sandbox.control, 16)
            except ConnectionError:
                return b""

        reply = asyncio.create_task(ask())
        loop.add_reader(sandbox.output, read)
        try:
            deadline = loop.time() + self._limits.seconds
            while not (reply.done() or self._stopped_for):
                if cancelled.is_set() or loop.time() >= deadline:
                    self._stop("cancelled" if cancelled.is_set() else self._timeout_reason)
                seconds_left = max(0, deadline - loop.time())
                await asyncio.wait([reply], timeout=min(_WATCH_SECONDS, seconds_left))
            # Count rounds and not seconds, so that a stalled event loop is not taken for a
            # supervisor that doesn't answer.
            for _ in range(int(_KILL_SECONDS / _WATCH_SECONDS)):
                await asyncio.wait([reply], timeout=_WATCH_SECONDS)
                if reply.done():
                    break
                sandbox.kill_commands()
            # All that the command wrote is in the pipe by now. Background jobs are not waited for.
            read()
            if reply.done() and reply.result().strip().isdigit():
                return int(reply.result())
            return None
        finally:
            loop.remove_reader(sandbox.output)
            if reply.cancel():
                await asyncio.wait([reply])

    async def _watch_usage(self) -> None:
        """Kill the commands when together they pass a limit; the kernel limits each process.

        This returns once nothing is running, and the next command starts it again.
        """
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                threads, memory = await call_in_thread(self._sandbox.usage, "watch")
            except OSError as error:
                logger.warning("Can't measure a sandbox's memory and processes just now: %s", error)
                continue
            if memory > self._limits.memory_bytes:
                self._stop(f"over {self._limits.memory_bytes // 2**20} MB of memory")
            elif threads >= self._limits.processes:
                self._stop(f"reached {self._limits.processes} processes")
            elif not threads and not self._turn.locked():
                return

    @property
    def _timeout_reason(self) -> str:
        return f"timed out after {self._limits.seconds:g} s"

    def _stop(self, reason: str) -> None:
        self._stopped_for = self._stopped_for or reason
        self._sandbox.kill_commands()

    async def _start(self) -> None:
        starting = in_thread(
            lambda: launch(self.tree, self._limits, self._isolated, self._root, self._layer),
            "launch",
        )
        self._sandbox = await self._lifetime.enter_async_context(starting)

    async def _restart(self) -> str:
        if self._watcher and self._watcher.cancel():
            await asyncio.wait([self._watcher])
        logger.warning("A sandbox died or stopped answering, and is being restarted.")
        edits: Changes = {}
        if self._layer:
            edits, _ = await self._halt_and_compare()
        await self._lifetime.aclose()
        await self._start()
        if edits:
            await self.apply(edits)
        return _RESTARTED

    async def _close(self) -> None:
        self._closed = True
        tasks = [task for task in (*self._running, self._watcher) if task and task.cancel()]
        try:
            if tasks:
                await asyncio.wait(tasks)
        finally:
            await self._lifetime.aclose()


def _is_too_long(command: str) -> bool:
    if len(command) > MAX_COMMAND_BYTES:  # A huge one is refused without being encoded.
        return True
    return len(command.encode(errors="replace")) > MAX_COMMAND_BYTES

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
    """A shell with `tree` at /testbed, read-only unless it has a `layer`. None of its processes outlives the block."""
    shell = Shell(tree, limits, isolated, root or Root(), layer)
    try:
        await shell._start()
        yield shell
    finally:
        await shell._close()


class Shell:
    """Runs commands one at a time, keeping the folder, variables and functions. Made by `open_shell`."""

    def __init__(
        self, tree: Path, limits: Limits, isolated: bool, root: Root, layer: Layer | None
    ) -> None:
        self.tree, self._limits, self._isolated, self._root, self._layer = (
            tree,
            limits,
            isolated,
            root,
            layer,
        )
        self._lifetime = AsyncExitStack()
        self._sandbox: Sandbox
        self._turn = asyncio.Lock()
        self._running: set[asyncio.Task[CommandResult]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._stopped_for = ""
        self._closed = False

    async def run(self, command: str) -> CommandResult:
        """Whatever the command does is a result. SandboxError means that the machine failed, not the agent."""
        if self._closed:
            raise SandboxError("This shell is closed. Run commands inside its `async with` block.")
        if "\0" in command:
            return CommandResult("", None, note="not run: the command holds a NUL byte")
        if (
            len(command) > MAX_COMMAND_BYTES
            or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES
        ):
            return CommandResult(
                "", None, note=f"not run: the command is over {MAX_COMMAND_BYTES} bytes"
            )
        # In a task of its own, so that a cancelled command is still killed and its reply is not left for the next.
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
        """Before the first command, since links could be swapped in while anything runs."""
        owner = self._sandbox.owner
        await self._with_testbed(lambda testbed: write_changes(testbed, changes, owner))

    async def finish(self) -> tuple[Changes, list[str]]:
        """End every process, then compare /testbed with `tree` from outside, as `find_changes` does."""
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
        descriptor = os.dup(
            self._sandbox.areas["testbed"]
        )  # The thread's own, in case we are cancelled.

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
            notes = (
                [f"background jobs were killed: {self._stopped_for}"] if self._stopped_for else []
            )
            self._stopped_for = ""
            if self._sandbox.process.poll() is not None:
                notes.append(await self._restart())
            if self._watcher is None or self._watcher.done():
                self._watcher = asyncio.create_task(self._watch_usage())

            output = HeadAndTail(self._limits.output_bytes)
            exit_code = await self._exchange(command, output, cancelled)
            stopped_for, self._stopped_for = self._stopped_for, ""
            text = output.text().replace(self._sandbox.workdir, WORKDIR)
            if stopped_for:
                notes.append(f"killed: {stopped_for}")
            if exit_code is None:
                notes.append(await self._restart())
            timed_out = stopped_for == self._timeout_reason
            return CommandResult(
                text,
                None if stopped_for else exit_code,
                timed_out,
                output.truncated,
                "; ".join(notes),
            )

    async def _exchange(
        self, command: str, output: HeadAndTail, cancelled: asyncio.Event
    ) -> int | None:
        """Send a command and collect its output. None if the supervisor is dead or deaf."""
        loop, sandbox = asyncio.get_running_loop(), self._sandbox
        if (
            sandbox.workdir != WORKDIR
        ):  # With no isolation there are no mounts, but prompts still say /testbed.
            command = re.sub(
                rf"(?<![\w./-]){WORKDIR}(?![\w.-])", lambda _: sandbox.workdir, command
            )
        payload = command.encode(errors="replace") or b":"
        pipe_bytes = fcntl.fcntl(sandbox.output, fcntl.F_GETPIPE_SZ)

        def read() -> None:
            with suppress(BlockingIOError):
                output.add(chunk := os.read(sandbox.output, max(pipe_bytes, 2**16)))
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
                await asyncio.wait(
                    [reply], timeout=min(_WATCH_SECONDS, max(0, deadline - loop.time()))
                )
            # Counted in rounds, so that a stalled event loop is not taken for a deaf supervisor.
            for _ in range(int(_KILL_SECONDS / _WATCH_SECONDS)):
                await asyncio.wait([reply], timeout=_WATCH_SECONDS)
                if reply.done():
                    break
                sandbox.kill_commands()
            read()  # All that the command wrote is in the pipe by now. Background jobs are not waited for.
            return (
                int(reply.result()) if reply.done() and reply.result().strip().isdigit() else None
            )
        finally:
            loop.remove_reader(sandbox.output)
            if reply.cancel():
                await asyncio.wait([reply])

    async def _watch_usage(self) -> None:
        """The kernel limits each process's memory; this limits their sum. It rests while nothing runs."""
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
        edits, _ = await self._halt_and_compare() if self._layer else ({}, [])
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

"""A `Shell` over a supervisor on this machine."""

import asyncio
import fcntl
import logging
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from sandboxes.changes import Changes, find_changes, write_changes
from sandboxes.errors import SandboxError
from sandboxes.limits import MAX_PRINTED_BYTES
from sandboxes.local.inside import Files
from sandboxes.local.supervisor import Jail, Supervisor, launch
from sandboxes.output import CommandResult, HeadAndTail
from sandboxes.protocol import Spec
from sandboxes.roots import Root
from sandboxes.shell import refusal
from sandboxes.threads import call_in_thread, in_thread

logger = logging.getLogger(__name__)
T = TypeVar("T")

_WATCH_SECONDS = 0.25
_KILL_SECONDS = 5.0
_TIMED_OUT = "timed out"
_RESTARTED = "the shell was restarted; its folder, variables and /tmp are reset"


class _Command(NamedTuple):
    text: str
    seconds: float
    fresh: bool
    """Whether it runs without the state that the others have left."""


@asynccontextmanager
async def open_shell(jail: Jail, spec: Spec, root: Root) -> AsyncIterator["LocalShell"]:
    """None of its processes outlives the block."""
    shell = LocalShell(jail, spec, root)
    try:
        await shell._start()
        yield shell
    finally:
        await shell._close()


class LocalShell:
    """See Shell. It runs commands one at a time, and is made by `open_shell`."""

    def __init__(self, jail: Jail, spec: Spec, root: Root) -> None:
        self._jail = jail
        self._spec = spec
        self._limits = spec.limits
        self._root = root
        self._lifetime = AsyncExitStack()
        self._sandbox: Supervisor
        self._turn = asyncio.Lock()
        self._running: set[asyncio.Task[CommandResult]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._stopped_for = ""
        self._closed = False

    @property
    def tree(self) -> Path:
        """See Shell."""
        assert self._spec.tree is not None
        return self._spec.tree

    async def run(self, command: str) -> CommandResult:
        """See Shell."""
        return await self._submit(_Command(command, self._limits.seconds, fresh=False))

    async def execute(self, command: str, seconds: float) -> CommandResult:
        """See Sandbox."""
        return await self._submit(_Command(command, seconds, fresh=True))

    async def kill(self) -> None:
        """See Sandbox."""
        self._sandbox.kill_commands()
        await self.execute(":", _KILL_SECONDS)  # The supervisor answers in order.

    async def put(self, path: str, content: bytes) -> None:
        """Makes missing folders. On a full disk, the file stays as it was."""
        self._files.write(path, content)

    async def get(self, path: str, limit: int) -> bytes:
        """A regular file's content. A file of over `limit` bytes is refused."""
        return self._files.read(path, limit)

    async def remove(self, path: str) -> None:
        """See Shell."""
        self._files.remove(path)

    async def names(self, path: str, limit: int) -> list[str]:
        """See Shell."""
        return self._files.names(path, limit)

    async def _submit(self, command: _Command) -> CommandResult:
        if self._closed:
            raise SandboxError("This shell is closed. Run commands inside its `async with` block.")
        refused = refusal(command.text)
        if refused:
            return refused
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
    def _files(self) -> Files:
        return Files(self._sandbox.areas, self._sandbox.owner)

    async def apply(self, changes: Changes) -> None:
        """See Shell."""
        owner = self._sandbox.owner
        await self._with_testbed(lambda testbed: write_changes(testbed, changes, owner))

    async def finish(self) -> tuple[Changes, list[str]]:
        """See Shell."""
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

    async def _run_in_turn(self, command: _Command, cancelled: asyncio.Event) -> CommandResult:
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
            text = output.text()
            for named, real in self._sandbox.moved.items():
                text = text.replace(real, named)
            if stopped_for:
                notes.append(f"killed: {stopped_for}")
            if exit_code is None:
                notes.append(await self._restart())
            return CommandResult(
                output=text,
                exit_code=None if stopped_for else exit_code,
                timed_out=stopped_for.startswith(_TIMED_OUT),
                truncated=output.truncated,
                note="; ".join(notes),
            )

    async def _exchange(
        self, command: _Command, output: HeadAndTail, cancelled: asyncio.Event
    ) -> int | None:
        """Send a command and collect its output. The exit code, or None if no reply came."""
        loop = asyncio.get_running_loop()
        sandbox = self._sandbox
        text = command.text
        if sandbox.moved:
            text = _mentions(sandbox.moved).sub(lambda named: sandbox.moved[named[0]], text)
        payload = text.encode(errors="replace") or b":"
        header = b"%d%b\n" % (len(payload), b" fresh" * command.fresh)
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
                await loop.sock_sendall(sandbox.control, header + payload)
                return await loop.sock_recv(sandbox.control, 16)
            except ConnectionError:
                return b""

        reply = asyncio.create_task(ask())
        loop.add_reader(sandbox.output, read)
        try:
            deadline = loop.time() + command.seconds
            while not (reply.done() or self._stopped_for):
                if cancelled.is_set() or loop.time() >= deadline:
                    too_slow = f"{_TIMED_OUT} after {command.seconds:g} s"
                    self._stop("cancelled" if cancelled.is_set() else too_slow)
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

    def _stop(self, reason: str) -> None:
        self._stopped_for = self._stopped_for or reason
        self._sandbox.kill_commands()

    async def _start(self) -> None:
        starting = in_thread(lambda: launch(self._jail, self._spec, self._root), "launch")
        self._sandbox = await self._lifetime.enter_async_context(starting)

    async def _restart(self) -> str:
        if self._watcher and self._watcher.cancel():
            await asyncio.wait([self._watcher])
        logger.warning("A sandbox died or stopped answering, and is being restarted.")
        edits: Changes = {}
        if self._spec.tree is None:
            raise SandboxError("A sandbox died, and with it the files that its task had written.")
        if self._spec.writable:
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


def _mentions(folders: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w./-])({'|'.join(folders)})(?![\w.-])")

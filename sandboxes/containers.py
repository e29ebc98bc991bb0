"""Docker or Podman as a back end, through its command line.

A container's first process reads a pipe from the trainer, and ends with it. An undertaker then
removes the container, in case a command has kept that pipe open.
"""

import asyncio
import errno
import functools
import os
import re
import resource
import secrets
import subprocess
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

from sandboxes.archives import pack_entries, pack_files
from sandboxes.cleanup import Undertaker
from sandboxes.images import check_name
from sandboxes.limits import MAX_PRINTED_BYTES
from sandboxes.mounts import bind_mounts, mount_option
from sandboxes.output import HeadAndTail
from sandboxes.programs import TOOLS, find_program
from sandboxes.protocol import WORKDIR, CommandResult, SandboxError, Spec
from sandboxes.roots import Root
from sandboxes.surroundings import Surroundings
from sandboxes.threads import call_in_thread, in_thread

LABEL = "codescout.sandbox"
BUILT = "localhost/codescout-built"
_EMPTY_IMAGE = "localhost/codescout-empty:1"
_NOBODY = "65534:65534"
_STORES = ("docker://", "docker-daemon:", "containers-storage:")
# It kills with a builtin, which works even when no process can be started.
_FIRST_PROCESS = (
    "trap '' HUP INT QUIT TERM; echo ready; "
    "while read -r _; do while kill -KILL -1 2>/dev/null; do :; done; echo killed; done"
)
# The last line tells the command's own failure from the engine's, and spares waiting for
# background jobs to close the output.
_RUN = '(ulimit -c 0 -d "$1"; exec bash --norc -c -- "$0") 2>&1 </dev/null; printf "$2%03d" $?'
_PODMAN_PROCESSES = 2**15


class Containers:
    """A `Backend`. `engine` is docker or podman.

    An image that is a whole task runs as the engine has it. Around a snapshot, the root is the same
    as in the other back ends, mounted into an empty image.
    """

    def __init__(self, engine: str, surroundings: Surroundings) -> None:
        self._engine = str(find_program(engine))
        self._is_podman = engine == "podman"
        self._surroundings = surroundings
        self._building: dict[str, threading.Lock] = {}

    @asynccontextmanager
    async def start(self, spec: Spec) -> AsyncIterator["Container"]:
        """See Backend."""
        async with in_thread(partial(self._running, spec), "launch") as container:
            yield container

    def build(self, context: Path, tag: str, seconds: float) -> str:
        """The name of the image that a folder's Dockerfile makes. It is built once for each tag."""
        name = f"{BUILT}:{tag}"
        with self._building.setdefault(name, threading.Lock()):  # A group starts all at once.
            if not self._has_image(name):
                folder = str(context.absolute())
                self._call("build", "--quiet", f"--tag={name}", folder, seconds=seconds)
        return name

    @contextmanager
    def _running(self, spec: Spec) -> Iterator["Container"]:
        name = f"codescout-{secrets.token_hex(8)}"
        with ExitStack() as stack:
            root = None
            if spec.image and spec.tree is None:
                options = ["--entrypoint=bash", self._engines_name(spec.image)]
            else:
                root = stack.enter_context(self._surroundings.lease(spec))
                options = [*_around(spec, root), "--entrypoint=bash", self._empty_image]
            at_once = ["--time=0"] if self._is_podman else []
            undertaker = Undertaker(self._engine, "rm", "--force", *at_once, name)
            command = [self._engine, "run", "--rm", "--interactive", f"--name={name}"]
            command += [*self._limits(spec), *options, "--norc", "-c", _FIRST_PROCESS]
            pipe = subprocess.PIPE
            first = stack.enter_context(
                subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
                )
            )
            stack.callback(undertaker.run)
            assert first.stdout and first.stderr
            if first.stdout.readline() != b"ready\n":
                reason = first.stderr.read().decode(errors="replace").strip()[-400:]
                raise SandboxError(f"{self._engine} can't start a container ({reason}).")
            # Not an option of `run`, which would make the folder, and give its mode to the mount.
            workdir = [f"--workdir={WORKDIR}"] if spec.tree else []
            if root and spec.tree and spec.writable:
                entries = [(entry, entry.name) for entry in sorted(spec.tree.iterdir())]
                entries += [(file, path) for path, file in root.prebuilt.items()]
                unpack = ("tar", "-xf", "-")
                self._call(
                    "exec", "--interactive", *workdir, name, *unpack, stdin=pack_entries(entries)
                )
            yield Container([self._engine, "exec", *workdir], name, first, spec)

    def _limits(self, spec: Spec) -> list[str]:
        limits = spec.limits
        in_memory = limits.scratch_bytes + limits.disk_bytes * spec.writable
        options = [
            *(f"--label={LABEL}", "--security-opt=no-new-privileges"),
            *("--log-driver=none", "--hostname=sandbox"),
            f"--memory={limits.memory_bytes + in_memory}",
            f"--pids-limit={limits.processes + 16}",  # The engine's own helpers have threads.
        ]
        if not spec.network:
            options.append("--network=none")
        if self._is_podman:
            # It would pass the host's proxies on, and ask for more than our own hard limits.
            options.append("--http-proxy=false")
            files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            options += [f"--ulimit=nofile={files}", f"--ulimit=nproc={_PODMAN_PROCESSES}"]
        return options

    def _engines_name(self, image: str) -> str:
        check_name(image)
        images = self._surroundings.images
        if image.startswith(f"{BUILT}:") or images is None:
            return image
        address = images.source.replace("{image}", image)
        store = next((store for store in _STORES if address.startswith(store)), "")
        if not store and not self._is_podman:
            raise SandboxError(
                f"Docker can't run {address}. Load the image with `skopeo copy`, "
                "and set sandbox.images=docker-daemon:{image}."
            )
        return address.removeprefix(store)

    @functools.cached_property
    def _empty_image(self) -> str:
        if not self._has_image(_EMPTY_IMAGE):
            self._call("import", "-", _EMPTY_IMAGE, stdin=pack_files({}))
        return _EMPTY_IMAGE

    def _has_image(self, name: str) -> bool:
        return bool(self._call("images", "--quiet", name).strip())

    def _call(self, *arguments: str, stdin: bytes = b"", seconds: float = 600) -> bytes:
        what = f"`{Path(self._engine).name} {arguments[0]}`"
        try:
            done = subprocess.run(
                [self._engine, *arguments], input=stdin, capture_output=True, timeout=seconds
            )
        except subprocess.TimeoutExpired as error:
            raise SandboxError(f"{what} did not end in {seconds:g} s.") from error
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip()[-400:]
            raise SandboxError(f"{what} fails ({reason}).")
        return done.stdout


def _around(spec: Spec, root: Root) -> list[str]:
    """The options that lay `root` and the snapshot into an empty image."""
    limits = spec.limits
    mounts = bind_mounts(root, whole=True)
    options = [f"--tmpfs=/tmp:exec,mode=1777,size={limits.scratch_bytes}"]
    if spec.tree:
        options += ["--read-only", f"--user={_NOBODY}", "--cap-drop=all"]
    if spec.tree and spec.writable:
        files = (path.lstat().st_size + 4096 for path in spec.tree.rglob("*"))
        size = limits.disk_bytes + sum(files) + root.prebuilt_bytes()
        options.append(f"--tmpfs={WORKDIR}:exec,mode=777,size={size}")
    elif spec.tree:
        mounts.append((spec.tree, Path(WORKDIR)))
    variables = root.environment(TOOLS, "/tmp", "/tmp/.shell")
    options += [f"--env={name}={value}" for name, value in variables.items()]
    return options + [f"--mount={mount_option(*mount)}" for mount in mounts]


class Container:
    """A `Sandbox`."""

    def __init__(
        self, execute: list[str], name: str, first: subprocess.Popen[bytes], spec: Spec
    ) -> None:
        self._execute = execute
        self._name = name
        self._first = first
        self._limits = spec.limits

    async def execute(self, command: str, seconds: float) -> CommandResult:
        """See Sandbox."""
        output = HeadAndTail(self._limits.output_bytes)
        memory_kb = str(self._limits.memory_bytes // 1024)
        mark = secrets.token_hex(16)
        exit_code = None
        # If the container still answers below, that is the doing of this command or an earlier one.
        note = "killed: it used up the sandbox, or ended it"
        async with self._client(["bash", "--norc", "-c", _RUN, command, memory_kb, mark]) as client:
            assert client.stdout
            try:
                async with asyncio.timeout(seconds):
                    exit_code = await _read_to_mark(client.stdout, mark, output)
            except TimeoutError:
                note = f"killed: timed out after {seconds:g} s"
            except asyncio.CancelledError:
                await asyncio.shield(self.kill())
                raise
        if exit_code is not None:
            note = ""
        elif output.total > MAX_PRINTED_BYTES:
            note = "killed: too much output"
        if note:
            await self.kill()
        return CommandResult(output.text(), exit_code, "timed out" in note, output.truncated, note)

    async def put(self, path: str, content: bytes) -> None:
        """See Sandbox."""
        write = ["bash", "--norc", "-c", 'rm -rf -- "$0" && cat >"$0"', path]
        async with self._client(write, "--interactive") as client:
            _, complaints = await client.communicate(content)
        if client.returncode:
            raise OSError(errno.EIO, complaints.decode(errors="replace").strip()[-200:])

    async def get(self, path: str, limit: int) -> bytes:
        """See Sandbox."""
        script = f'[ -f "$0" ] && head -c {limit + 1} -- "$0"'
        async with self._client(["bash", "--norc", "-c", script, path]) as client:
            content, _ = await client.communicate()
        if client.returncode or len(content) > limit:
            number = errno.ENOENT if client.returncode else errno.EFBIG
            raise OSError(number, os.strerror(number))
        return content

    async def kill(self) -> None:
        """See Sandbox."""

        def ask() -> bytes:
            assert self._first.stdin and self._first.stdout
            try:
                self._first.stdin.write(b"\n")
            except BrokenPipeError:
                return b""
            return self._first.stdout.readline(100)

        if not await call_in_thread(ask, "watch"):
            raise SandboxError(f"The container {self._name} has ended.")

    @asynccontextmanager
    async def _client(
        self, command: Sequence[str], *options: str
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        client = await asyncio.create_subprocess_exec(
            *self._execute,
            *options,
            self._name,
            *command,
            stdin=subprocess.PIPE if options else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            yield client
        finally:
            if client.returncode is None:
                client.kill()
                await client.communicate()


async def _read_to_mark(stream: asyncio.StreamReader, mark: str, output: HeadAndTail) -> int | None:
    """The exit code that follows `mark`. None if the stream ends before it, or is too long."""
    ending = re.compile(rf"{mark}(\d\d\d)".encode())
    held = b""  # It may be the start of the mark.
    try:
        while output.total <= MAX_PRINTED_BYTES and not stream.at_eof():
            held += await stream.read(2**20)
            found = ending.search(held)
            if found:
                held = held[: found.start()]
                return int(found[1])
            output.add(held[: -len(mark) - 3])
            held = held[-len(mark) - 3 :]
        return None
    finally:
        output.add(held)

"""One place in the pool, kept filled with a healthy server that holds the current weights."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tenacity import (
    AsyncRetrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_never,
    wait_exponential,
)

from codescout_jax.config.engine import EngineSettings
from codescout_jax.engines.sglang.client import (
    Client,
    RefusedError,
    Reply,
    ServerError,
    UnreachableError,
)
from codescout_jax.engines.sglang.process import Launch, ServerProcess
from codescout_jax.engines.sglang.weights import Snapshot
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.runtime.stopwatch import IdleClock

logger = logging.getLogger(__name__)

_RESTART_ATTEMPTS = 3
_POLL_SECONDS = 0.25
_HEALTH_EVERY_SECONDS = 5.0


@dataclass
class Shared:
    """What the engine and its servers have in common."""

    settings: EngineSettings
    training: bool
    key: str | None = field(repr=False)
    check: Callable[[str, dict[str, Any]], None]
    """Given a server's address and description, raises if it does not suit the run."""
    launch: Launch | None = None
    """None when the servers are somebody else's."""
    current: Snapshot | None = None
    counts: Counter[str] = field(default_factory=Counter)


class Server:
    """One server of the pool. After a failure it is started, or connected to, again."""

    def __init__(self, index: int, shared: Shared) -> None:
        self._index = index
        self._shared = shared
        self._settings = shared.settings
        self.client: Client
        self.process: ServerProcess | None = None
        self.description: dict[str, Any] = {}
        self.up = False
        self.given_up = False
        self.problem = ""
        """Why it last went down."""
        self.requests = 0
        """Those sent, and those waiting for an update to end."""
        self.loads = 0
        """How many loads of weights have begun. Each aborts the requests in flight."""
        self.needs: list[Snapshot] = []
        """The weights that it holds, which a failed load reads again, and any being loaded."""
        self.adapter: str | None = None
        """The name under which it holds its adapter."""
        self.idle = IdleClock()
        self._held: Snapshot | None = None
        self._in_flight = 0
        self._not_loading = asyncio.Event()
        self._not_loading.set()
        self._last_alive = 0.0
        self._resources = contextlib.AsyncExitStack()
        self._aborts: set[asyncio.Task[None]] = set()

    async def connect(self) -> None:
        """Start the process if it is ours, and wait for an answer. It gets no traffic yet."""
        if self._shared.launch:
            self.process = ServerProcess(self._shared.launch, self._index)
            self._resources.push_async_callback(asyncio.to_thread, self.process.kill)
        url = self.process.url if self.process else self._settings.urls[self._index]
        self.client = Client(url, self._shared.key)
        self._resources.push_async_callback(self.client.close)
        if self.process:
            await self._wait_until_started(self.process)
        self.description = await self.client.describe()
        self._shared.check(url, self.description)
        if self._shared.training:
            # Another trainer may have left it paused. This also finds a wrong key early.
            await self.client.resume()
        # Compiling takes minutes, in which a server in service would be taken for dead.
        await self.client.warm_up(self._settings.start_timeout_seconds)

    async def disconnect(self) -> None:
        """Fail its calls in flight, and kill its process if it is ours."""
        self.up = False
        self.needs = []
        self._held = None
        if self.process:
            self.adapter = None
        await self._resources.aclose()

    def fail(self, problem: str) -> None:
        """Takes it out of service at once. `supervise` does the rest."""
        if self.up:
            self.up = False
            self.problem = problem

    async def generate(
        self, prompt: list[int], sampling: dict[str, Any], routes_from: int | None
    ) -> Reply:
        """Waits while weights are being loaded. Raises ServerError if the server is down."""
        self.requests += 1
        try:
            while not self._not_loading.is_set():
                await self._not_loading.wait()
            if not self.up:
                raise ServerError(self.problem)
            return await self._send(prompt, sampling, routes_from)
        finally:
            self.requests -= 1

    async def load(self, snapshot: Snapshot) -> None:
        """Load weights or an adapter. Requests in flight return what they have; new ones wait.

        The server is never paused, so no error and no crash of the trainer can leave it paused.
        Its cache is flushed with nothing running or queued, and no reply mixes two sets of weights.
        """
        client = self.client
        self.needs.append(snapshot)
        self.loads += 1
        self._not_loading.clear()
        try:
            deadline = time.monotonic() + self._settings.hang_timeout_seconds
            # One abort is not enough: a request may still be on its way to the server.
            while self._in_flight:
                if time.monotonic() > deadline:
                    raise ServerError(
                        f"The SGLang server at {client.url} did not give up its requests."
                    )
                await client.abort()
                await asyncio.sleep(0.05)
            await self._replace_held(snapshot)
            self.needs = [snapshot]
        except BaseException as error:
            # It is now unknown which weights it holds, and what is in its cache.
            cancelled = f"An update of the SGLang server at {client.url} was cancelled."
            self.fail(str(error) or cancelled)
            raise
        finally:
            self._last_alive = time.monotonic()
            self._not_loading.set()

    async def supervise(self) -> None:
        """Bring the server back after each failure, until cancelled or until that fails too."""
        while True:
            await self._wait_until_down()
            logger.warning(
                "%s\nIts requests go to the other servers, or wait for it.", self.problem
            )
            self._shared.counts["server_failures"] += 1
            retrying = AsyncRetrying(
                retry=retry_if_exception_type(CodeScoutError),
                stop=stop_after_attempt(_RESTART_ATTEMPTS) if self._shared.launch else stop_never,
                wait=wait_exponential(multiplier=0.5, max=10),
                reraise=True,
            )
            try:
                await retrying(self._recover)
            except CodeScoutError as error:
                logger.error("Giving up on a server after %d starts. %s", _RESTART_ATTEMPTS, error)
                self.given_up = True
                await self.disconnect()
                return
            logger.warning("The SGLang server at %s is back in service.", self.client.url)
            self._shared.counts["server_recoveries"] += 1

    async def _replace_held(self, snapshot: Snapshot) -> None:
        seconds = self._settings.start_timeout_seconds
        held = self._held
        self._held = None
        if self.adapter:
            # After a failure the server may have been restarted, and no longer know the adapter.
            with contextlib.nullcontext() if held else contextlib.suppress(RefusedError):
                await self.client.unload_adapter(self.adapter)
            self.adapter = None
        weights = snapshot.base or snapshot
        if not (snapshot.base and held and weights in (held, held.base)):
            await self.client.load(weights.folder, weights.label, seconds)
        if snapshot.base:
            self.adapter = f"{snapshot.label}-{self.loads}"  # A name can be used only once.
            await self.client.load_adapter(snapshot.folder, self.adapter, seconds)
        self._held = snapshot

    async def _recover(self) -> None:
        await self.disconnect()
        try:
            await self.connect()
            if not self.process:
                await self.client.check_health(self._settings.hang_timeout_seconds)
            # Newer weights may arrive during a load. Nothing is awaited between the last check
            # and `up = True`, so none can be missed.
            while self._shared.current and self.needs != [self._shared.current]:
                await self.load(self._shared.current)
        except CodeScoutError as error:
            self.problem = str(error)
            raise
        self.up = True

    async def _send(
        self, prompt: list[int], sampling: dict[str, Any], routes_from: int | None
    ) -> Reply:
        client = self.client
        rid = uuid.uuid4().hex  # Aborts match by prefix, so ids are random and of one length.
        self._in_flight += 1
        try:
            with self.idle.busy():
                return await self._generate_with_held(rid, prompt, sampling, routes_from)
        except UnreachableError as error:
            self.fail(str(error))
            raise
        except asyncio.CancelledError:
            abort = asyncio.create_task(_abort(client, rid))
            self._aborts.add(abort)
            abort.add_done_callback(self._aborts.discard)
            raise
        finally:
            self._in_flight -= 1

    async def _generate_with_held(
        self, rid: str, prompt: list[int], sampling: dict[str, Any], routes_from: int | None
    ) -> Reply:
        client = self.client
        held = self._held
        if not (held and held.base):
            return await client.generate(rid, prompt, sampling, routes_from=routes_from)
        base = held.base.label
        try:
            reply = await client.generate(rid, prompt, sampling, self.adapter, routes_from)
        except RefusedError as error:
            if await client.weight_version() == base:
                raise
            self.fail(f"The SGLang server at {client.url} has lost its adapter: it restarted.")
            raise ServerError(self.problem) from error
        # A reply names only the weights. The adapter is the one that the request named.
        labels = [held.label if label == base else label for label in reply.labels]
        return replace(reply, labels=labels)

    async def _wait_until_started(self, process: ServerProcess) -> None:
        seconds = self._settings.start_timeout_seconds
        deadline = time.monotonic() + seconds
        seconds_left = seconds
        while seconds_left > 0:
            exit_report = process.exit_report()
            if exit_report:
                raise InfrastructureError(exit_report)
            with contextlib.suppress(ServerError):
                return await self.client.check_health(seconds_left)
            await asyncio.sleep(_POLL_SECONDS)
            seconds_left = deadline - time.monotonic()
        raise InfrastructureError(
            f"No SGLang server started in {seconds:g} s. "
            f"See {process.log}, or raise engine.start_timeout_seconds."
        )

    async def _wait_until_down(self) -> None:
        """Take the server out of service if its process ends, or it is silent for too long."""
        seconds = self._settings.hang_timeout_seconds
        self._last_alive = time.monotonic()
        heartbeat = asyncio.create_task(self._listen_for_life())
        try:
            while self.up:
                before = time.monotonic()
                await asyncio.sleep(_POLL_SECONDS)
                # Time in which this process stood still says nothing about the server.
                self._last_alive += max(0.0, time.monotonic() - before - 2 * _POLL_SECONDS)
                exit_report = self.process.exit_report() if self.process else None
                if exit_report:
                    self.fail(exit_report)
                elif self._not_loading.is_set() and time.monotonic() - self._last_alive > seconds:
                    self.fail(
                        f"The SGLang server at {self.client.url} "
                        f"showed no sign of life for {seconds:g} s."
                    )
        finally:
            heartbeat.cancel()

    async def _listen_for_life(self) -> None:
        seconds = self._settings.hang_timeout_seconds
        while True:
            await asyncio.sleep(min(_HEALTH_EVERY_SECONDS, seconds / 4))
            await self._not_loading.wait()
            # A failed check leaves `_last_alive` as it was, and `_wait_until_down` acts on that.
            with contextlib.suppress(InfrastructureError):
                await self.client.check_health(seconds)
                self._last_alive = time.monotonic()


async def _abort(client: Client, rid: str) -> None:
    # This only saves time: within seconds the server notices the closed connection, and drops the
    # request itself.
    with contextlib.suppress(ServerError, RefusedError):
        await client.abort(rid)

"""The proxy as the trainer sees it: started, asked for batches, told what became of them, and closed."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from codescout_jax import console
from codescout_jax.chat.template import Chat
from codescout_jax.engines.protocol import Engine
from codescout_jax.episodes.forest import common_prefix
from codescout_jax.episodes.records import Group
from codescout_jax.proxy import batches, calls, status
from codescout_jax.proxy.completions import Completions
from codescout_jax.proxy.launcher import Launcher
from codescout_jax.proxy.server import Server
from codescout_jax.proxy.setup import ProxySetup
from codescout_jax.proxy.store import Store
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)

KEY_VARIABLE = "CODESCOUT_PROXY_KEY"
_LOOK_SECONDS = 5.0
"""How often a wait looks for finished checkpoints and for groups that never fill."""


def open_store(setup: ProxySetup) -> Store:
    """The run's store, made if it is new."""
    return Store(setup.folder.proxy_store, setup.identity)


class Proxy:
    def __init__(
        self,
        setup: ProxySetup,
        chat: Chat,
        engine: Engine,
        task_at: Callable[[int], Task] | None = None,
    ) -> None:
        self._setup, self._env, self._chat = setup, setup.env, chat
        self._users_key, self._own_key = (
            os.environ.get(KEY_VARIABLE, "").strip(),
            f"cs-{secrets.token_hex(24)}",
        )
        self._warned: list[str] = []
        self.store = open_store(setup)
        completions = self._completions = Completions(setup, chat, engine, self.store)
        self.server = Server(
            setup,
            completions,
            self.store,
            [key for key in (self._users_key, self._own_key) if key],
        )
        self.launcher = None
        if task_at:
            self.launcher = Launcher(
                setup, task_at, self.server, completions, self.store, self._own_key
            )

    async def serve(self, step: int) -> None:
        """The engine has the weights of `step`. The first time, that is where the run resumes."""
        self.server.step = step
        if self.server.url:
            return
        await self.store.run(batches.resume, step)
        await self.server.start()
        logger.info("The proxy is listening at %s/v1", self.server.url)
        if not self._users_key and not self.launcher:
            message = (
                f"{KEY_VARIABLE} is not set. Until this process ends, the key is {self._own_key}"
            )
            console.stderr.print(message, soft_wrap=True)  # not logged: logs get copied

    async def take(self, batch: int) -> list[Group]:
        batching = self._setup.batching
        staleness = self._setup.rollout.max_staleness
        size = batching.groups
        step = (batch + 1) * batching.steps
        oldest_allowed = (batch - staleness) * batching.steps
        while True:
            self.server.changed.clear()
            if self._completions.failure:
                raise self._completions.failure
            await self._purge()
            if self.launcher:
                running = (
                    self.launcher.running()
                )  # first, so that a group which ends now is not missed by both counts
                await self.store.run(batches.expire, oldest_allowed)
                wanted = min(staleness + 1, batching.batches - batch) * size
                for _ in range(wanted - running - await self.store.run(batches.supply, step)):
                    await self.launcher.start_group()
            if groups := await self.store.run(batches.take, step, size, oldest_allowed):
                return await asyncio.to_thread(self._finished, groups)
            await self._warn()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.server.changed.wait(), _LOOK_SECONDS)

    async def validate(self, tasks: Sequence[Task]) -> list[Group]:
        assert self.launcher is not None
        return self._finished(await self.launcher.validate(tasks))

    def _finished(self, groups: list[Group]) -> list[Group]:
        """Adds what people read: each call's text, after the part of its prompt that the call before did not hold."""
        decode = self._chat.encoder.decode
        for episode in (episode for group in groups for episode in group.episodes):
            episode.calls = [replace(call, text=decode(call.sampled)) for call in episode.calls]
            episode.untrained = "frozen" if self._env.frozen else None
            before, forks = np.zeros(0, np.int32), 0
            for call in episode.calls:
                shared = common_prefix(before, call.prompt)
                episode.messages.append({"role": "user", "content": decode(call.prompt[shared:])})
                episode.messages.append({"role": "assistant", "content": call.text})
                before, forks = (
                    np.concatenate([call.prompt, call.sampled]),
                    forks + (shared < len(before)),
                )
            episode.stats["proxy/forks"] = forks
        return groups

    async def record_outcomes(self, outcomes: Mapping[str, str]) -> None:
        await self.store.run(batches.record_outcomes, outcomes)

    async def close(self) -> None:
        try:
            if self.launcher:
                await self.launcher.close()
            await self.server.close()
            counts = (await self.store.run(status.status, self._setup.rollout))["calls"]
            logger.info(
                "Of %d calls, %d are trained and %d wait in the run folder for a resumed run. Dropped: %s.",
                *(counts[name] for name in ("total", "trained", "waiting")),
                counts["dropped"] or "none",
            )
        finally:
            await asyncio.to_thread(self.store.close)

    async def _purge(self) -> None:
        saved = max(self._setup.folder.saved_steps(), default=0)
        await self.store.run(calls.purge, min(saved, self.server.step))

    async def _warn(self) -> None:
        warnings = (
            [] if self.launcher else await self.store.run(status.warnings, self._setup.rollout)
        )
        for warning in warnings:
            if warning not in self._warned:
                logger.warning(warning)
        self._warned = warnings

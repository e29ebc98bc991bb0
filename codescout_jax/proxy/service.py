"""The proxy as the trainer sees it: started, asked for batches, told their outcomes, and closed."""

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
from codescout_jax.episodes.records import Call, Episode, Group
from codescout_jax.errors import CodeScoutError
from codescout_jax.proxy import batches, calls, status
from codescout_jax.proxy.completions import Completions
from codescout_jax.proxy.launcher import Launcher
from codescout_jax.proxy.server import Server
from codescout_jax.proxy.setup import ProxySetup
from codescout_jax.proxy.store import Store, unreadable
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)

KEY_VARIABLE = "CODESCOUT_PROXY_KEY"
_POLL_SECONDS = 5.0
"""How often a wait looks for finished checkpoints and for groups that never fill."""


def open_store(setup: ProxySetup) -> Store:
    """The run's store, made if it is new."""
    path = setup.folder.proxy_store
    if setup.folder.saved_steps():  # So there were calls. SQLite would start afresh in silence.
        if not path.exists():
            logger.warning(
                "%s is gone. The run goes on from its checkpoint without the calls that waited "
                "there, and a launched agent starts again at the first task.",
                path,
            )
        elif not path.stat().st_size:
            raise CodeScoutError(unreadable(path, "it is empty"))
    return Store(path, setup.identity)


class Proxy:
    """The store and the server, and with `task_at` a launcher that runs the user's agent."""

    def __init__(
        self,
        setup: ProxySetup,
        chat: Chat,
        engine: Engine,
        task_at: Callable[[int], Task] | None = None,
    ) -> None:
        self._setup = setup
        self._env = setup.env
        self._chat = chat
        self._users_key = os.environ.get(KEY_VARIABLE, "").strip()
        self._own_key = f"cs-{secrets.token_hex(24)}"
        self._warned: list[str] = []
        self.store = open_store(setup)
        self._completions = Completions(setup, chat, engine, self.store)
        keys = [key for key in (self._users_key, self._own_key) if key]
        self.server = Server(setup, self._completions, self.store, keys)
        self.launcher = None
        if task_at:
            self.launcher = Launcher(
                setup, task_at, self.server, self._completions, self.store, self._own_key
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
            console.stderr.print(message, soft_wrap=True)  # Not logged, because logs get copied.

    async def take(self, batch: int, synced: asyncio.Future[None] | None = None) -> list[Group]:
        """Wait for the groups of batch number `batch`. A launcher is kept busy meanwhile.

        Its new groups play only once the batch's own weights have arrived, when `synced` is done.
        """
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
                # Counted before the supply, so that a group which ends now is not missed by both.
                running = self.launcher.running()
                await self.store.run(batches.expire, oldest_allowed)
                wanted = min(staleness + 1, batching.batches - batch) * size
                supply = await self.store.run(batches.supply, step)
                for _ in range(wanted - running - supply):
                    await self.launcher.start_group(synced)
            groups = await self.store.run(batches.take, step, size, oldest_allowed)
            if groups:
                return await asyncio.to_thread(self._finished, groups)
            await self._warn()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.server.changed.wait(), _POLL_SECONDS)

    async def validate(self, tasks: Sequence[Task]) -> list[Group]:
        """One launched episode of each task."""
        assert self.launcher is not None
        return self._finished(await self.launcher.validate(tasks))

    def _finished(self, groups: list[Group]) -> list[Group]:
        """Complete the episodes: their transcripts, and whether they are to be trained."""
        for group in groups:
            for episode in group.episodes:
                episode.untrained = "frozen" if self._env.frozen else None
                self._add_transcript(episode)
        return groups

    def _add_transcript(self, episode: Episode) -> None:
        """Each call's text, after the part of its prompt that the call before did not hold."""
        decode = self._chat.encoder.decode
        episode.calls = [replace(call, text=decode(call.sampled)) for call in episode.calls]
        before = np.zeros(0, np.int32)
        forks = 0
        for call in episode.calls:
            shared = common_prefix(before, call.prompt)
            episode.messages.append({"role": "user", "content": decode(call.prompt[shared:])})
            episode.messages.append({"role": "assistant", "content": call.text})
            if shared < len(before):
                forks += 1
            before = np.concatenate([call.prompt, call.sampled])
        episode.stats["proxy/forks"] = forks
        episode.stats["turns/cut"] = sum(map(self._is_cut, episode.calls))

    def _is_cut(self, call: Call) -> bool:
        is_longest = len(call.sampled) >= self._setup.rollout.max_new_tokens
        return is_longest and call.sampled[-1] not in self._chat.stop_ids

    async def record_outcomes(self, outcomes: Mapping[str, str]) -> None:
        """Note what an update made of each report, by its id."""
        await self.store.run(batches.record_outcomes, outcomes)

    async def close(self) -> None:
        """Stop the agents and the server, log where the calls stand, and close the store."""
        try:
            if self.launcher:
                await self.launcher.close()
            await self.server.close()
            if self.store.damage:  # Its counts can't be read.
                return
            standing = await self.store.run(status.status, self._setup.rollout)
            counts = standing["calls"]
            logger.info(
                "Of %d calls, %d are trained and %d wait in the run folder for a resumed run. "
                "Dropped: %s.",
                counts["total"],
                counts["trained"],
                counts["waiting"],
                counts["dropped"] or "none",
            )
        finally:
            await asyncio.to_thread(self.store.close)

    async def _purge(self) -> None:
        saved = max(self._setup.folder.saved_steps(), default=0)
        await self.store.run(calls.purge, min(saved, self.server.step))

    async def _warn(self) -> None:
        if self.launcher:  # It fills every group itself.
            return
        warnings = await self.store.run(status.warnings, self._setup.rollout)
        for warning in warnings:
            if warning not in self._warned:
                logger.warning(warning)
        self._warned = warnings

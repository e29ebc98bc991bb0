"""The proxy as the trainer sees it: started, asked for batches, told what became of them, and closed."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from codescout_jax import console
from codescout_jax.chat.template import Chat
from codescout_jax.config.env import ExternalSettings
from codescout_jax.config.root import Config
from codescout_jax.engines.protocol import Engine
from codescout_jax.episodes.forest import common_prefix
from codescout_jax.episodes.records import Group
from codescout_jax.proxy import batches, calls, status
from codescout_jax.proxy.completions import Completions
from codescout_jax.proxy.launcher import Launcher
from codescout_jax.proxy.server import Server
from codescout_jax.proxy.store import Store
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)

KEY_VARIABLE = "CODESCOUT_PROXY_KEY"
_LOOK_SECONDS = 5.0
"""How often a wait looks for finished checkpoints and for groups that never fill."""


def open_store(config: Config) -> Store:
    settings = config.rollout
    identity = {
        "model.path": config.model.path,
        "model.revision": config.model.revision,
        "rollout.temperature": settings.temperature,
        "rollout.context": settings.context,
        "rollout.group_size": settings.group_size,
        "rollout.groups_per_step": settings.groups_per_step,
        "loss.updates_per_batch": config.loss.updates_per_batch,
    }
    return Store(config.run_dir / "proxy" / "calls.sqlite", identity)


class Proxy:
    def __init__(self, config: Config, chat: Chat, engine: Engine) -> None:
        assert isinstance(config.env, ExternalSettings)
        self._config, self._env, self._chat = config, config.env, chat
        self._users_key, self._own_key = (
            os.environ.get(KEY_VARIABLE, "").strip(),
            f"cs-{secrets.token_hex(24)}",
        )
        self._warned: list[str] = []
        self.store = open_store(config)
        completions = self._completions = Completions(config, chat, engine, self.store)
        self.server = Server(
            config,
            completions,
            self.store,
            [key for key in (self._users_key, self._own_key) if key],
        )
        self.launcher = (
            Launcher(config, self.server, completions, self.store, self._own_key)
            if self._env.agent
            else None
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
        config, parts = self._config, self._config.loss.updates_per_batch
        size, staleness = config.rollout.groups_per_step * parts, config.rollout.max_staleness
        step, oldest_allowed = (batch + 1) * parts, (batch - staleness) * parts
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
                wanted = min(staleness + 1, config.steps // parts - batch) * size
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

    async def settle(self, outcomes: Mapping[str, str]) -> None:
        await self.store.run(batches.settle, outcomes)

    async def close(self) -> None:
        try:
            if self.launcher:
                await self.launcher.close()
            await self.server.close()
            counts = (await self.store.run(status.status, self._config.rollout))["calls"]
            logger.info(
                "Of %d calls, %d are trained and %d wait in the run folder for a resumed run. Dropped: %s.",
                *(counts[name] for name in ("total", "trained", "waiting")),
                counts["dropped"] or "none",
            )
        finally:
            await asyncio.to_thread(self.store.close)

    async def _purge(self) -> None:
        # A checkpoint is written in the background, and gets its plain number only once it is whole.
        folders = (self._config.run_dir / "checkpoints").glob("*")
        saved = max((int(folder.name) for folder in folders if folder.name.isdecimal()), default=0)
        await self.store.run(calls.purge, min(saved, self.server.step))

    async def _warn(self) -> None:
        warnings = (
            [] if self.launcher else await self.store.run(status.warnings, self._config.rollout)
        )
        for warning in warnings:
            if warning not in self._warned:
                logger.warning(warning)
        self._warned = warnings

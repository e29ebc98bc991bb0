"""The proxy as a source of groups: outside agents play the episodes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from codescout_jax.chat.template import Chat
from codescout_jax.engines.protocol import Engine
from codescout_jax.episodes.records import Group
from codescout_jax.proxy.commands import located
from codescout_jax.proxy.server import take_port
from codescout_jax.proxy.service import Proxy, open_store
from codescout_jax.proxy.setup import ProxySetup
from codescout_jax.rollout.runner import check_failures
from codescout_jax.rollout.source import Position
from codescout_jax.tasks.task import Task


def check_can_serve(setup: ProxySetup) -> None:
    """The port, the store and the agent's programs, before the weights are loaded."""
    take_port(setup.proxy).close()
    open_store(setup).close()
    if setup.env.agent:
        located(setup.env.agent, "env.agent")
        located(setup.env.grader, "env.grader")


class ProxySource:
    """A GroupSource. `task_at` gives the order of tasks, if the run launches the agent itself."""

    is_synchronous = False  # Agents call whenever they like.

    def __init__(
        self, setup: ProxySetup, chat: Chat, task_at: Callable[[int], Task] | None
    ) -> None:
        self.runs_ahead = setup.rollout.max_staleness > 0
        self._setup = setup
        self._chat = chat
        self._task_at = task_at

    async def start(self, engine: Engine, position: Position) -> None:
        """The proxy's store knows the position, so checkpoints hold none."""
        self._proxy = Proxy(self._setup, self._chat, engine, self._task_at)

    async def serve(self, step: int) -> None:
        """The first time, this opens the port."""
        await self._proxy.serve(step)

    async def take(self, batch: int, synced: asyncio.Future[None]) -> tuple[list[Group], Position]:
        """Waits until enough groups have been reported."""
        return await self._proxy.take(batch, synced), None

    async def acknowledge(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        """The proxy's status is made from what the updates say, so the two agree."""
        was_skipped = metrics.get("tokens/dropped/nonfinite_gradient")
        outcome = "nonfinite_gradient" if was_skipped else "trained"
        episodes = [episode for group in groups for episode in group.episodes]
        await self._proxy.record_outcomes(
            {episode.info["report"]: episode.untrained or outcome for episode in episodes}
        )

    async def validate(self, tasks: Sequence[Task], step: int) -> list[Group]:
        """Launches the agent on each task. Its calls are not recorded."""
        groups = await self._proxy.validate(tasks)
        check_failures(groups, self._setup.rollout.max_failure_rate)
        return groups

    async def close(self) -> None:
        """Closes the port and the store."""
        await self._proxy.close()

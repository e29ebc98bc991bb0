"""Where groups of episodes come from. The trainer can't tell one source from another."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import isclose
from typing import Any, Protocol

from codescout_jax.chat.template import Chat
from codescout_jax.config.rollout import Batching, RolloutSettings, Sampling
from codescout_jax.config.training import ValidationSettings
from codescout_jax.engines.protocol import Engine
from codescout_jax.envs.localization.env import add_baseline_scores
from codescout_jax.episodes.records import Group
from codescout_jax.rollout.curriculum import Curriculum
from codescout_jax.rollout.group_rewards import GroupRewards
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.rollout.placement import Placement
from codescout_jax.rollout.policies import TokenPolicy
from codescout_jax.rollout.runner import FAILURE_WINDOW, Runner, check_failures, together
from codescout_jax.rollout.scheduler import Scheduler
from codescout_jax.tasks.task import Task, source_of

Position = dict[str, Any] | None
"""Where a source stands in its tasks. It goes into each checkpoint."""

# These keep the seeds of training and validation apart.
_TRAINING = 0
_VALIDATION = 1


class GroupSource(Protocol):
    """Plays episodes on an engine, and hands them over in groups. It lives on one event loop."""

    is_synchronous: bool
    """Whether it samples only while the trainer waits, so that its batches can be repeatable."""
    runs_ahead: bool
    """Whether a batch may be made of episodes from earlier weights."""

    async def start(self, engine: Engine, position: Position) -> None:
        """Go on from `position`. The engine has no weights yet."""

    async def serve(self, step: int) -> None:
        """The engine now has the weights of `step`."""

    async def take(self, batch: int, synced: asyncio.Future[None]) -> tuple[list[Group], Position]:
        """The groups of RL's batch number `batch`, and the position after them.

        The batch's own weights may still be on their way to the engine, until `synced` is done.
        """

    async def acknowledge(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        """An update has been made of these groups. Each episode says if it was left out."""

    async def validate(self, tasks: Sequence[Task], step: int) -> list[Group]:
        """One episode of each task."""

    async def close(self) -> None:
        """Give up what is in play. A resumed run plays it again."""


class AgentSource:
    """The project's own agent loop plays the episodes.

    `order` gives the task at each place of the run. `group_rewards` is by source.
    """

    def __init__(
        self,
        placement: Placement,
        chat: Chat,
        order: Callable[[int], Task] | Curriculum,
        *,
        group_rewards: Mapping[str, GroupRewards],
        settings: RolloutSettings,
        validation: ValidationSettings,
        batching: Batching,
        seed: int,
    ) -> None:
        self.is_synchronous = settings.max_staleness == 0
        self.runs_ahead = not self.is_synchronous
        self._placement = placement
        self._chat = chat
        self._curriculum = order if isinstance(order, Curriculum) else None
        self._task_at = order.task_at if isinstance(order, Curriculum) else order
        self._group_rewards = group_rewards
        self._settings = settings
        self._validation = validation
        self._batching = batching
        self._seed = seed
        self._recent: deque[list[Group]] = deque(maxlen=FAILURE_WINDOW)

    async def start(self, engine: Engine, position: Position) -> None:
        """See GroupSource."""
        settings = self._settings
        self._engine = engine
        runner = self._runner(settings, Sampling(temperature=settings.temperature))

        async def play_group(place: int, discarded: Counter[str]) -> Group:
            seed = (self._seed, _TRAINING, place)
            task = self._task_at(place)
            group = await runner.play_group(task, settings.group_size, seed, discarded)
            try:
                await self._group_rewards[source_of(task)].add_to(group, task)
            except asyncio.CancelledError:
                discarded["stale"] += sum(episode.sampled_tokens for episode in group.episodes)
                raise
            return group

        if self._curriculum and position and "curriculum" in position:
            self._curriculum.restore(position["curriculum"])

        self._scheduler = Scheduler(
            play_group,
            groups_per_batch=self._batching.groups,
            batches=self._batching.batches,
            max_staleness=settings.max_staleness,
            position=position,
        )

    async def serve(self, step: int) -> None:
        """Nothing to do: episodes start only in `take` and `validate`."""

    async def take(self, batch: int, synced: asyncio.Future[None]) -> tuple[list[Group], Position]:
        """Stops the run if too many recent episodes were lost to the infrastructure."""
        await self._scheduler.advance(batch, synced)
        groups = self._noted(await self._scheduler.take_by_place(self._batching.groups))
        groups = await self._refilled(groups)
        self._recent.append(groups)
        recent = [group for taken in self._recent for group in taken]
        check_failures(recent, self._settings.max_failure_rate)
        position = self._scheduler.position()
        if self._curriculum:
            position["curriculum"] = self._curriculum.state()
        return groups, position

    async def acknowledge(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        """Nothing to do: the position says all that a resume needs."""

    async def validate(self, tasks: Sequence[Task], step: int) -> list[Group]:
        """With the validation section's sampling and limits, and bm25's scores beside."""
        settings = self._settings.model_copy(update=self._validation.own_limits())
        runner = self._runner(settings, self._validation.sampling)
        groups = await together(
            runner.play_group(task, 1, (self._seed, _VALIDATION, step, index))
            for index, task in enumerate(tasks)
        )
        check_failures(groups, settings.max_failure_rate)
        for task, group in zip(tasks, groups, strict=True):
            await add_baseline_scores(self._placement.local(task), task, group.episodes[0])
        return groups

    async def close(self) -> None:
        """See GroupSource."""
        await self._scheduler.close()
        self._placement.close()

    async def _refilled(self, groups: list[Group]) -> list[Group]:
        """The replaced groups come last, so that each update gets its share of both kinds."""
        left = self._settings.refill
        replaced: list[Group] = []
        while True:
            flat = list(filter(_is_flat, groups))[:left]
            if not flat:
                return groups + replaced
            left -= len(flat)
            for group in flat:
                group.replaced = True
            replaced += flat
            more = self._noted(await self._scheduler.take_more(len(flat)))
            groups = [group for group in groups if not group.replaced] + more

    def _noted(self, taken: dict[int, Group]) -> list[Group]:
        if self._curriculum:
            for place, group in taken.items():
                self._curriculum.note(place, group)
        return list(taken.values())

    def _runner(self, settings: RolloutSettings, sampling: Sampling) -> Runner:
        new_policy = partial(
            TokenPolicy,
            engine=self._engine,
            chat=self._chat,
            sampling=sampling,
            context=settings.context,
            max_new_tokens=settings.max_new_tokens,
        )
        issue_limit = IssueLimit(settings, self._chat)
        return Runner(self._placement, new_policy, settings, self._engine.caller, issue_limit)


def _is_flat(group: Group) -> bool:
    """One that is wholly lost is not: a broken machine must stop the run, and not be refilled."""
    graded = [episode for episode in group.episodes if episode.reward is not None]
    by_turn = {tuple(episode.info.get("turn_rewards", ())) for episode in graded}
    rewards = [episode.reward or 0 for episode in graded]
    return len(by_turn) == 1 and isclose(min(rewards), max(rewards), rel_tol=1e-12, abs_tol=1e-12)

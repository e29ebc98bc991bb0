"""Play many episodes at once, and keep failures of the infrastructure out of their rewards."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext
from typing import Any, TypeVar

from tenacity import (
    AsyncRetrying,
    retry_if_exception_type,
    retry_if_not_exception_type,
    stop_after_attempt,
    wait_exponential,
)

from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.envs.protocol import Env
from codescout_jax.episodes.records import SOURCE, Ending, Episode, Group
from codescout_jax.errors import CodeScoutError, InfrastructureError, LastingError
from codescout_jax.rollout.agent import play
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.rollout.placement import Placement
from codescout_jax.rollout.policies import EpisodeKey, Policy
from codescout_jax.tasks.task import Task, source_of

logger = logging.getLogger(__name__)
T = TypeVar("T")

FAILURE_WINDOW = 4
"""The batches over which the failure rate is measured."""


class Runner:
    """Plays a limited number of episodes at once, and retries those lost to the infrastructure.

    `new_policy` makes the policy of one episode: in training, a `policies.TokenPolicy`.
    `caller` is `Engine.caller`, which an episode holds while it may make requests.
    """

    def __init__(
        self,
        env: Env | Placement,
        new_policy: Callable[[EpisodeKey], Policy],
        settings: RolloutSettings,
        caller: Callable[[], AbstractContextManager[None]] = nullcontext,
        issue_limit: IssueLimit | None = None,
    ) -> None:
        self._env = env
        self._new_policy = new_policy
        self._settings = settings
        self._caller = caller
        self._issue_limit = issue_limit
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._wanting_slots = 0
        self._callers: list[ExitStack] = []

    async def play_group(
        self, task: Task, size: int, seed: Sequence[int], discarded: Counter[str] | None = None
    ) -> Group:
        """Play `size` episodes of the task. Each one's seed is `seed` and its index in the group.

        `discarded` counts the tokens of attempts that are not returned, even if this call is
        cancelled.
        """
        group = Group(task.instance_id, [], Counter() if discarded is None else discarded)
        done: list[Episode] = []

        async def play_one(rollout: int) -> Episode:
            key = EpisodeKey(group.key, seed=(*seed, rollout))
            episode = await self._play(task, key, group.discarded)
            if source_of(task):
                episode.info[SOURCE] = source_of(task)
            if task.gold is not None and "locations" in episode.info:  # The report has no tasks.
                episode.info["gold"] = {name: sorted(own) for name, own in vars(task.gold).items()}
            done.append(episode)
            return episode

        try:
            group.episodes = await together(play_one(rollout) for rollout in range(size))
        except asyncio.CancelledError:
            group.discarded["stale"] += sum(episode.sampled_tokens for episode in done)
            raise
        return group

    async def _play(self, task: Task, key: EpisodeKey, discarded: Counter[str]) -> Episode:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(InfrastructureError)
            & retry_if_not_exception_type(LastingError),
            stop=stop_after_attempt(self._settings.attempts),
            wait=wait_exponential(0.25, max=30),
            reraise=True,
        )
        try:
            async with self._slot():
                episode: Episode = await retrying(self._try_once, task, key, discarded)
        except InfrastructureError as error:
            info = {"error": str(error)} | ({} if error.patch is None else {"patch": error.patch})
            return Episode(task.instance_id, ending=Ending.FAILED, info=info)
        episode.stats["episodes/retries"] = retrying.statistics["attempt_number"] - 1
        return episode

    async def _try_once(self, task: Task, key: EpisodeKey, discarded: Counter[str]) -> Episode:
        settings = self._settings
        env = self._env.env(task) if isinstance(self._env, Placement) else self._env
        policy = self._new_policy(key)
        try:
            try:
                async with asyncio.timeout(settings.episode_timeout_seconds) as deadline:
                    return await play(
                        env,
                        task,
                        policy,
                        max_turns=settings.max_turns,
                        remind=settings.last_turn_reminder,
                        issue_limit=self._issue_limit,
                    )
            except TimeoutError as error:
                if not deadline.expired():
                    raise
                limit = f"rollout.episode_timeout_seconds ({settings.episode_timeout_seconds:g})"
                raise InfrastructureError(f"The episode outlasted {limit}.") from error
        except InfrastructureError as error:
            logger.warning("An attempt at %s failed: %s", task.instance_id, error)
            discarded["infrastructure"] += sum(len(call.sampled) for call in policy.calls)
            raise
        except asyncio.CancelledError:
            discarded["stale"] += sum(len(call.sampled) for call in policy.calls)
            raise

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """Wait for a turn to play.

        To make a CPU run repeatable, the built-in engine starts a batch only when every holder of
        `Engine.caller` has sent a request. So a slot keeps holding it while it passes to the next
        episode, or else a batch could start in between.
        """
        self._wanting_slots += 1
        if self._wanting_slots <= self._settings.concurrency:
            self._callers.append(ExitStack())
            self._callers[-1].enter_context(self._caller())
        try:
            async with self._slots:
                yield
        finally:
            if self._wanting_slots <= self._settings.concurrency:
                self._callers.pop().close()
            self._wanting_slots -= 1


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the coroutines at once, and return their results in order.

    The first error cancels the rest, waits for them to clean up, and is raised as itself.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__
    return [task.result() for task in tasks]


def check_failures(groups: Iterable[Group], max_rate: float) -> None:
    """Stop the run if more than `max_rate` of the episodes were lost to the infrastructure."""
    episodes = [episode for group in groups for episode in group.episodes]
    errors = Counter(
        episode.info["error"] for episode in episodes if episode.ending == Ending.FAILED
    )
    if errors.total() > max_rate * len(episodes):
        commonest, _ = errors.most_common(1)[0]
        raise CodeScoutError(
            f"{errors.total()} of the last {len(episodes)} episodes were lost to the "
            f"infrastructure, more than rollout.max_failure_rate ({max_rate:g}) allows. "
            f"The commonest cause: {commonest}"
        )

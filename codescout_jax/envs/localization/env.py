"""The localization environment: a read-only shell, and one answer that is scored on labels."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from codescout_jax.chat.messages import Message
from codescout_jax.config.env import LocalizationSettings, RewardSettings
from codescout_jax.envs.localization.answers import (
    efficient_f1_reward,
    multilevel_localization_f1_reward,
    score_levels,
    to_levels,
)
from codescout_jax.envs.localization.search import BASELINE, BaselinePolicy, Indexes
from codescout_jax.envs.localization.searcher import scripted_search
from codescout_jax.envs.localization.session import LocalizationSession
from codescout_jax.envs.localization.teacher import LabelTeacher
from codescout_jax.envs.localization.terminal import OpenHandsTerminal, Terminal
from codescout_jax.envs.prompts import Prompts
from codescout_jax.envs.protocol import Env
from codescout_jax.envs.rewards import Attempt, Rewards
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Locations, Task
from sandboxes.protocol import WORKDIR

logger = logging.getLogger(__name__)

_DEFAULT_REWARD = "multilevel_localization_f1_reward"
_BUILT_IN_REWARDS: dict[str, Callable[..., float]] = {
    _DEFAULT_REWARD: multilevel_localization_f1_reward,
    "efficient_f1_reward": efficient_f1_reward,
}


class LocalizationEnv:
    """Search a repository, and name the code that must change."""

    demonstrate = staticmethod(scripted_search)

    def __init__(
        self,
        settings: LocalizationSettings,
        rewards: Sequence[RewardSettings],
        workspaces: Workspaces,
        indexes: Indexes | None = None,
    ) -> None:
        self._settings = settings
        self._workspaces = workspaces
        self._indexes = indexes or Indexes(workspaces.cache_root)
        example_task = Task("example", "An issue.")
        example = Attempt(example_task, Ending.FINISHED, 1, Locations(), {"tools/novelty": 0.0})
        entries = rewards or [RewardSettings(fn=_DEFAULT_REWARD)]
        self._rewards = Rewards(entries, _BUILT_IN_REWARDS, example)
        self._prompts = Prompts(
            Path(__file__).with_name("prompts"),
            settings.prompts,
            ("terminal", "localization_finish"),
            optional_tools={"search": settings.search},
        )
        self._variables = {
            "workdir": WORKDIR,
            "turns": settings.prompt_turns,
            "max_calls": settings.max_calls_per_turn,
            "search": settings.search,
        }
        self.last_turn_reminder = self._prompts.render("reminder", **self._variables)
        opening = self._opening(example_task)
        if not any(example_task.problem_statement in message["content"] for message in opening):
            raise CodeScoutError(
                f"The prompts in {settings.prompts} never show the issue. Put in {{{{ issue }}}}."
            )

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse tasks without labels, and a machine on which no sandbox can search."""
        unlabelled = [task.instance_id for task in tasks if task.gold is None]
        if unlabelled:
            raise CodeScoutError(
                f"{len(unlabelled)} of {len(tasks)} tasks have no `file_changes` "
                f"(first: {unlabelled[0]}), so no answer could be scored. "
                "Compute them from the patches with `codescout tasks label`."
            )
        empty = [task.instance_id for task in tasks if task.gold == Locations()]
        if empty:
            if len(empty) == len(tasks):
                raise CodeScoutError(
                    "Every task's `file_changes` is empty. "
                    "Compute them with `codescout tasks label`."
                )
            logger.warning(
                "%d task(s) have empty `file_changes` and always score 0 (first: %s).",
                len(empty),
                empty[0],
            )
        self._workspaces.check()

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[LocalizationSession]:
        """One episode, in a read-only shell that closes with it."""
        kind = OpenHandsTerminal if self._settings.as_codescout else Terminal
        async with kind(partial(self._workspaces.shell, task)) as terminal:
            yield LocalizationSession(
                task,
                terminal,
                self._indexes,
                messages=self._opening(task),
                tools=self._prompts.tools,
                rewards=self._rewards,
                settings=self._settings,
            )

    def baseline(self, task: Task) -> BaselinePolicy:
        """The keyword search, as the policy of one episode."""
        return BaselinePolicy(task, self._workspaces, self._indexes)

    def teacher(self, task: Task, max_turns: int) -> LabelTeacher:
        """A policy that knows the task's labels, for one demonstration."""
        open_session = partial(self.session, task)
        return LabelTeacher(task, open_session, self._indexes, self._settings, max_turns)

    def _opening(self, task: Task) -> list[Message]:
        return self._prompts.opening(issue=task.problem_statement, **self._variables)


async def add_baseline_scores(env: Env, task: Task, episode: Episode) -> None:
    """Add to a graded episode's stats what the keyword search scores on its task.

    The model's mean and the baseline's then cover the same tasks.
    """
    if not isinstance(env, LocalizationEnv) or task.gold is None or episode.ending == Ending.FAILED:
        return
    found = to_levels(await env.baseline(task).answer())
    for level, score in score_levels(found, task.gold).items():
        episode.stats[f"{BASELINE}/f1/{level}"] = score.f1

"""What a run trains and validates on, read and checked before the weights are loaded.

This is the one place that tells conversations, our own agent and an outside agent apart.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from codescout_jax.chat.conversations import UNREAD_BY_FIRST_RELEASE
from codescout_jax.chat.template import Chat
from codescout_jax.config.env import EnvSettings, ExternalSettings, RewardSettings
from codescout_jax.config.root import Config
from codescout_jax.config.sft import SftSettings
from codescout_jax.data.availability import check_repositories
from codescout_jax.data.order import task_order
from codescout_jax.data.sft_rows import load_sft_rows
from codescout_jax.data.sources import load_splits
from codescout_jax.data.warm_start import demonstration_rows
from codescout_jax.envs.build import build_env
from codescout_jax.episodes.records import Episode
from codescout_jax.errors import CodeScoutError
from codescout_jax.proxy.setup import ProxySetup
from codescout_jax.proxy.source import ProxySource, check_can_serve
from codescout_jax.rollout.curriculum import Curriculum
from codescout_jax.rollout.group_rewards import GroupRewards
from codescout_jax.rollout.placement import Placement
from codescout_jax.rollout.source import AgentSource, GroupSource
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runs.saver import Fingerprint
from codescout_jax.runtime import hosts
from codescout_jax.tasks.digest import fingerprints
from codescout_jax.tasks.task import Task, source_of
from sandboxes.repositories import cache_root

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """Each part is empty if the run has no use for it."""

    fingerprint: Fingerprint
    source: GroupSource | None = None
    validation_tasks: Sequence[Task] = ()
    sft_rows: Sequence[Episode] = ()
    validation_rows: Sequence[Episode] = ()
    sandbox: str | None = None
    """The back end that the episodes run in. Only the first host knows it."""


def load_inputs(config: Config, chat: Chat) -> Inputs:
    """Every host calls it."""
    if isinstance(config.env, ExternalSettings):
        return _for_outside_agent(config, config.env, chat)
    if config.data.train is None:
        raise CodeScoutError(
            "data.train is not set, so there is nothing to train on. Add data.train=FILE."
        )
    if config.sft and not config.plays_episodes:
        return _conversations(config, config.sft, chat)
    return _for_own_agent(config, chat)


def _conversations(config: Config, sft: SftSettings, chat: Chat) -> Inputs:
    """Each host reads them for itself: they are too large to pass around."""
    load = partial(
        load_sft_rows,
        settings=sft,
        chat=chat,
        max_tokens=config.sft_tokens,
        scratch=config.run_dir,
        cache=cache_root(config.repos.cache_dir) / "conversations",
    )
    rows, validation, digest = load(config.data)
    own = (digest, len(validation))
    if hosts.on_any_host(own != hosts.from_leader(lambda: own)):
        raise CodeScoutError("The hosts read different conversations. Give each the same files.")

    def is_of_first_release(saved: str) -> bool:
        logger.info("The rows differ from the checkpoint's. Reading them as version 0.1 did.")
        data = config.data.model_copy(update={"validation": None})
        old_rows, _, old_digest = load(data, unread=UNREAD_BY_FIRST_RELEASE)
        # With another number of rows, the saved position would name another row.
        if old_digest != saved or len(old_rows) != len(rows):
            return False
        logger.warning(
            "The data is unchanged, but the run began under a version that ignored some of its "
            "fields. From here on they are used."
        )
        return True

    fingerprint = Fingerprint(digest, is_of_first_release)
    return Inputs(fingerprint, sft_rows=rows, validation_rows=validation)


def _fingerprint(tasks: Sequence[Task]) -> Fingerprint:
    current, *older = fingerprints(tasks)
    return Fingerprint(current, lambda saved: saved in older)


def _sections(config: Config) -> dict[str, tuple[EnvSettings, Sequence[RewardSettings]]]:
    """The environment and rewards of each source. Those of "" serve tasks that have none."""
    sections: dict[str, tuple[EnvSettings, Sequence[RewardSettings]]] = {}
    sections[""] = (config.env, config.rewards)
    for source in config.data.sources:
        inherited = () if source.env else config.rewards
        rewards = inherited if source.rewards is None else source.rewards
        sections[source.name] = (source.env or config.env, rewards)
    return sections


def _for_own_agent(config: Config, chat: Chat) -> Inputs:
    sections = _sections(config)
    makers = {
        name: partial(build_env, env, rewards, config.repos, config.sandbox)
        for name, (env, rewards) in sections.items()
    }
    placement = Placement(makers.pop(""), config.rollout.workers, makers)
    group_rewards = {name: GroupRewards(rewards) for name, (_, rewards) in sections.items()}

    def read() -> tuple[list[Task], list[Task], list[Episode]]:
        tasks, held_out = load_splits(
            config.data, config.repos, config.seed, sandbox=config.sandbox
        )
        placement.check([*tasks, *held_out], plays_here_too=bool(config.sft))
        for name, own in _by_source([*tasks, *held_out]).items():
            _check_repositories(config, own, sections[name][0])
        logger.info("%d training tasks and %d for validation.", len(tasks), len(held_out))
        rows: list[Episode] = []
        for own in _by_source(tasks).values():
            if config.sft:
                rows += demonstration_rows(
                    placement.local(own[0]),
                    chat,
                    own,
                    sft=config.sft,
                    rollout=config.rollout,
                    max_tokens=config.sft_tokens,
                    seed=config.seed,
                )
        return tasks, held_out, rows

    tasks, held_out, rows = hosts.from_leader(read)
    shares = {source.name: source.weight for source in config.data.sources}
    curriculum = config.data.curriculum
    source = AgentSource(
        placement,
        chat,
        Curriculum(tasks, curriculum, config.seed, shares)
        if curriculum
        else task_order(tasks, config.seed, shares),
        group_rewards=group_rewards,
        settings=config.rollout,
        validation=config.validation,
        batching=config.batching,
        seed=config.seed,
    )
    needed = source if config.steps or held_out else None
    return Inputs(_fingerprint(tasks), needed, held_out, rows, sandbox=placement.sandbox)


def _by_source(tasks: Sequence[Task]) -> dict[str, list[Task]]:
    by_source = defaultdict(list)
    for task in tasks:
        by_source[source_of(task)].append(task)
    return by_source


def _for_outside_agent(config: Config, env: ExternalSettings, chat: Chat) -> Inputs:
    _check_outside_agent(config, env)
    setup = ProxySetup.of(config, env)

    def read() -> tuple[list[Task], list[Task]]:
        check_can_serve(setup)
        tasks, held_out = load_splits(config.data, config.repos, config.seed)
        _check_repositories(config, [*tasks, *held_out], env)
        return tasks, held_out

    tasks, held_out = hosts.from_leader(read)
    task_at = task_order(tasks, config.seed) if env.agent else None
    return Inputs(_fingerprint(tasks), ProxySource(setup, chat, task_at), held_out)


def _check_repositories(config: Config, tasks: Sequence[Task], env: EnvSettings) -> None:
    # A run that has begun can't take tasks out, so it may lose as many as it could before.
    has_begun = bool(RunFolder(config.run_dir).saved_steps())
    tolerated = config.rollout.max_failure_rate * len(tasks) if has_begun else 0
    check_repositories(tasks, env, config.repos, tolerated)


def _check_outside_agent(config: Config, env: ExternalSettings) -> None:
    if config.sft:
        raise CodeScoutError(
            "An external environment has no SFT stage. Train that first, and start from its export."
        )
    if config.rollout.refill or config.data.curriculum or config.data.sources:
        raise CodeScoutError(
            "rollout.refill, data.curriculum and a list in data.train are not for external agents."
        )
    if config.distill and env.frozen:
        raise CodeScoutError("env.frozen trains nothing, so it takes no teacher. Set distill=null.")
    if config.rewards:
        raise CodeScoutError(
            "An external agent is scored by its reports or env.grader. Set `rewards: []`."
        )
    if env.agent and config.data.train is None:
        raise CodeScoutError(
            "env.agent is launched once for each task and rollout. Add data.train=FILE."
        )
    if not env.agent and (config.data.train or config.data.validation):
        raise CodeScoutError(
            "The tasks in `data` would go unused. Set env.agent and env.grader, or remove them."
        )
    is_corrected = config.loss.importance_cap or config.loss.importance_range
    if config.rollout.max_staleness and not (
        is_corrected or config.loss.kind == "dppo" or env.frozen
    ):
        logger.warning(
            "Calls from older weights will be trained with no correction. "
            "Set loss.importance_cap=2."
        )

"""SFT rows that the environment writes, by playing tasks with a script or with their labels."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from codescout_jax.chat.template import Chat
from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.config.sft import SftSettings
from codescout_jax.data.encoding import demonstration
from codescout_jax.data.order import task_order
from codescout_jax.envs.harbor.env import HarborEnv
from codescout_jax.envs.protocol import Env
from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.errors import CodeScoutError
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.rollout.policies import Policy, ScriptPolicy
from codescout_jax.rollout.runner import Runner, check_failures, together
from codescout_jax.runtime.background import run_coroutine
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)

_CONCURRENCY = 16  # No engine batches these, and each may index a repository.


def demonstration_rows(
    env: Env,
    chat: Chat,
    tasks: Sequence[Task],
    *,
    sft: SftSettings,
    rollout: RolloutSettings,
    max_tokens: int,
    seed: int,
) -> list[Episode]:
    """The demonstrations that are worth imitating. The others are counted by reason."""
    from_labels = sft.source == "labels"
    task_at = task_order(tasks, seed + 1)  # Not the tasks that RL is about to begin with.
    count = min(sft.scripted_tasks or len(tasks), len(tasks))
    new_teacher = _teacher(env, from_labels, rollout.max_turns)
    episodes = _play(env, chat, [task_at(place) for place in range(count)], new_teacher, rollout)

    rows = []
    rewards = []
    left_out: Counter[str] = Counter()
    for episode in episodes:
        reason = _fault(episode, from_labels)
        if reason:
            left_out[reason] += 1
            continue
        row = demonstration(chat, episode.task_id, episode.messages, episode.tools, sft.history)
        last = row.calls[-1]
        if from_labels and len(last.prompt) + len(last.sampled) > max_tokens:
            # Cut to length, this row would teach the model never to answer.
            left_out["the answer lies past the context"] += 1
            continue
        rows.append(row)
        rewards.append(episode.reward or 0)

    teacher = "The teacher" if from_labels else "The scripted agent"
    if not rows:
        raise CodeScoutError(
            f"{teacher} earned nothing on any of {count} tasks, "
            f"so it can't teach: {dict(left_out)}."
        )
    logger.info(
        "%s wrote %d episodes, of mean reward %.2f, from %d tasks.",
        teacher,
        len(rows),
        fmean(rewards),
        count,
    )
    if left_out:
        logger.warning("Its other episodes are left out: %s.", dict(left_out))
    shortened = sum(episode.stats.get("issue/shortened", 0) for episode in episodes)
    if shortened:
        logger.info("%d of their issues were shortened.", shortened)
    return rows


def _play(
    env: Env,
    chat: Chat,
    tasks: Sequence[Task],
    new_policy: Callable[[Task], Policy],
    rollout: RolloutSettings,
) -> list[Episode]:
    settings = rollout.model_copy(update={"concurrency": min(rollout.concurrency, _CONCURRENCY)})
    limit = IssueLimit(settings, chat)
    runner = Runner(env, lambda key: new_policy(tasks[key.seed[0]]), settings, issue_limit=limit)
    # Each seed is the task's place, by which the episode's policy finds its task.
    plays = (runner.play_group(task, 1, (place,)) for place, task in enumerate(tasks))
    groups = run_coroutine(together(plays))
    check_failures(groups, settings.max_failure_rate)
    return [group.episodes[0] for group in groups]


def _teacher(env: Env, from_labels: bool, max_turns: int) -> Callable[[Task], Policy]:
    if from_labels:
        teacher = getattr(env, "teacher", None)
        if teacher is None:
            raise CodeScoutError(
                "sft.source=labels needs env.kind=localization, whose tasks have labels."
            )
        return lambda task: teacher(task, max_turns)
    if isinstance(env, HarborEnv):
        return lambda task: ScriptPolicy(env.demonstrator(task))
    script = getattr(env, "demonstrate", None)
    if script is None:
        raise CodeScoutError(
            "sft.source=scripted needs an environment with a `demonstrate` function; this has none."
        )
    return lambda task: ScriptPolicy(script)


def _fault(episode: Episode, from_labels: bool) -> str | None:
    """Why the episode is not worth imitating."""
    if episode.ending != Ending.FINISHED:
        return episode.ending.value
    if from_labels:
        # It is judged by its answer, as the reward may pay for other things.
        has_answer = bool(episode.info["locations"])
        return None if has_answer else "no seen word leads to a labelled file in time"
    if episode.stats.get("harbor/reward", 1) < 1:
        return "it has no solution that can be typed as one command within the limits"
    # A repair also earns reward for the tests that it leaves passing.
    if episode.stats.get("patch/files") == 0:
        return "it changes nothing"
    if episode.stats.get("tests/fail_to_pass") == 0:
        return "it mends no failing test"
    return None if (episode.reward or 0) > 0 else "no reward above 0, penalties included"

import asyncio
from functools import partial

import pytest

from codescout_jax.config.rollout import RolloutSettings, Sampling
from codescout_jax.episodes.records import Ending
from codescout_jax.errors import CodeScoutError
from codescout_jax.rollout.policies import TokenPolicy
from codescout_jax.rollout.runner import Runner, check_failures
from codescout_jax.tasks.task import Task
from tests.chat.helpers import tiny_chat
from tests.rollout.helpers import EchoEnv, ScriptedEngine


def play_group(env, size=1, **settings):
    chat = tiny_chat()
    engine = ScriptedEngine([chat.encoder.encode("Done<|im_end|>")])
    policy = partial(
        TokenPolicy, engine=engine, chat=chat, sampling=Sampling(), context=999, max_new_tokens=99
    )
    runner = Runner(env, policy, RolloutSettings(**settings))
    return asyncio.run(runner.play_group(Task("task", "?"), size, (0,))), engine


@pytest.mark.parametrize("hang", [False, True])
def test_a_failure_is_retried_and_its_tokens_are_counted(hang):
    group, _ = play_group(EchoEnv(failures=1, hang=hang), episode_timeout_seconds=1.5)
    assert (group.episodes[0].reward, group.episodes[0].stats["episodes/retries"]) == (1, 1)
    assert group.discarded == {"infrastructure": 5}


def test_a_lasting_failure_has_no_reward_and_too_many_stop_the_run():
    group, _ = play_group(EchoEnv(failures=2), size=4, attempts=2, concurrency=1)
    assert [(episode.ending, episode.reward) for episode in group.episodes[:2]] == [
        (Ending.FAILED, None),
        (Ending.NO_TOOL_CALL, 1),
    ]
    check_failures([group], 0.25)
    with pytest.raises(CodeScoutError, match="1 of the last 4 episodes.*The disk is on fire"):
        check_failures([group], 0.2)


def test_a_bug_in_an_environment_is_raised_as_itself():
    class Buggy(EchoEnv):
        async def grade(self, ending, turns):
            raise TimeoutError("not the episode's deadline")

    with pytest.raises(TimeoutError, match="not the episode's deadline"):
        play_group(Buggy(), size=3)


def test_rollouts_have_seeds_of_their_own_that_repeat_between_runs():
    seeds = [
        [request.seed for request in play_group(EchoEnv(), size=8)[1].requests] for _ in range(2)
    ]
    assert seeds[0] == seeds[1]
    assert len(set(seeds[0])) == 8

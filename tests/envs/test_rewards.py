import asyncio

from codescout_jax.config.env import RewardSettings
from codescout_jax.envs.rewards import Attempt, Rewards
from codescout_jax.episodes.records import Ending, Episode, Group
from codescout_jax.episodes.summary import summarize


def test_a_part_never_takes_the_name_of_a_summary():
    attempt = Attempt(task=None, ending=Ending.FINISHED, turns=1, answer=None, stats={})
    functions = {"mean": lambda attempt: 1.0, "max": lambda attempt: 2.0}
    rewards = Rewards([RewardSettings(fn=name) for name in functions], functions, attempt)
    parts = asyncio.run(rewards.parts(attempt))
    metrics = summarize([Group("task", [Episode("task", reward=3.0, reward_parts=parts)])])
    assert (metrics["reward/mean"], metrics["reward/max"]) == (3, 3)
    assert (metrics["reward/mean_1"], metrics["reward/max_2"]) == (1, 2)

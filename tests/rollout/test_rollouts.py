"""A weight sync that runs beside the next update."""

import asyncio
import time
from collections import Counter

import numpy as np
import pytest

from codescout_jax.episodes.records import Episode, Group
from codescout_jax.errors import InfrastructureError
from codescout_jax.rollout.rollouts import Rollouts
from codescout_jax.rollout.scheduler import Scheduler
from codescout_jax.runtime.stopwatch import Stopwatch
from tests.models.helpers import load

STEPS = 6


class SlowToLoad:
    """An engine, and a source whose groups note the version that they began on."""

    merges_adapters = False

    def __init__(self, staleness, seconds, fails_at=None):
        self.staleness, self.seconds, self.fails_at = staleness, seconds, fails_at
        self.runs_ahead, self.version = staleness > 0, None

    async def start(self, *_):
        self.scheduler = Scheduler(
            self.play, groups_per_batch=2, batches=STEPS, max_staleness=self.staleness
        )

    async def update_weights(self, model, version, copied):
        copied()
        await asyncio.sleep(self.seconds(version))
        if version == self.fails_at:
            raise InfrastructureError("No server took the new weights.")
        self.version = version

    async def play(self, place, discarded):
        return Group(str(place), [Episode("task", info={"version": self.version})], Counter())

    async def take(self, batch, synced):
        await self.scheduler.advance(batch, synced)
        return await self.scheduler.take(), None

    async def validate(self, tasks, step):
        return [await self.play(0, None)]

    async def serve(self, step):
        assert step == self.version

    async def close(self):
        await self.scheduler.close()

    def drain_metrics(self):
        return {}


def train(world, update_seconds):
    """Each step's ages of its groups, and its wait for the sync."""
    model, stopwatch, ages, waits = load("tiny-random"), Stopwatch(), [], []
    rollouts = Rollouts(world, np.dtype("float32"), stopwatch, lambda: False)
    with rollouts.running(lambda: world, None):
        for step in range(STEPS):
            groups = rollouts.take(step, model, step).groups
            ages += [step - group.episodes[0].info["version"] for group in groups]
            waits.append(stopwatch.lap()["time/trainer_idle"])
            time.sleep(update_seconds)
        (validated,), _ = rollouts.validate([], model, STEPS)
    assert validated.episodes[0].info["version"] == STEPS
    return ages, waits


def test_the_trainer_waits_only_when_it_needs_the_new_weights_episodes():
    _, in_step = train(SlowToLoad(0, lambda _: 0.2), update_seconds=0)
    _, ahead = train(SlowToLoad(1, lambda _: 0.2), update_seconds=0.3)
    assert min(in_step) >= 0.2 > 5 * np.median(ahead)


@pytest.mark.parametrize("staleness", [0, 1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_the_staleness_bound_holds_however_slow_a_sync_is(staleness, seed):
    random = np.random.default_rng(seed)
    ages, _ = train(SlowToLoad(staleness, lambda _: random.choice([0, 0.01, 0.05])), 0.01)
    assert len(ages) == 2 * STEPS and max(ages) == staleness


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("step", [0, 2, STEPS - 1])
def test_a_sync_that_fails_behind_the_trainer_stops_the_run(staleness, step):
    with pytest.raises(InfrastructureError, match="No server took"):
        train(SlowToLoad(staleness, lambda _: 0.01, fails_at=step), 0)

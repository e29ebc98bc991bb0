import asyncio
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.episodes.records import Episode, Group
from codescout_jax.rollout.scheduler import Scheduler


class World:
    """Groups that take a given number of event loop turns, and note their starting weights."""

    def __init__(self, duration):
        self.duration, self.batch, self.started = duration, 0, []

    async def play(self, place, discarded):
        began = self.batch
        self.started.append(place)
        for _ in range(self.duration(place)):
            await asyncio.sleep(0)
        return Group(str(place), [Episode(str(place), info={"began": began})], discarded)

    async def train(self, scheduler, batches):
        trained = []
        for self.batch in batches:
            await scheduler.advance(self.batch)
            groups = await scheduler.take()
            trained.append(
                [(int(group.key), self.batch - group.episodes[0].info["began"]) for group in groups]
            )
        await scheduler.close()
        return trained


@given(
    seed=st.integers(0, 999),
    size=st.integers(1, 3),
    staleness=st.integers(0, 4),
    crash=st.integers(0, 8),
)
def test_each_task_is_trained_once_within_the_bound_across_a_crash(seed, size, staleness, crash):
    random = np.random.default_rng(seed)
    world = World(lambda place: int(random.choice([1, 3, 10, 200])))
    settings = {"groups_per_batch": size, "batches": 8, "max_staleness": staleness}

    first = Scheduler(world.play, **settings)
    trained = asyncio.run(world.train(first, range(crash)))
    second = Scheduler(world.play, **settings, position=json.loads(json.dumps(first.position())))
    trained += asyncio.run(world.train(second, range(crash, 8)))

    places, ages = zip(*(entry for batch in trained for entry in batch), strict=True)
    assert sorted(places) == list(range(8 * size))
    assert max(ages) <= staleness
    assert all(len(batch) == size for batch in trained)
    if staleness == 0:
        assert list(places) == sorted(places)


def test_a_hung_group_stalls_no_step_and_is_played_again():
    world = World(lambda place: 10**9 if place == 0 and world.started.count(0) == 1 else 1)
    scheduler = Scheduler(world.play, groups_per_batch=1, batches=6, max_staleness=2)
    trained = [place for ((place, _),) in asyncio.run(world.train(scheduler, range(6)))]
    assert trained[:3] == [1, 2, 3]
    assert sorted(trained) == list(range(6))


def test_groups_that_are_merely_slow_are_not_thrown_away():
    started, random = [], np.random.default_rng(0)

    async def play(place, discarded):
        started.append(place)
        await asyncio.sleep(random.uniform(0.1, 0.25))
        return Group(str(place), [Episode(str(place), info={"began": 0})])

    asyncio.run(
        World(None).train(
            Scheduler(play, groups_per_batch=8, batches=25, max_staleness=4), range(25)
        )
    )
    assert len(started) < 1.05 * 8 * 25


def test_an_error_in_a_group_reaches_the_trainer():
    world = World(lambda place: 1 // place)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(
            world.train(
                Scheduler(world.play, groups_per_batch=2, batches=2, max_staleness=1), range(2)
            )
        )

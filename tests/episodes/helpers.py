from collections import namedtuple

import numpy as np

from codescout_jax.episodes.records import Call, Episode

Target = namedtuple("Target", "episode turn context token logprob")


def make_call(prompt, sampled, logprobs=None):
    logprobs = np.full(len(sampled), -1.0) if logprobs is None else logprobs
    prompt, sampled = np.array(prompt, np.int32), np.array(sampled, np.int32)
    return Call(prompt, sampled, np.array(logprobs, np.float32), np.zeros(len(sampled), np.int32))


def random_episodes(random, count, vocabulary=3, longest=12):
    """Calls that extend, fork from, repeat or ignore earlier ones.

    A small vocabulary makes many chance overlaps.
    """
    earlier, episodes = [[]], []
    for index in range(count):
        episode = Episode(f"task-{index}", reward=float(random.integers(4)))
        for _ in range(random.integers(1, 4)):
            base = earlier[-1 if random.random() < 0.5 else random.integers(len(earlier))]
            base = base[: len(base) if random.random() < 0.6 else random.integers(len(base) + 1)][
                : 4 * longest
            ]
            prompt = [*base, *random.integers(vocabulary, size=random.integers(not base, longest))]
            sampled = random.integers(vocabulary, size=random.integers(1, longest))
            episode.calls.append(make_call(prompt, sampled, -random.uniform(3, 8, len(sampled))))
            earlier.append([*prompt, *sampled])
        episodes.append(episode)
    return episodes


def targets_in_context(forest):
    """Each target with the tokens that attention lets its place see, read from the arrays alone."""
    for row, slot in zip(*np.nonzero(forest.targets.place >= 0), strict=True):
        place, token, episode, turn, logprob = (array[row, slot].item() for array in forest.targets)
        seen = np.nonzero(forest.ends[row, : place + 1] > place)[0]
        assert forest.depths[row, seen].tolist() == list(range(len(seen)))
        yield Target(episode, turn, tuple(forest.tokens[row, seen].tolist()), token, logprob)

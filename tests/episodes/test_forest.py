import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codescout_jax.episodes.forest import RowBudget, batch_widths, pack
from codescout_jax.episodes.records import Episode
from codescout_jax.errors import CodeScoutError
from tests.episodes.helpers import Target, make_call, random_episodes, targets_in_context


def sampled_in_context(episodes):
    return [
        Target(index, turn, (*call.prompt.tolist(), *call.sampled[:n].tolist()), token, logprob)
        for index, episode in enumerate(episodes)
        for turn, call in enumerate(episode.calls)
        for n, (token, logprob) in enumerate(
            zip(call.sampled.tolist(), call.logprobs.tolist(), strict=True)
        )
    ]


def test_the_example_in_the_docstring():
    a, b, c, d, e, f = range(1, 7)
    episodes = [
        Episode("t", [make_call([a, b], [c, d])]),
        Episode("t", [make_call([a, b], [e, f])]),
    ]
    forest, tokens = pack(episodes, [RowBudget(5, 5)])
    assert tokens == 4
    assert [array[0].tolist() for array in forest[:3]] == [
        [a, b, c, e, 0],
        [0, 1, 2, 2, 0],
        [4, 4, 3, 4, 5],
    ]
    assert [array[0].tolist() for array in forest.targets[:2]] == [
        [1, 2, 1, 3, -1],
        [c, d, e, f, 0],
    ]


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(72, 200), st.integers(12, 100), st.integers(1, 4))
def test_every_sampled_token_is_a_target_once_in_its_own_context(seed, tokens, targets, multiple):
    episodes = random_episodes(np.random.default_rng(seed), 8)
    budgets = [RowBudget(tokens * n // 3, targets * n // 3) for n in (1, 2, 3)]
    forest, _ = pack(episodes, budgets, multiple)
    assert sorted(targets_in_context(forest)) == sorted(sampled_in_context(episodes))
    widths = [width for width in batch_widths(forest, budgets, multiple) for _ in range(multiple)]
    for ends, places, width in zip(forest.ends, forest.targets.place, widths, strict=True):
        assert max(ends[: width.tokens].max(), places.max() + 1) <= width.tokens
        assert (places[width.targets :] < 0).all()


@given(st.integers(0, 10**6))
def test_in_one_row_each_distinct_prefix_is_computed_once(seed):
    episodes = random_episodes(np.random.default_rng(seed), 6)
    prefixes = {
        target.context[: n + 1]
        for target in sampled_in_context(episodes)
        for n in range(len(target.context))
    }
    forest, tokens = pack(episodes, [RowBudget(2000, 2000)])
    assert (len(forest.tokens), tokens) == (1, len(prefixes))


def test_a_split_tree_repeats_only_its_trunk():
    trunk = list(range(100))
    episodes = []
    for branch in range(1000, 1008):
        first = make_call(trunk, [branch] * 10)
        episodes.append(
            Episode("t", [first, make_call([*trunk, *first.sampled, *[7] * 30], [8] * 11)])
        )
    forest, tokens = pack(episodes, [RowBudget(200, 200)])
    assert (len(forest.tokens), tokens) == (4, 4 * 100 + 8 * 50)


@pytest.mark.parametrize(
    ("lengths", "devices", "expected"),
    [
        ([20] * 5, 1, [100]),
        ([20] * 6, 2, [75]),
        ([20] * 4, 4, [25]),
        ([80, 5], 4, [100]),
        ([100] * 8 + [25] * 4, 4, [100, 100, 25]),
        ([70, 100, 70, 100, 70, 100, 70, 100], 2, [100, 100, 75, 75]),
    ],
)
def test_each_micro_batch_is_as_narrow_as_it_can_be(lengths, devices, expected):
    episodes = [
        Episode("t", [make_call([first] * length, [0])]) for first, length in enumerate(lengths)
    ]
    budgets = [RowBudget(n, n) for n in (25, 50, 75, 100)]
    forest, _ = pack(episodes, budgets, devices)
    assert [width.tokens for width in batch_widths(forest, budgets, devices)] == expected


def test_a_call_that_no_row_holds_is_an_error_not_a_cut():
    with pytest.raises(CodeScoutError, match="Turn 1 of long has 11 tokens.*trainer.row_tokens"):
        pack([Episode("long", [make_call([1] * 6, [2] * 6)])], [RowBudget(10, 10)])


def test_nothing_packs_into_no_rows():
    forest, tokens = pack(
        [Episode("empty"), Episode("mute", [make_call([1], [])])], [RowBudget(8, 8)], 4
    )
    assert (forest.tokens.shape, tokens) == ((0, 8), 0)

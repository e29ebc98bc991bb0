import numpy as np
import pytest

from codescout_jax.engines.builtin.guesses import Guess, Guesser, as_text, fit


def test_the_longest_match_wins_in_a_streams_own_text_or_an_earlier_reply():
    guesser = Guesser()
    text = as_text([1, 2, 3, 0xD800, 151_000, 9, 3, 5, 1, 2, 3])
    assert guesser.guess(text, 2).tokens == [0xD800, 151_000]
    assert guesser.guess(as_text([4]), 2).tokens == []
    guesser.remember(as_text([9, 3, 5, 1, 2, 3, 8, 8]), sampled=2)
    assert guesser.guess(text, 7).tokens == [8, 8]
    assert guesser.guess(text, 0).tokens == []


def test_likely_guesses_get_more_rows_and_unlikely_ones_only_the_padding():
    tokens = list(range(7))
    counts = [4, 8, 16, 32]
    assert fit([Guess(tokens, 0.95)], counts) == [tokens]
    assert fit([Guess(tokens, 0.4)], counts) == [tokens[:3]]
    assert fit([Guess(tokens, 0.4)] * 16, counts) == [[]] * 16


@pytest.mark.parametrize("seed", range(20))
def test_what_is_kept_begins_each_guess_and_fits_the_largest_batch(seed):
    random = np.random.default_rng(seed)
    guesses = [
        Guess(random.integers(99, size=random.integers(8)).tolist(), random.random())
        for _ in range(random.integers(1, 13))
    ]
    kept = fit(guesses, [4, 8, 16, 24])
    assert len(guesses) + sum(map(len, kept)) <= 24
    assert all(own.tokens[: len(part)] == part for own, part in zip(guesses, kept, strict=True))

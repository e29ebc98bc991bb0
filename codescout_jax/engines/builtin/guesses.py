"""Guess a stream's next tokens from earlier ones, as agents repeat formats, paths and code.

A guess takes a spare row of the decoding batch. Each token is still drawn from the model, with the
random number of its position, and a guess only saves a step if that draw agrees with it. So the
tokens and their probabilities are those of plain decoding. This is prompt lookup (Saxena, 2023).
"""

from collections.abc import Sequence
from typing import NamedTuple

# By the length of the match, roughly how often the token after it is right. It only ranks guesses.
_CHANCES = {12: 0.95, 6: 0.9, 3: 0.8, 2: 0.6, 1: 0.4}
_WORTH_A_ROW = 0.5
_REMEMBERED_TOKENS = 4096


class Guess(NamedTuple):
    """What followed a stream's last tokens when they last occurred."""

    tokens: list[int]
    chance: float
    """That a token is right, if those before it were."""


def as_text(tokens: Sequence[int]) -> str:
    """One character a token, which `str.rfind` searches far faster than Python can a list."""
    return "".join(map(chr, tokens))


class Guesser:
    """Looks in a stream's own text, and then in the latest replies, which have the same format."""

    def __init__(self) -> None:
        self._replies = ""

    def remember(self, text: str, sampled: int) -> None:
        """Keep the last `sampled` tokens of a finished stream, with what led up to them."""
        reply = text[-sampled - max(_CHANCES) :]
        self._replies = (self._replies + reply)[-_REMEMBERED_TOKENS:]

    def guess(self, text: str, limit: int) -> Guess:
        """Up to `limit` tokens to follow `text`, which is from `as_text`."""
        for length, chance in _CHANCES.items():
            end = text[-length:]
            for source in (text, self._replies):
                found = source.rfind(end, 0, len(source) - 1)
                if found >= 0:
                    start = found + len(end)
                    return Guess([*map(ord, source[start : start + limit])], chance)
        return Guess([], 0.0)


def fit(guesses: Sequence[Guess], row_counts: Sequence[int]) -> list[list[int]]:
    """The likeliest tokens of each stream's guess, to fill a batch of one of these sizes.

    Each also needs a row for its last token. Unlikely tokens only take what would be padding.
    """
    ranked = sorted(
        (-(own.chance ** (depth + 1)), index)
        for index, own in enumerate(guesses)
        for depth in range(len(own.tokens))
    )
    wanted = len(guesses) + sum(-rank >= _WORTH_A_ROW for rank, _ in ranked)
    # Past twice the streams, the rows cost more than they save. A few rows cost as much as one.
    wanted = min(wanted, max(2 * len(guesses), 8), row_counts[-1])
    rows = next(count for count in row_counts if count >= wanted)
    kept = [0] * len(guesses)
    for _, index in ranked[: rows - len(guesses)]:
        kept[index] += 1
    return [own.tokens[:count] for own, count in zip(guesses, kept, strict=True)]

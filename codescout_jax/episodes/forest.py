"""Calls in, training rows out: the project's one mask builder and one packer.

Each sampled token becomes one target, predicted from the token before it in its own call. Calls that begin alike
share those tokens. For two calls with the prompt `a b`, which sampled `c d` and `e f`:

    place in row   0 1 2 3
    tokens         a b c e        depth-first; d and f predict nothing, so they are not computed
    depths         0 1 2 2        the positions that the model sees
    ends           4 4 3 4        a token is attended by those from itself up to its end

    target places  1 2 1 3        the branch point predicts two different tokens
    target tokens  c d e f
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from codescout_jax.episodes.records import Call, Episode, Ids
from codescout_jax.errors import CodeScoutError

Array = Any  # NumPy's when packed, JAX's inside the train step


class Targets(NamedTuple):
    """The loss mask. Each array is [rows, targets]."""

    place: Array
    """Where in the row the token is predicted; -1 pads the end."""
    token: Array
    episode: Array
    """An index into the episodes that were packed."""
    turn: Array
    sampler_logprob: Array


class Forest(NamedTuple):
    """Each array is [rows, tokens]. A padding token is a tree of its own, with no target."""

    tokens: Array
    depths: Array
    ends: Array
    targets: Targets


@dataclass(frozen=True)
class RowBudget:
    tokens: int
    targets: int


@dataclass(frozen=True, eq=False)
class _Path:
    """A call as a walk from a root: all its tokens but the last."""

    tokens: Ids
    call: Call
    episode: int
    turn: int

    def fits(self, budget: RowBudget) -> bool:
        return len(self.tokens) <= budget.tokens and len(self.call.sampled) <= budget.targets


@dataclass
class _Piece:
    """Paths that will share a row, and at most how much of it they fill."""

    paths: list[int]
    tokens: int
    targets: int


def pack(
    episodes: Sequence[Episode], budget: RowBudget, row_multiple: int = 1, narrower: Sequence[RowBudget] = ()
) -> tuple[Forest, int]:
    """The rows, padded with empty ones to a multiple of `row_multiple`, and the number of real tokens in them.

    A tree that is too big for a row is split: its trunk is repeated, and each target still appears once. One of the
    `narrower` budgets is used instead if that leaves less to compute.
    """
    paths = [
        _Path(np.concatenate([call.prompt, call.sampled[:-1]], dtype=np.int32), call, index, turn)
        for index, episode in enumerate(episodes)
        for turn, call in enumerate(episode.calls)
        if len(call.sampled)
    ]
    for path in paths:
        if not path.fits(budget):
            raise CodeScoutError(
                f"Turn {path.turn + 1} of {episodes[path.episode].task_id} has {len(path.tokens)} tokens and "
                f"{len(path.call.sampled)} targets, but a row holds {budget.tokens} and {budget.targets}. "
                "Raise trainer.row_tokens."
            )
    paths.sort(key=lambda path: path.tokens.tobytes())  # sorted order is a depth-first order
    cuts = {option: _cut(paths, option) for option in (budget, *narrower) if all(path.fits(option) for path in paths)}
    rows = {option: -(-len(pieces) // row_multiple) * row_multiple for option, pieces in cuts.items()}
    best = min(cuts, key=lambda option: (rows[option] * option.tokens, rows[option]))
    pieces, forest = cuts[best], empty_forest(rows[best], best)
    used = [_lay_out([paths[i] for i in sorted(piece.paths)], forest, row) for row, piece in enumerate(pieces)]
    return forest, sum(used)


def empty_forest(rows: int, budget: RowBudget) -> Forest:
    def filled(width: int, value: Any, dtype: type = np.int32) -> Array:
        return np.full((rows, width), value, dtype)

    place, token, episode, turn = (filled(budget.targets, value) for value in (-1, 0, 0, 0))
    targets = Targets(place, token, episode, turn, filled(budget.targets, 0, np.float32))
    alone = np.arange(1, budget.tokens + 1)
    return Forest(filled(budget.tokens, 0), filled(budget.tokens, 0), filled(budget.tokens, alone), targets)


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _cut(paths: list[_Path], budget: RowBudget) -> list[_Piece]:
    """Merge from the leaves up, so that the paths which share the most are the first to get a row together."""
    open_branches: list[tuple[int, list[_Piece]]] = [(0, [])]  # the branch points above this path, with their depths
    for index, path in enumerate(paths):
        pieces = [_Piece([index], len(path.tokens), len(path.call.sampled))]
        shared = common_prefix(path.tokens, paths[index + 1].tokens) if index + 1 < len(paths) else 0
        while open_branches[-1][0] > shared:
            depth, siblings = open_branches.pop()
            pieces = _merge(siblings + pieces, depth, budget)
        if open_branches[-1][0] < shared:
            open_branches.append((shared, []))
        open_branches[-1][1].extend(pieces)
    return _merge(open_branches[0][1], 0, budget)


def _merge(pieces: list[_Piece], trunk: int, budget: RowBudget) -> list[_Piece]:
    """First-fit decreasing, for pieces that share their first `trunk` tokens."""
    merged: list[_Piece] = []
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        for home in merged:
            if home.tokens + piece.tokens - trunk <= budget.tokens and home.targets + piece.targets <= budget.targets:
                home.paths += piece.paths
                home.tokens += piece.tokens - trunk
                home.targets += piece.targets
                break
        else:
            merged.append(piece)
    return merged


def _lay_out(paths: list[_Path], forest: Forest, row: int) -> int:
    """Write sorted paths into a row, and return how many tokens that took."""
    previous = places = np.zeros(0, np.int32)  # the last path's tokens, and where in the row each one lies
    used = targets_used = 0
    for path in paths:
        shared = common_prefix(previous, path.tokens)
        forest.ends[row, places[shared:]] = used
        new = slice(used, used + len(path.tokens) - shared)
        forest.tokens[row, new] = path.tokens[shared:]
        forest.depths[row, new] = np.arange(shared, len(path.tokens))
        places = np.concatenate([places[:shared], np.arange(new.start, new.stop, dtype=np.int32)])
        previous, used = path.tokens, new.stop

        call = path.call
        own = Targets(places[len(call.prompt) - 1 :], call.sampled, path.episode, path.turn, call.logprobs)
        for array, values in zip(forest.targets, own, strict=True):
            array[row, targets_used : targets_used + len(call.sampled)] = values
        targets_used += len(call.sampled)
    forest.ends[row, places] = used
    return used

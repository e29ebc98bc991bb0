"""Calls in, training rows out: the project's one mask builder and one packer.

Each sampled token becomes one target, predicted from the token before it in its own call. Calls
that begin alike share those tokens. For two calls with the prompt `a b`, which sampled `c d` and
`e f`:

    place in row   0 1 2 3
    tokens         a b c e        depth-first; d and f predict nothing, so they are not computed
    depths         0 1 2 2        the positions that the model sees
    ends           4 4 3 4        a token is attended by those from itself up to its end

    target places  1 2 1 3        the branch point predicts two different tokens
    target tokens  c d e f
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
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
    """Rows of calls, merged by their common prefixes. Each array is [rows, tokens].

    A padding token is a tree of its own, with no target.
    """

    tokens: Array
    depths: Array
    ends: Array
    targets: Targets
    routes: Array = None
    """[rows, tokens, layers, experts a token]: the sampler's choice, or -1, if it reported any."""
    chunks: Any = None
    """For a model with recurrent layers, how a micro-batch is cut up for them."""

    @property
    def used(self) -> Array:
        """[rows]: the real tokens. A row's last is a leaf, so it predicts a target."""
        return self.targets.place.max(axis=1) + 1


@dataclass(frozen=True)
class RowBudget:
    """The most that one row can have."""

    tokens: int
    targets: int
    leaves: int | None = None
    """Ends of branches. Only recurrent layers set a limit, since they pad each branch."""

    def holds(self, tokens: int, targets: int, leaves: int) -> bool:
        """Whether a row with this many fits."""
        return (
            tokens <= self.tokens and targets <= self.targets and leaves <= (self.leaves or leaves)
        )


@dataclass(frozen=True, eq=False)
class _Path:
    """A call as a walk from a root: all its tokens but the last."""

    tokens: Ids
    call: Call
    episode: int
    turn: int

    def fits(self, budget: RowBudget) -> bool:
        return budget.holds(len(self.tokens), len(self.call.sampled), leaves=1)


@dataclass
class _Piece:
    """Paths that will share a row, and at most how much of it they fill."""

    paths: list[int]
    tokens: int
    targets: int
    leaves: int = 1


def pack(
    episodes: Sequence[Episode], budgets: Sequence[RowBudget], batch_rows: int = 1
) -> tuple[Forest, int]:
    """The episodes' calls as a forest, and the number of real tokens in it.

    Rows have the last, widest budget, and come in whole micro-batches of `batch_rows`. A tree that
    is too big for a row is split: its trunk is repeated, and each target still appears once. Rows
    that are equally full lie together, so that `batch_widths` can narrow their micro-batch.
    """
    budget = budgets[-1]
    paths = [
        _Path(np.concatenate([call.prompt, call.sampled[:-1]], dtype=np.int32), call, index, turn)
        for index, episode in enumerate(episodes)
        for turn, call in enumerate(episode.calls)
        if len(call.sampled)
    ]
    for path in paths:
        if not path.fits(budget):
            raise CodeScoutError(
                f"Turn {path.turn + 1} of {episodes[path.episode].task_id} has "
                f"{len(path.tokens)} tokens and {len(path.call.sampled)} targets, but a row holds "
                f"{budget.tokens} and {budget.targets}. Raise trainer.row_tokens."
            )
    paths.sort(key=lambda path: path.tokens.tobytes())  # Sorted order is a depth-first order.
    pieces = _cut(paths, range(len(paths)), budget)
    pieces = _even_out(pieces, paths, budgets, batch_rows)
    micro_batches = math.ceil(len(pieces) / batch_rows)
    forest = empty_forest(micro_batches * batch_rows, budget)
    reported = next((path.call.routes for path in paths if path.call.routes is not None), None)
    if reported is not None:
        shape = (*forest.tokens.shape, *reported.shape[1:])
        forest = forest._replace(routes=np.full(shape, -1, np.int16))
    used = 0
    for row, piece in enumerate(pieces):
        used += _lay_out([paths[index] for index in sorted(piece.paths)], episodes, forest, row)
    return forest, used


def batch_widths(forest: Forest, budgets: Sequence[RowBudget], batch_rows: int) -> list[RowBudget]:
    """The first budget that holds each micro-batch. Its rows have only padding beyond that."""
    targets = (forest.targets.place >= 0).sum(axis=1)
    own_ends = np.arange(1, forest.ends.shape[1] + 1)
    leaves = ((forest.ends == own_ends) & (own_ends <= forest.used[:, None])).sum(axis=1)
    return _widths(list(zip(forest.used, targets, leaves, strict=True)), budgets, batch_rows)


def computed_places(forest: Forest, budgets: Sequence[RowBudget], batch_rows: int) -> int:
    """Real tokens and padding together, once each micro-batch is narrowed."""
    return batch_rows * sum(width.tokens for width in batch_widths(forest, budgets, batch_rows))


def empty_forest(rows: int, budget: RowBudget) -> Forest:
    """Rows that hold only padding."""

    def filled(width: int, value: Any, dtype: type = np.int32) -> Array:
        return np.full((rows, width), value, dtype)

    targets = Targets(
        place=filled(budget.targets, -1),
        token=filled(budget.targets, 0),
        episode=filled(budget.targets, 0),
        turn=filled(budget.targets, 0),
        sampler_logprob=filled(budget.targets, 0, np.float32),
    )
    own_ends = np.arange(1, budget.tokens + 1)  # Each token is attended only by itself.
    return Forest(
        tokens=filled(budget.tokens, 0),
        depths=filled(budget.tokens, 0),
        ends=filled(budget.tokens, own_ends),
        targets=targets,
    )


def common_prefix(first: Ids, second: Ids) -> int:
    """How many ids the two share at their start."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _cut(paths: list[_Path], chosen: Sequence[int], budget: RowBudget) -> list[_Piece]:
    """Split the `chosen` paths into pieces that each fit a row.

    Merging goes from the leaves up, so the paths that share the most are the first to share a row.
    """
    # The branch points above the current path: each one's depth, and the pieces below it.
    open_branches: list[tuple[int, list[_Piece]]] = [(0, [])]
    for index, following in zip_longest(chosen, chosen[1:]):
        path = paths[index]
        pieces = [_Piece([index], len(path.tokens), len(path.call.sampled))]
        shared = 0 if following is None else common_prefix(path.tokens, paths[following].tokens)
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
    for piece in _fullest_first(pieces):
        for home in merged:
            tokens = home.tokens + piece.tokens - trunk
            # A piece that is only the trunk, such as an earlier turn, ends no branch.
            leaves = home.leaves + (piece.leaves if piece.tokens > trunk else 0)
            if budget.holds(tokens, home.targets + piece.targets, leaves):
                home.paths += piece.paths
                home.tokens = tokens
                home.targets += piece.targets
                home.leaves = leaves
                break
        else:
            merged.append(piece)
    return merged


def _widths(
    sizes: list[tuple[int, int, int]], budgets: Sequence[RowBudget], batch_rows: int
) -> list[RowBudget]:
    batches = (sizes[start : start + batch_rows] for start in range(0, len(sizes), batch_rows))
    return [
        next(budget for budget in budgets if all(budget.holds(*size) for size in batch))
        for batch in batches
    ]


def _even_out(
    pieces: list[_Piece], paths: list[_Path], budgets: Sequence[RowBudget], batch_rows: int
) -> list[_Piece]:
    """The pieces, fullest first.

    The last micro-batches are cut again for narrower rows, if that leaves less to compute.
    """

    def cost(option: list[_Piece]) -> tuple[int, int]:
        sizes = [(piece.tokens, piece.targets, piece.leaves) for piece in option]
        widths = _widths(sizes, budgets, batch_rows)
        return sum(width.tokens for width in widths), len(widths)

    pieces = _fullest_first(pieces)
    options = [pieces]
    for start in range(0, len(pieces), batch_rows)[-2:]:
        rest = sorted(index for piece in pieces[start:] for index in piece.paths)
        for budget in budgets[:-1]:
            if all(paths[index].fits(budget) for index in rest):
                options.append(_fullest_first(pieces[:start] + _cut(paths, rest, budget)))
    return min(options, key=cost)


def _fullest_first(pieces: list[_Piece]) -> list[_Piece]:
    return sorted(pieces, key=lambda piece: -piece.tokens)


def _lay_out(paths: list[_Path], episodes: Sequence[Episode], forest: Forest, row: int) -> int:
    """Write sorted paths into a row, and return how many tokens that took."""
    previous = np.zeros(0, np.int32)  # The last path's tokens.
    places = np.zeros(0, np.int32)  # Where in the row each of those lies.
    used = 0
    targets_used = 0
    for path in paths:
        shared = common_prefix(previous, path.tokens)
        forest.ends[row, places[shared:]] = used
        new = slice(used, used + len(path.tokens) - shared)
        forest.tokens[row, new] = path.tokens[shared:]
        forest.depths[row, new] = np.arange(shared, len(path.tokens))
        places = np.concatenate([places[:shared], np.arange(new.start, new.stop, dtype=np.int32)])
        if forest.routes is not None:
            calls = episodes[path.episode].calls[: path.turn + 1]
            _write_routes(calls, places, shared, forest.routes[row])
        previous = path.tokens
        used = new.stop

        call = path.call
        own = Targets(
            place=places[len(call.prompt) - 1 :],
            token=call.sampled,
            episode=path.episode,
            turn=path.turn,
            sampler_logprob=call.logprobs,
        )
        for array, values in zip(forest.targets, own, strict=True):
            array[row, targets_used : targets_used + len(call.sampled)] = values
        targets_used += len(call.sampled)
    forest.ends[row, places] = used
    return used


def _write_routes(calls: list[Call], places: Ids, written: int, routes: Array) -> None:
    """Those of the last call's path, which lies at `places`. Each call continues the one before.

    Earlier paths have given routes to the first `written` places.
    """
    for call in reversed(calls):
        end = len(call.prompt) + len(call.sampled) - 1
        if end <= written:
            return
        if call.routes is not None:
            routes[places[end - len(call.routes) : end]] = call.routes

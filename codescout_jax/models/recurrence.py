"""The delta rule over a forest of token trees. A shared prefix is computed once.

A mask can't express a recurrence. So a tree is cut at its forks into unbranched runs, each run is
padded to whole chunks, and a run starts from the state that its parent saved. In depth-first order
those states form a stack, so a run's slot is its depth in forks. With chunks of 2, and 2 taps:

    tokens   a b c d e f          a-b-c-d and a-b-c-e-f

    chunk    before   own    load   save
    0        -        a b    0      1          slot 0 is the empty state
    1        b        c -    1      1
    2        c        d -    1      2
    3        c        e f    1      2

Gradients flow back the same way, and add up where branches loaded the same slot. The idea is that
of ART's prefix trees (https://github.com/OpenPipe/ART), here with fixed shapes.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from codescout_jax.models.config import Recurrence
from codescout_jax.models.delta_rule import EMPTY, Writes, advance, prepare, read, walk
from codescout_jax.models.mixers import DeltaInputs
from codescout_jax.models.sharding import spec


class Chunks(NamedTuple):
    """How rows are cut into chunks. Each array begins [rows]. The row's width means "nowhere"."""

    places: Any
    """[chunks, taps - 1 + chunk]: where in the row a chunk's ancestors are, then its own tokens."""
    load: Any  # [chunks]
    save: Any  # [chunks]
    seats: Any
    """[tokens]: where each token is, in the chunks laid end to end."""


def chunk_size(tokens: int) -> int:
    """For rows of this width. Narrow ones would be mostly padding, in the usual chunks of 64."""
    return 64 if tokens >= 8192 else 32


def cut_into_chunks(ends: np.ndarray, used: np.ndarray, leaves: int, taps: int) -> Chunks:
    """For rows with `ends` [rows, tokens], `used` [rows] real tokens, and at most `leaves`."""
    rows = [_cut_row(*row, leaves, taps) for row in zip(ends, used, strict=True)]
    return Chunks(*map(np.stack, zip(*rows, strict=True)))


def _cut_row(ends: np.ndarray, used: int, leaves: int, taps: int) -> Chunks:
    width = len(ends)
    size = chunk_size(width)
    count = width // size + 2 * leaves  # There are fewer forks than leaves.
    chunks = Chunks(
        places=np.full((count, taps - 1 + size), width, np.int32),
        load=np.full(count, EMPTY, np.int32),
        save=np.full(count, EMPTY, np.int32),
        seats=np.full(width, count * size, np.int32),
    )
    # The tokens of a run have the same end. An only child's end is its parent's.
    starts = np.flatnonzero(np.diff(ends[:used], prepend=0))
    # The runs above the current one: each one's end, and the last tokens of its path.
    above = [(width + 1, np.full(taps - 1, width))]
    index = 0
    for start, stop in zip(starts, [*starts[1:], used], strict=False):
        while above[-1][0] <= start:
            above.pop()
        path = np.concatenate([above[-1][1], np.arange(start, stop)])
        chunks.seats[start:stop] = index * size + np.arange(stop - start)
        for offset in range(0, stop - start, size):
            window = path[offset : offset + taps - 1 + size]
            chunks.places[index, : len(window)] = window
            chunks.load[index] = len(above) if offset else len(above) - 1
            chunks.save[index] = len(above)
            index += 1
        above.append((ends[start], path[stop - start :]))
    return chunks


def forest_recurrence(inputs: DeltaInputs, chunks: Chunks, sizes: Recurrence) -> jax.Array:
    """`Recur`: each token continues from its parent."""

    def recur_own_rows(inputs: DeltaInputs, chunks: Chunks) -> jax.Array:
        rows = []
        for row in range(len(chunks.load)):
            own = (inputs.channels[row], inputs.log_decay[row], inputs.strength[row])
            own_chunks = Chunks(*(array[row] for array in chunks))
            rows.append(_recur_row(DeltaInputs(*own, inputs.taps), own_chunks, sizes))
        return jnp.stack(rows)

    heads = spec("rows", None, "heads_alone")
    in_specs = (DeltaInputs(heads, heads, heads, spec("heads_alone")), spec("rows"))  # type: ignore[arg-type]
    recur = jax.shard_map(recur_own_rows, in_specs=in_specs, out_specs=heads, check_vma=False)
    return recur(inputs, chunks)


def _recur_row(row: DeltaInputs, chunks: Chunks, sizes: Recurrence) -> jax.Array:
    def gather(x: jax.Array, places: jax.Array) -> jax.Array:
        return x.at[places].get(mode="fill", fill_value=0)

    own = chunks.places[:, sizes.taps - 1 :]
    chunked = DeltaInputs(
        gather(row.channels, chunks.places),
        gather(row.log_decay, own),
        gather(row.strength, own),
        row.taps,
    )
    writes, reads = prepare(chunked, sizes.key_dim)
    leaves = (len(own) - len(chunks.seats) // own.shape[1]) // 2
    # No path has more runs than its tree has leaves.
    states = _starting_states(leaves + 1, writes, chunks.load, chunks.save)
    out = read(states, writes, reads)
    return gather(out.reshape(-1, *out.shape[2:]), chunks.seats)


def _forward(slots: int, writes: Writes, load: jax.Array, save: jax.Array) -> tuple[jax.Array, Any]:
    _, key_heads, group, _, value_dim = writes.values.shape
    empty = jnp.zeros((slots, key_heads, group, writes.keys.shape[-1], value_dim), jnp.float32)
    _, states = walk(empty, writes, load, save)
    return states, (states, writes, load, save)


def _backward(slots: int, kept: Any, d_states: jax.Array) -> tuple[Writes, None, None]:
    """Autodiff would add a whole array of slots at each chunk, where this adds to one."""
    states, writes, load, save = kept

    def step(d_slots: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
        own, d_state, source, target = chunk
        d_slots, d_end = jax.lax.optimization_barrier((d_slots, d_slots[target]))
        # `advance` is affine in the state, so any state gives the same derivative.
        _, pull_back = jax.vjp(partial(advance, writes=own), d_state)
        return d_slots.at[target].set(0).at[source].add(d_state + pull_back(d_end)[0]), d_end

    zeros = jnp.zeros((slots, *states.shape[1:]), jnp.float32)
    _, d_ends = jax.lax.scan(step, zeros, (writes, d_states, load, save), reverse=True)
    _, pull_back = jax.vjp(partial(advance, states), writes)
    return pull_back(d_ends)[0], None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _starting_states(slots: int, writes: Writes, load: jax.Array, save: jax.Array) -> jax.Array:
    return _forward(slots, writes, load, save)[0]


_starting_states.defvjp(_forward, _backward)

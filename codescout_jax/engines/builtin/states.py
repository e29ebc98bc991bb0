"""The recurrent layers' states in the built-in engine: where each is kept, and their programs.

A state can't be rebuilt from part of a sequence, as keys and values can. So it is saved at two
page ends, under the page's key: the last of a prompt, for the rest of its group, and the last of a
reply, for the episode's next turn.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from codescout_jax.engines.builtin.pages import PagePool
from codescout_jax.models.config import Recurrence
from codescout_jax.models.delta_rule import EMPTY, advance, prepare, read, walk
from codescout_jax.models.mixers import DeltaInputs


class States(NamedTuple):
    """One recurrent layer's. Each array begins [slots, key_heads]."""

    memory: jax.Array  # [group, key_dim, value_dim], in float32
    tail: jax.Array  # [taps - 1, channels]: the last tokens' inputs to the convolution


class Hops(NamedTuple):
    """For each row of a batch: the slots that it loads and saves, and its real tokens."""

    load: Any
    save: Any
    length: Any


def slot_count(max_batch: int) -> int:
    """A stream holds four as it starts, and then two. The others keep saved states."""
    return 1 + 4 * max_batch


def state_shapes(sizes: Recurrence, slots: int, dtype: jnp.dtype) -> States:
    """Of one layer."""
    group = sizes.value_heads // sizes.key_heads
    memory = (slots, sizes.key_heads, group, sizes.key_dim, sizes.value_dim)
    tail = (slots, sizes.key_heads, sizes.taps - 1, sizes.channels // sizes.key_heads)
    shapes: Any = jax.ShapeDtypeStruct(memory, jnp.float32), jax.ShapeDtypeStruct(tail, dtype)
    return States(*shapes)


def recur(inputs: DeltaInputs, states: States, hops: Hops) -> tuple[jax.Array, States]:
    """`Recur` on one device's heads. Each row is one chunk.

    A row of a prompt may load what an earlier row saved. Rows of one token never do.
    """
    width = inputs.channels.shape[1]
    is_real = (jnp.arange(width) < hops.length[:, None])[..., None, None]
    new = inputs.channels.swapaxes(1, 2)

    def extend(tails: jax.Array, row: Any) -> tuple[jax.Array, jax.Array]:
        channels, hop = row
        window = jnp.concatenate([tails[hop.load], channels], axis=1)
        tail = jax.lax.dynamic_slice_in_dim(window, hop.length, tails.shape[2], axis=1)
        return tails.at[hop.save].set(tail), window

    if width == 1:
        windows = jnp.concatenate([states.tail[hops.load], new], axis=2)
        tails = states.tail.at[hops.save].set(jnp.where(is_real, windows[:, :, 1:], 0))
    else:
        tails, windows = jax.lax.scan(extend, states.tail, (new, hops))
    chunks = inputs._replace(
        channels=windows.swapaxes(1, 2),
        log_decay=jnp.where(is_real, inputs.log_decay, 0),
        strength=jnp.where(is_real, inputs.strength, 0),
    )
    writes, reads = prepare(chunks, key_dim=states.memory.shape[3])
    if width == 1:
        starts = states.memory[hops.load]
        memory = states.memory.at[hops.save].set(advance(starts, writes))
    else:
        memory, starts = walk(states.memory, writes, hops.load, hops.save)
    return read(starts, writes, reads), States(memory, tails)


@dataclass
class Trail:
    """A running stream's slots."""

    current: int
    """The one that has its state now."""
    working: int
    of_reply: int
    reply_key: bytes | None = None
    """The key of the page at whose end `of_reply` was saved."""
    of_prompt: int = EMPTY
    shared: list[int] = field(default_factory=list)
    """Those that others may find too. It holds them until its first token."""

    def hop(self, save: int, length: int) -> Hops:
        """Read `length` more tokens, and keep the state in `save`."""
        hop = Hops(self.current, save, length)
        self.current = save
        return hop


class StatePool:
    """Gives out slots, and finds saved states again."""

    def __init__(self, max_batch: int) -> None:
        self._pool = PagePool(slot_count(max_batch))

    def pages_with_state(self, keys: list[bytes]) -> int:
        """The most of these pages after which a state is saved."""
        return max((count for count, key in enumerate(keys, 1) if key in self._pool), default=0)

    def start(self, keys: list[bytes], cached: int) -> Trail:
        """For a prompt with these full pages, which goes on from the state after `cached`."""
        found = self._pool.find(keys[cached - 1]) if cached else None
        trail = Trail(found or EMPTY, self._pool.allocate(), self._pool.allocate())
        if found:
            trail.shared.append(found)
        if cached < len(keys):
            trail.of_prompt = self._pool.allocate()
            self._pool.publish(trail.of_prompt, keys[-1])  # Like pages, before it is filled.
            trail.shared.append(trail.of_prompt)
        return trail

    def release_shared(self, trail: Trail) -> None:
        """Once the stream has a state of its own."""
        self._pool.release(trail.shared[::-1])
        trail.shared = []

    def stop(self, trail: Trail) -> None:
        """Give up a stream's slots. Its last saved state can be found from now on."""
        if trail.reply_key:
            self._pool.publish(trail.of_reply, trail.reply_key)
        self._pool.release([trail.of_reply, trail.working, *trail.shared])

    def forget(self) -> None:
        """Make every saved state unknown."""
        self._pool.forget()

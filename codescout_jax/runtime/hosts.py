"""Several hosts: all of them train, and the first also plays the episodes and writes the logs."""

import pickle
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from codescout_jax.errors import CodeScoutError, StoppedError

T = TypeVar("T")

_LARGEST_PIECE = 2**26
_CHUNK_BYTES = 1024**2


def is_leader() -> bool:
    """Whether this is the first host."""
    return jax.process_index() == 0


def on_any_host(flag: bool) -> bool:
    """Every host must call it, and all get the same answer."""
    return flag if jax.process_count() == 1 else bool(multihost_utils.process_allgather(flag).any())


def from_leader(function: Callable[[], T]) -> T:
    """Call the function on the first host, and give every host its result or its expected error."""
    if jax.process_count() == 1:
        return function()

    def outcome() -> bytes:
        try:
            return pickle.dumps((function(), None))
        except (CodeScoutError, StoppedError) as error:
            return pickle.dumps((None, error))

    with futures.ThreadPoolExecutor(1) as thread:
        pending = thread.submit(outcome if is_leader() else bytes)
        size = 0
        while not size:  # short rounds, because a collective that waits for minutes times out
            payload = pending.result() if futures.wait([pending], timeout=1).done else b""
            halves = np.array(divmod(len(payload), 2**30), np.int32)  # JAX has no 64 bits.
            high, low = multihost_utils.broadcast_one_to_all(halves).tolist()
            size = high * 2**30 + low
    # Few sizes make few compilations, and none takes much of a device's memory.
    piece = min(max(_CHUNK_BYTES, 1 << size.bit_length()), _LARGEST_PIECE)
    received = bytearray()
    for start in range(0, size, piece):
        words = np.frombuffer(payload[start : start + piece].ljust(piece, b"\0"), np.int32)
        received += multihost_utils.broadcast_one_to_all(words).tobytes()
    result, error = pickle.loads(received)  # It stops before the padding.
    if error:
        raise error
    return result


def local_copy(
    weights: dict[str, jax.Array], dtype_of: Callable[[str], np.dtype]
) -> dict[str, jax.Array]:
    """A whole copy on each host's own devices, for code that runs on one host. A collective."""
    if jax.process_count() == 1:
        return weights
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    grid = np.array(devices).reshape(jax.process_count(), -1)
    everyone = Mesh(grid, ("host", "local"))
    own = Mesh(grid[jax.process_index()], ("local",))

    def localize(weight: jax.Array, dtype: np.dtype) -> jax.Array:
        split = PartitionSpec(
            *[None] * (weight.ndim - 1), None if weight.shape[-1] % own.size else "local"
        )
        pieces = jax.device_put(
            weight.astype(dtype), NamedSharding(everyone, split)
        ).addressable_shards
        return jax.make_array_from_single_device_arrays(
            weight.shape, NamedSharding(own, split), [piece.data for piece in pieces]
        )

    return {name: localize(weight, dtype_of(name)) for name, weight in weights.items()}

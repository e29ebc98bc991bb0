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
            size = int(multihost_utils.broadcast_one_to_all(np.uint32(len(payload))))
    padded = max(_CHUNK_BYTES, 1 << size.bit_length())  # few sizes, few compilations
    received = multihost_utils.broadcast_one_to_all(
        np.frombuffer(payload.ljust(padded, b"\0"), np.int32)
    )
    result, error = pickle.loads(received.tobytes()[:size])
    if error:
        raise error
    return result


def local_copy(weights: dict[str, jax.Array], dtype: np.dtype) -> dict[str, jax.Array]:
    """A whole copy on each host's own devices, for code that runs on one host. A collective."""
    if jax.process_count() == 1:
        return weights
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    grid = np.array(devices).reshape(jax.process_count(), -1)
    everyone = Mesh(grid, ("host", "local"))
    own = Mesh(grid[jax.process_index()], ("local",))

    def localize(weight: jax.Array) -> jax.Array:
        split = PartitionSpec(
            *[None] * (weight.ndim - 1), None if weight.shape[-1] % own.size else "local"
        )
        pieces = jax.device_put(
            weight.astype(dtype), NamedSharding(everyone, split)
        ).addressable_shards
        return jax.make_array_from_single_device_arrays(
            weight.shape, NamedSharding(own, split), [piece.data for piece in pieces]
        )

    return {name: localize(weight) for name, weight in weights.items()}

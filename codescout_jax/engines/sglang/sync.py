"""How the trainer's weights reach the servers: whole, or as an adapter."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any

from codescout_jax.config.model import LoraSettings
from codescout_jax.engines.sglang.adapters import Adapter, zero_adapter
from codescout_jax.engines.sglang.client import RefusedError
from codescout_jax.engines.sglang.proof import (
    DISGUISE,
    disguise,
    loud_adapter,
    loud_tensors,
    prove,
    prove_adapters,
)
from codescout_jax.engines.sglang.server import Server, Shared
from codescout_jax.engines.sglang.weights import Snapshot, Tensors, WeightStore
from codescout_jax.errors import InfrastructureError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.hf_folder import adapter_tensors
from codescout_jax.models.host_copy import host_tensors
from codescout_jax.models.save import hf_shapes

logger = logging.getLogger(__name__)


class WeightSync:
    """Writes each version where the servers can read it, and has them load it.

    With `lora`, the frozen weights are sent once, and then only adapters. Without, any adapters are
    merged.
    """

    def __init__(
        self, servers: Sequence[Server], shared: Shared, config: DecoderConfig, dtype: str
    ) -> None:
        self._servers = servers
        self._shared = shared
        self._dtype = dtype
        self._vocabulary = config.vocab_size
        self._manifest = hf_shapes(config)
        self._store = WeightStore(shared.settings.weights_dir, self._manifest, dtype)
        self._base: Snapshot | None = None
        self.lora: LoraSettings | None = None
        self.versions: dict[str | None, int] = {}
        """By the label of their snapshot."""
        self.seconds: defaultdict[str, float] = defaultdict(float)

    async def first(self, model: Decoder, version: int, context: int) -> None:
        """Send the model whole, and prove that the servers use all that they are sent."""
        whole = Decoder(model.config).with_weights(model.weights()) if self.lora else model
        began = time.monotonic()
        tensors = await asyncio.to_thread(host_tensors, whole, self._dtype)
        snapshot = await asyncio.to_thread(self._store.write, tensors, f"v{version}")
        written = time.monotonic()
        await self._prove_weights(tensors, snapshot, context)
        if self.lora:
            self._base = snapshot
            await self._prove_adapters(self.lora, context)
            adapter = await asyncio.to_thread(self._copy_adapter, model)
            snapshot = await asyncio.to_thread(self._write_adapter, adapter, f"v{version}")
            await all_or_none(server.load(snapshot) for server in self._servers)
        self.versions[snapshot.label] = version
        self._shared.current = snapshot
        await self._tidy(began, written)

    async def next(self, model: Decoder, version: int, copied: Callable[[], None]) -> None:
        """Send a later version. `copied` is called once the model has left the devices."""
        began = time.monotonic()
        if self.lora:
            adapter = await asyncio.to_thread(self._copy_adapter, model)
            copied()
            snapshot = await asyncio.to_thread(self._write_adapter, adapter, f"v{version}")
        else:
            tensors = await asyncio.to_thread(host_tensors, model, self._dtype)
            copied()
            snapshot = await asyncio.to_thread(self._store.write, tensors, f"v{version}")
            del tensors  # A whole model, which the load need not wait beside.
        written = time.monotonic()
        self.versions[snapshot.label] = version
        await self._send(snapshot)
        await self._tidy(began, written)

    def close(self) -> None:
        """Remove all that was written. It blocks, so call it in a thread."""
        self._store.close()

    def _copy_adapter(self, model: Decoder) -> Adapter:
        # On a CPU these are views of the trainer's own arrays.
        return {name: tensor.copy() for name, tensor in adapter_tensors(model)}

    def _write_adapter(self, adapter: Adapter, name: str) -> Snapshot:
        assert self.lora and self._base
        complete = {**zero_adapter(self.lora, self._manifest), **adapter}
        return self._store.write_adapter(complete, self.lora, self._base, name)

    async def _prove_weights(self, tensors: Tensors, true: Snapshot, context: int) -> None:
        moved = disguise(tensors, self._manifest)
        disguised = await asyncio.to_thread(self._store.write, moved, DISGUISE)
        loud = {
            kind: await asyncio.to_thread(self._store.write, own.items(), DISGUISE, only=own)
            for kind, own in loud_tensors(tensors, self._manifest).items()
        }
        proof = partial(
            prove,
            loud=loud,
            vocabulary=self._vocabulary,
            context=context,
            dtype=self._dtype,
            seconds=self._shared.settings.start_timeout_seconds,
        )
        gaps = await all_or_none(proof(server, disguised, true) for server in self._servers)
        await asyncio.to_thread(self._store.keep_only, [true])
        logger.info(
            "Every SGLang server uses the weights that it is sent (the check was off by %.1g).",
            max(gaps),
        )

    async def _prove_adapters(self, lora: LoraSettings, context: int) -> None:
        def write_loud() -> dict[str, Snapshot]:
            zeros = zero_adapter(lora, self._manifest)
            return {own: self._write_adapter(loud_adapter(zeros, own), own) for own in lora.targets}

        proof = partial(
            prove_adapters,
            loud=await asyncio.to_thread(write_loud),
            vocabulary=self._vocabulary,
            context=context,
            seconds=self._shared.settings.start_timeout_seconds,
        )
        await all_or_none(map(proof, self._servers))

    async def _send(self, snapshot: Snapshot) -> None:
        """A server that fails here is out of service until its supervisor loads the weights."""
        self._shared.current = snapshot
        loads = [server.load(snapshot) for server in self._servers if server.up]
        errors = await asyncio.gather(*loads, return_exceptions=True)
        for error in errors:
            if error and not isinstance(error, InfrastructureError):
                raise error
        if errors and all(isinstance(error, RefusedError) for error in errors):
            raise InfrastructureError(f"No server took the new weights. {errors[0]}")

    async def _tidy(self, began: float, written: float) -> None:
        """Remove the snapshots that no server needs, and note the times."""
        assert self._shared.current
        held = (snapshot for server in self._servers for snapshot in server.needs)
        await asyncio.to_thread(self._store.keep_only, {self._shared.current, *held})
        self.seconds["sync_write_seconds"] += written - began
        self.seconds["sync_load_seconds"] += time.monotonic() - written


async def all_or_none(jobs: Iterable[Awaitable[Any]]) -> list[Any]:
    """Like gather, but the first error ends the other jobs before it is raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

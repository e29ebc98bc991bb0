"""The folders through which weights reach the servers."""

import fcntl
import json
import math
import os
import secrets
import shutil
import socket
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from codescout_jax.config.model import LoraSettings
from codescout_jax.engines.sglang.adapters import Adapter, write_adapter
from codescout_jax.engines.sglang.watchdog import Watchdog
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.names import kept_dtype

if TYPE_CHECKING:
    from codescout_jax.models.save import Tensor

Manifest = Mapping[str, tuple[int, ...]]
Tensors = Iterable[tuple[str, "Tensor"]]

_SHARD_BYTES = 1 << 29
_WRITERS = min(16, len(os.sched_getaffinity(0)))
_STORED_AS = {"float32": ("F32", 4), "bfloat16": ("BF16", 2)}


@dataclass(frozen=True)
class Snapshot:
    """One set of weights, written where the servers can read it."""

    folder: Path
    label: str
    """Its `weight_version`, which no other snapshot of any run shares."""
    base: "Snapshot | None" = None
    """For an adapter, the weights that it adapts."""


def room_needed(manifest: Manifest, dtype: str) -> int:
    """The bytes of two copies: a server that fails to load the new one goes back to the last."""
    return 2 * _STORED_AS[dtype][1] * sum(math.prod(shape) for shape in manifest.values())


def check_room(parent: Path, needed: int) -> None:
    """Raise unless the folder can be written to and has `needed` bytes free."""
    parent = parent.expanduser()
    cure = (
        "Set engine.weights_dir to another folder, "
        "or give shared memory more room (in Docker, --shm-size)."
    )
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise CodeScoutError(f"{parent} is not a folder that can be written to. {cure}")
    free = shutil.disk_usage(parent).free
    if free < needed:
        raise CodeScoutError(
            f"Two copies of the weights take {needed / 1e9:.2f} GB, "
            f"and {parent} has {free / 1e9:.2f} GB free. {cure}"
        )


def verify(folder: Path, manifest: Manifest, dtype: str) -> None:
    """Read the files back as a server would, and raise unless they hold the whole model.

    SGLang loads whatever part of a model it finds, and reports success.
    """
    found = {}
    index = folder / "model.safetensors.index.json"
    try:
        shards = {"model.safetensors"}
        if index.exists():
            shards = set(json.loads(index.read_text())["weight_map"].values())
        for shard in shards:
            # Opening fails on a file that was cut short.
            with safe_open(folder / shard, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    stored = file.get_slice(name)
                    found[name] = (tuple(stored.get_shape()), stored.get_dtype())
    except (OSError, ValueError, SafetensorError) as error:
        raise CodeScoutError(
            f"The weights in {folder} can't be read back, so no server got them: {error}"
        ) from error
    wanted = {
        name: (tuple(shape), _STORED_AS[kept_dtype(name, dtype).name][0])
        for name, shape in manifest.items()
    }
    in_both = wanted.keys() & found.keys()
    faults = {
        "missing": wanted.keys() - found.keys(),
        "unknown": found.keys() - wanted.keys(),
        "of the wrong shape or type": {name for name in in_both if wanted[name] != found[name]},
    }
    listed = [
        f"{len(names)} {fault}, such as {min(names)}" for fault, names in faults.items() if names
    ]
    if listed:
        raise CodeScoutError(
            f"The tensors written are not the model's, so no server got them: {'; '.join(listed)}."
        )


class WeightStore:
    """A run's folder of snapshots.

    A watchdog removes it if the trainer is killed. If both are, the next run on this host does.
    """

    def __init__(self, parent: Path, manifest: Manifest, dtype: str) -> None:
        self._manifest = manifest
        self._dtype = dtype
        parent = parent.expanduser().absolute()
        prefix = f"codescout-weights-{socket.gethostname()}-"
        for folder in parent.glob(prefix + "[0-9a-f]" * 12):
            _remove_if_abandoned(folder)
        check_room(parent, room_needed(manifest, dtype))
        self._run = secrets.token_hex(6)
        self.folder = parent / (prefix + self._run)
        self.folder.mkdir()
        self._watchdog = Watchdog(self.folder)
        # The file is locked before it is named `owner`, so no other run ever finds that unlocked.
        claim = self.folder / "claim"
        self._owner = claim.open("w")
        fcntl.flock(self._owner, fcntl.LOCK_EX)
        claim.rename(self.folder / "owner")
        self._written = 0
        self._busy = threading.Lock()
        self._closed = False

    def write(self, tensors: Tensors, name: str, only: Collection[str] = ()) -> Snapshot:
        """Blocks, so call it in a thread. Its shards are written in parallel.

        It must be the whole model, or else `only` these tensors.
        """
        # Imported here, so that looking at a server imports no JAX.
        from codescout_jax.models.save import write_weights

        def fill(folder: Path) -> None:
            write_weights(self._until_closed(tensors), folder, _SHARD_BYTES, _WRITERS)
            verify(
                folder, {own: self._manifest[own] for own in only or self._manifest}, self._dtype
            )

        return self._new_snapshot(fill, name, None)

    def write_adapter(
        self, adapter: Adapter, lora: LoraSettings, base: Snapshot, name: str
    ) -> Snapshot:
        """As `write`."""
        return self._new_snapshot(partial(write_adapter, adapter, lora), name, base)

    def _new_snapshot(
        self, fill: Callable[[Path], None], name: str, base: Snapshot | None
    ) -> Snapshot:
        with self._busy:
            self._written += 1
            label = f"{self._run}-{self._written}-{name}"
            folder = self.folder / label
            try:
                folder.mkdir()
                fill(folder)
            except BaseException as error:
                shutil.rmtree(folder, ignore_errors=True)
                if isinstance(error, OSError | SafetensorError):
                    raise CodeScoutError(
                        f"Can't write the weights to {folder}: {error}. "
                        "Make room there, or set engine.weights_dir."
                    ) from error
                raise
        return Snapshot(folder, label, base)

    def keep_only(self, snapshots: Collection[Snapshot]) -> None:
        """Delete every snapshot but these, and the weights that they adapt."""
        with self._busy:
            kept = {snapshot.folder for snapshot in snapshots}
            kept |= {snapshot.base.folder for snapshot in snapshots if snapshot.base}
            for folder in set(self.folder.glob(f"{self._run}-*")) - kept:
                shutil.rmtree(folder)

    def close(self) -> None:
        """Stop a write that is in progress, and remove the folder."""
        self._closed = True
        with self._busy:
            shutil.rmtree(self.folder, ignore_errors=True)
            self._watchdog.release()
            self._owner.close()

    def _until_closed(self, tensors: Tensors) -> Iterator[tuple[str, "Tensor"]]:
        for tensor in tensors:
            if self._closed:
                raise CodeScoutError("The engine was closed while it wrote weights.")
            yield tensor


def _remove_if_abandoned(folder: Path) -> None:
    try:
        with (folder / "owner").open("r+") as owner:
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    except OSError:
        pass  # Its run is alive, or it is another user's.

"""The device mesh, and the one table that says how each logical axis lies on it."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from codescout_jax.config.model import MeshSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig

MESH_AXES = ("data", "fsdp", "sequence", "tensor")

RULES: dict[str | None, tuple[str, ...] | None] = {
    None: None,
    # Weights
    "layers": None,
    "in_block": None,
    "embed": ("fsdp", "sequence"),
    "vocab": ("tensor",),
    "experts": ("tensor",),
    # Weights and activations
    "heads": ("tensor",),
    "mlp": ("tensor",),
    # Activations
    "rows": ("data", "fsdp"),
    "tokens": ("sequence",),
    # Where tokens don't interact: the residual stream and the output head.
    "tokens_alone": ("sequence", "tensor"),
    # Where heads don't interact: attention.
    "heads_alone": ("tensor", "sequence"),
}


def spec(*axes: str | None) -> PartitionSpec:
    """How an array with these logical axes is split, by `RULES`."""
    return PartitionSpec(*(RULES[axis] for axis in axes))


def sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    """`spec`, on a given mesh."""
    return NamedSharding(mesh, spec(*axes))


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    """Pin an activation's layout on the mesh set by `jax.set_mesh`."""
    return jax.lax.with_sharding_constraint(array, spec(*axes))


def shards(axis: str, mesh: Mesh | None = None) -> int:
    """Into how many pieces a logical axis is cut."""
    shape = (mesh or jax.sharding.get_abstract_mesh()).shape
    return math.prod(shape[name] for name in RULES[axis] or ())


def make_mesh(settings: MeshSettings, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Arrange the devices, by default all. If `fsdp` is unset, it takes those that are left."""
    devices = list(devices or jax.devices())
    others = settings.data * settings.sequence * settings.tensor
    fsdp = settings.fsdp or max(len(devices) // others, 1)
    shape = (settings.data, fsdp, settings.sequence, settings.tensor)
    if math.prod(shape) != len(devices):
        sizes = " × ".join(f"{name} {size}" for name, size in zip(MESH_AXES, shape, strict=True))
        raise CodeScoutError(
            f"The mesh ({sizes}) needs {math.prod(shape)} devices, "
            f"but the trainer has {len(devices)}. Change the sizes under `mesh`."
        )
    if devices[0].platform == "tpu" and len(devices) == devices[0].client.device_count():
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        return Mesh(grid, MESH_AXES)
    return Mesh(np.array(devices).reshape(shape), MESH_AXES)


def check_divisible(config: DecoderConfig, mesh: Mesh) -> None:
    """Refuse a mesh that can't split the model evenly, and name the keys to change."""
    sizes = [
        ("key-value heads", config.kv_heads, "heads_alone"),
        ("hidden units", config.width, "embed"),
        ("vocabulary entries", config.vocab_size, "vocab"),
    ]
    if config.experts:
        sizes.append(("experts", config.experts.count, "experts"))
    else:
        sizes.append(("MLP units", config.mlp_width, "mlp"))
    if config.experts and config.experts.shared_width:
        sizes.append(("units of the shared expert", config.experts.shared_width, "mlp"))
    if config.recurrence:
        sizes.append(("recurrent key heads", config.recurrence.key_heads, "heads_alone"))
    for what, size, axis in sizes:
        if size % shards(axis, mesh):
            keys = " × ".join(f"mesh.{name}" for name in RULES[axis] or ())
            raise CodeScoutError(
                f"The model's {size} {what} can't be split {shards(axis, mesh)} ways. "
                f"Make {keys} divide {size}; mesh.data takes any number of devices."
            )

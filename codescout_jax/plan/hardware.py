"""Devices that can be compiled for, but not run on. Importing this file does not start JAX."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from codescout_jax.config.hardware import HardwareSettings
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.runtime.devices import memory_fraction, trainer_environment

CAPACITY = {"h100": 84_942_979_072, "v6e": 33_550_237_184}
"""Bytes a device, as CUDA and the TPU compiler count them."""
MAX_SHARE = 0.9
"""Of a device's memory. The rest is for fragmentation, compiled code and collectives' buffers."""
GPUS_A_HOST = 8

_EXTRAS = {"h100": ("cuda", ("jax-cuda13-plugin", "tokamax")), "v6e": ("tpu", ("libtpu",))}
_TPU_SLICES = {
    1: "1x1",
    4: "2x2",
    8: "2x4",
    16: "4x4",
    32: "4x8",
    64: "8x8",
    128: "8x16",
    256: "16x16",
}

# XLA's description of the GPU, which it would otherwise read from the driver.
_H100 = f"""
gpu_device_info {{
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  device_memory_size: {CAPACITY["h100"]} memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.29.0" cub_version: "3.1.2"
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 29 patch: 0 }}
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def detached_environment(hardware: HardwareSettings) -> dict[str, str]:
    """The variables to set before JAX is imported.

    With them JAX takes no real device, and libtpu asks no cloud metadata server.
    """
    return {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"v6e-{hardware.count}",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        # It only compiles, so it need not wait for a run that holds the chips.
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def trainer_device_count(config: Config) -> int:
    """How many devices the launcher would leave to the trainer, beside the run's own servers."""
    device = config.hardware.device
    count = config.hardware.count
    if device == "v6e" and count not in _TPU_SLICES:
        raise CodeScoutError(
            f"No v6e slice has {count} chips. Set hardware.count to one of {list(_TPU_SLICES)}."
        )
    if device == "h100" and count > GPUS_A_HOST and count % GPUS_A_HOST:
        raise CodeScoutError(
            f"hardware.count is {count}, but several hosts need a multiple of {GPUS_A_HOST} GPUs."
        )
    taken = config.server_gpus
    if not taken:
        return count
    if device != "h100":
        raise CodeScoutError(
            f"The SGLang servers need GPUs, but hardware.device is {device}. Set engine.kind=jax."
        )
    first_host = min(count, GPUS_A_HOST)
    if taken[-1] >= first_host:
        raise CodeScoutError(
            f"The SGLang servers take GPUs {taken[0]} to {taken[-1]}, "
            f"but their host has {first_host}. "
            "Change engine.first_gpu, engine.servers or hardware.count."
        )
    visible = trainer_environment({}, taken)["CUDA_VISIBLE_DEVICES"]
    return len(visible.split(",")) + count - first_host


def first_host_count(hardware: HardwareSettings, trainer_devices: int) -> int:
    """How many of the trainer's devices are on the host that plays the episodes."""
    count = hardware.count
    per_host = 4 if hardware.device == "v6e" and count > 8 else min(count, GPUS_A_HOST)
    on_other_hosts = count - per_host
    return trainer_devices - on_other_hosts


def memory_limit(hardware: HardwareSettings, environment: Mapping[str, str]) -> int:
    """A run fits if it needs fewer bytes a device than this."""
    share = min(MAX_SHARE, memory_fraction(environment)) if hardware.device == "h100" else MAX_SHARE
    return int(share * CAPACITY[hardware.device])


def check_installed(hardware: HardwareSettings) -> None:
    """Raise, with the install command, if this device's compiler is missing."""
    extra, packages = _EXTRAS[hardware.device]
    for package in packages:
        try:
            version(package)
        except PackageNotFoundError as error:
            raise CodeScoutError(
                f"Compiling for {hardware.device} needs {package}, from the `{extra}` extra, "
                "though no such device. On Linux with Python 3.12 or newer, "
                f"run `pip install '.[{extra}]'` in the checkout; "
                "or run `make .venv-accel/.installed` and use .venv-accel/bin/codescout."
            ) from error


@contextmanager
def detached_devices(hardware: HardwareSettings, count: int) -> Iterator[list[Any]]:
    """The first `count` of the hardware's devices. Kernels must be traced inside this block."""
    check_installed(hardware)
    os.environ.update(detached_environment(hardware))

    import jax
    from jax.experimental import topologies

    jax.devices()  # registers the plug-ins
    with ExitStack() as stack:
        if hardware.device == "v6e":
            bounds = {"chips_per_host_bounds": (1, 1, 1)} if hardware.count == 1 else {}
            name = f"v6e:{_TPU_SLICES[hardware.count]}"
            topology = topologies.get_topology_desc(name, "tpu", **bounds)
        else:
            import tokamax

            stack.enter_context(tokamax.config.cross_compile(True))
            hosts = -(-hardware.count // GPUS_A_HOST)
            shape = f"{hosts}x1x{min(hardware.count, GPUS_A_HOST)}"
            topology = topologies.get_topology_desc(
                platform="cuda", target_config=_H100, topology=shape
            )
        yield topology.devices[:count]

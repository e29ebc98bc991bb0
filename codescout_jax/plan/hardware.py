"""Devices that can be compiled for, but not run on. Importing this file does not start JAX."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from codescout_jax.config.hardware import HardwareSettings
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.runtime.accelerators import ACCELERATORS, Accelerator
from codescout_jax.runtime.devices import memory_fraction, trainer_gpus

MAX_SHARE = 0.9
"""Of a device's memory. The rest is for fragmentation, compiled code and collectives' buffers."""
GPUS_A_HOST = 8

_CUDA_EXTRA = ("cuda", ("jax-cuda13-plugin", "tokamax"))
_TPU_EXTRA = ("tpu", ("libtpu",))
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
    """How many devices the launcher would leave to the trainer, on all hosts."""
    return _host_count(config.hardware) * trainer_devices_a_host(config)


def trainer_devices_a_host(config: Config) -> int:
    """Hosts must match, so each leaves the servers' GPUs alone, though only the first runs them."""
    hardware = config.hardware
    on_a_host = hardware.count // _host_count(hardware)
    taken = config.server_gpus
    if not taken:
        return on_a_host
    if hardware.device == "v6e":
        raise CodeScoutError(
            "The SGLang servers need GPUs, but hardware.device is v6e. Set engine.kind=jax."
        )
    if taken[-1] >= on_a_host:
        cure = "Change engine.first_gpu, engine.servers or hardware.count."
        if on_a_host == 1:
            cure = "On one GPU, set engine.kind=jax, as the recipe codescout_4b_one_gpu does."
        raise CodeScoutError(
            f"The SGLang servers take GPUs {taken[0]} to {taken[-1]}, "
            f"but their host has {on_a_host}. {cure}"
        )
    return len(trainer_gpus({}, taken))


def _host_count(hardware: HardwareSettings) -> int:
    count = hardware.count
    if hardware.device == "v6e":
        if count not in _TPU_SLICES:
            raise CodeScoutError(
                f"No v6e slice has {count} chips. Set hardware.count to one of {list(_TPU_SLICES)}."
            )
        return count // 4 if count > 8 else 1
    if count > GPUS_A_HOST and count % GPUS_A_HOST:
        raise CodeScoutError(
            f"hardware.count is {count}, but several hosts need a multiple of {GPUS_A_HOST} GPUs."
        )
    return max(count // GPUS_A_HOST, 1)


def memory_limit(hardware: HardwareSettings, environment: Mapping[str, str]) -> int:
    """A run fits if it needs fewer bytes a device than this."""
    share = MAX_SHARE if hardware.device == "v6e" else min(MAX_SHARE, memory_fraction(environment))
    return int(share * ACCELERATORS[hardware.device].memory)


def check_installed(hardware: HardwareSettings) -> None:
    """Raise, with the install command, if this device's compiler is missing."""
    extra, packages = _TPU_EXTRA if hardware.device == "v6e" else _CUDA_EXTRA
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
def detached_devices(hardware: HardwareSettings, each_host: int) -> Iterator[list[Any]]:
    """The first devices of each of the hardware's hosts. Kernels must be traced in this block."""
    check_installed(hardware)
    os.environ.update(detached_environment(hardware))

    import jax
    from jax.experimental import topologies

    jax.devices()  # registers the plug-ins
    on_a_host = hardware.count // _host_count(hardware)
    with ExitStack() as stack:
        if hardware.device == "v6e":
            bounds = {"chips_per_host_bounds": (1, 1, 1)} if hardware.count == 1 else {}
            name = f"v6e:{_TPU_SLICES[hardware.count]}"
            topology = topologies.get_topology_desc(name, "tpu", **bounds)
        else:
            import tokamax

            stack.enter_context(tokamax.config.cross_compile(True))
            topology = topologies.get_topology_desc(
                platform="cuda",
                target_config=_xla_description(ACCELERATORS[hardware.device]),
                topology=f"{_host_count(hardware)}x1x{on_a_host}",
            )
        yield [own for index, own in enumerate(topology.devices) if index % on_a_host < each_host]


def _xla_description(gpu: Accelerator) -> str:
    """What XLA would otherwise read from the driver. The rates only steer its choice of tiles."""
    assert gpu.capability is not None
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    threads = {(7, 5): 1024, (8, 9): 1536}.get(gpu.capability, 2048)
    shared_memory = 1024 * gpu.shared_memory
    return f"""
gpu_device_info {{
  name: "{gpu.kind}"
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  device_memory_size: {gpu.memory} memory_bandwidth: {gpu.bandwidth:.0f} l2_cache_size: 52428800
  core_count: {gpu.cores} fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared_memory}
  shared_memory_per_core: {shared_memory + 1024}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.29.0" cub_version: "3.1.2"
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 29 patch: 0 }}
device_description_str: "{gpu.kind}"
"""

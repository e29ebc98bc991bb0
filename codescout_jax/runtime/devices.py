"""What must be settled before JAX starts. Importing this file does not start it."""

import logging
import os
from collections.abc import Mapping

import platformdirs

from codescout_jax.config.root import Config
from codescout_jax.engines.sglang.devices import server_gpus
from codescout_jax.errors import CodeScoutError

logger = logging.getLogger(__name__)

MEMORY_FRACTION = 0.92
"""Of each of the trainer's GPUs. NCCL's buffers and the CUDA context live in the rest."""

_FRACTION_VARIABLES = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
)  # JAX refuses both at once


def memory_fraction(environment: Mapping[str, str]) -> float:
    """The share of a GPU that the trainer will get: the user's own setting, if there is one."""
    name = next((name for name in _FRACTION_VARIABLES if name in environment), None)
    try:
        return float(environment[name]) if name else MEMORY_FRACTION
    except ValueError as error:
        raise CodeScoutError(f"{name} must be a number such as {MEMORY_FRACTION}.") from error


def trainer_environment(
    config: Config, environment: Mapping[str, str], *, runs_servers: bool
) -> dict[str, str]:
    """The variables to set. The trainer takes the GPUs before the servers', and the user's own settings are kept."""
    cache = platformdirs.user_cache_path("codescout-jax") / "compiled"
    wanted = {
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(4 * 1024**3),
    }
    if not any(name in environment for name in _FRACTION_VARIABLES):
        wanted[_FRACTION_VARIABLES[0]] = str(MEMORY_FRACTION)
    wanted = {name: value for name, value in wanted.items() if name not in environment}

    if runs_servers and config.plays_episodes and (taken := server_gpus(config.engine)):
        visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(taken[-1] + 1))))
        allowed = [gpu.strip() for gpu in visible.split(",")]
        if not all(map(str.isdecimal, allowed)) or not set(taken) <= set(map(int, allowed)):
            raise CodeScoutError(
                f"The SGLang servers are to take GPUs {taken[0]} to {taken[-1]}, but CUDA_VISIBLE_DEVICES is "
                f"'{visible}'. List theirs and the trainer's there by number, or change engine.first_gpu."
            )
        free = [gpu for gpu in allowed if int(gpu) < taken[0]]
        if not free:
            raise CodeScoutError(
                f"The SGLang servers take GPUs {taken[0]} to {taken[-1]}, which leaves the trainer none. "
                "Raise engine.first_gpu, or widen CUDA_VISIBLE_DEVICES."
            )
        wanted |= {"CUDA_VISIBLE_DEVICES": ",".join(free), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return wanted


def start_jax(config: Config) -> None:
    """With JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID set, this joins the other hosts."""
    coordinator = os.environ.get("JAX_COORDINATOR_ADDRESS")
    try:
        count, index = (
            (int(os.environ["JAX_NUM_PROCESSES"]), int(os.environ["JAX_PROCESS_ID"]))
            if coordinator
            else (1, 0)
        )
    except (KeyError, ValueError) as error:
        raise CodeScoutError(
            "JAX_COORDINATOR_ADDRESS needs numbers in JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        ) from error
    own_cache = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    os.environ.update(
        trainer_environment(config, os.environ, runs_servers=True)
    )  # on every host: they must match

    import jax

    if count > 1:
        jax.config.update(
            "jax_enable_preemption_service", False
        )  # SIGTERM is ours: it saves, then exits
        # Otherwise JAX listens on every interface, as it must: a host's own name often resolves to loopback there.
        bind = (
            coordinator if coordinator and coordinator.startswith(("127.", "localhost:")) else None
        )
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=bind,
        )
        # A host that loads a program and one that compiles it can wait for each other for ever. Only the first host
        # writes the cache, so it must be a folder that they share; on CPUs even that fails, as their keys differ.
        if not own_cache or jax.default_backend() == "cpu":
            jax.config.update("jax_enable_compilation_cache", False)
            if own_cache:
                logger.warning(
                    "JAX_COMPILATION_CACHE_DIR is not used: several CPU hosts can't share a cache."
                )
    if config.plays_episodes and server_gpus(config.engine) and jax.default_backend() != "gpu":
        raise CodeScoutError(
            "This config splits a node's GPUs between SGLang and the trainer, but JAX finds no GPU. Install the `cuda` "
            "extra (docs/accelerators.md). `codescout plan` checks a config on a machine without GPUs."
        )

"""What must be decided before JAX starts. Importing this file does not start it."""

import logging
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import platformdirs

from codescout_jax.errors import CodeScoutError

logger = logging.getLogger(__name__)

MEMORY_FRACTION = 0.92
"""Of each of the trainer's GPUs. NCCL's buffers and the CUDA context live in the rest."""

# JAX refuses both at once.
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def memory_fraction(environment: Mapping[str, str]) -> float:
    """The share of a GPU that the trainer will get: the user's own setting, if there is one."""
    name = next((name for name in _FRACTION_VARIABLES if name in environment), None)
    try:
        return float(environment[name]) if name else MEMORY_FRACTION
    except ValueError as error:
        raise CodeScoutError(f"{name} must be a number such as {MEMORY_FRACTION}.") from error


def trainer_environment(
    environment: Mapping[str, str], server_gpus: tuple[int, ...] = ()
) -> dict[str, str]:
    """The variables to set. The user's own settings are kept."""
    cache_folder = platformdirs.user_cache_path("codescout-jax") / "compiled"
    wanted = {
        "JAX_COMPILATION_CACHE_DIR": str(cache_folder),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(4 * 1024**3),
        # The sampler has dozens of programs, each under JAX's own threshold of a second.
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
    }
    if not any(name in environment for name in _FRACTION_VARIABLES):
        wanted[_FRACTION_VARIABLES[0]] = str(MEMORY_FRACTION)
    wanted = {name: value for name, value in wanted.items() if name not in environment}
    if server_gpus:
        wanted["CUDA_VISIBLE_DEVICES"] = ",".join(trainer_gpus(environment, server_gpus))
        wanted["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return wanted


@cache  # A notebook may train twice, and JAX starts only once.
def start_jax(server_gpus: tuple[int, ...]) -> None:
    """Leave `server_gpus` to SGLang, and join the other hosts if JAX_COORDINATOR_ADDRESS is set."""
    has_own_cache = bool(os.environ.get("JAX_COMPILATION_CACHE_DIR"))
    variables = trainer_environment(os.environ, server_gpus)
    os.environ.update(variables)  # On every host, since their devices must match.
    if "JAX_COMPILATION_CACHE_DIR" in variables:
        mend_compilation_cache(Path(variables["JAX_COMPILATION_CACHE_DIR"]))

    import jax

    coordinator = os.environ.get("JAX_COORDINATOR_ADDRESS")
    if coordinator and not jax.distributed.is_initialized():
        _join_hosts(coordinator, has_own_cache)
    if not server_gpus:
        return
    if jax.default_backend() != "gpu":
        raise CodeScoutError(
            "This config splits a node's GPUs between SGLang and the trainer, but JAX finds no "
            "GPU. Install the `cuda` extra (docs/accelerators.md). `codescout plan` checks a "
            "config on a machine without GPUs."
        )
    if jax.local_device_count() > len(variables["CUDA_VISIBLE_DEVICES"].split(",")):
        raise CodeScoutError(
            "JAX has already taken the GPUs that the SGLang servers need. "
            "Restart Python, and train before anything else uses JAX."
        )


def mend_compilation_cache(folder: Path) -> None:
    """JAX stores nothing more once an entry lacks its access time, as after a kill mid-write."""
    for entry in folder.glob("*-cache"):
        access_time = folder / f"{entry.name.removesuffix('-cache')}-atime"
        if not access_time.exists():
            access_time.touch()  # Empty reads as the oldest.


def trainer_gpus(environment: Mapping[str, str], server_gpus: tuple[int, ...]) -> list[str]:
    """The visible GPUs that come before the servers'. They are the trainer's on every host."""
    span = f"GPUs {server_gpus[0]} to {server_gpus[-1]}"
    everything = ",".join(map(str, range(server_gpus[-1] + 1)))
    visible = environment.get("CUDA_VISIBLE_DEVICES", everything)
    allowed = [gpu.strip() for gpu in visible.split(",")]
    if not all(map(str.isdecimal, allowed)) or not set(server_gpus) <= set(map(int, allowed)):
        raise CodeScoutError(
            f"The SGLang servers are to take {span}, but CUDA_VISIBLE_DEVICES is '{visible}'. "
            "List theirs and the trainer's there by number, or change engine.first_gpu."
        )
    free = [gpu for gpu in allowed if int(gpu) < server_gpus[0]]
    if not free:
        raise CodeScoutError(
            f"The SGLang servers take {span}, which leaves the trainer none. "
            "Raise engine.first_gpu, or widen CUDA_VISIBLE_DEVICES."
        )
    return free


def _join_hosts(coordinator: str, has_own_cache: bool) -> None:
    import jax

    try:
        count = int(os.environ["JAX_NUM_PROCESSES"])
        index = int(os.environ["JAX_PROCESS_ID"])
    except (KeyError, ValueError) as error:
        raise CodeScoutError(
            "JAX_COORDINATOR_ADDRESS needs numbers in JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        ) from error
    if count <= 1:
        return
    jax.config.update("jax_enable_preemption_service", False)  # On SIGTERM, we save and exit.
    # Elsewhere JAX must listen on every interface: a host's own name often resolves to loopback.
    bind = coordinator if coordinator.startswith(("127.", "localhost:")) else None
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=bind,
    )
    # A host that loads a program and one that compiles it can wait for each other for ever. Only
    # the first host writes the cache, so all must share its folder. On CPUs even then keys differ.
    if not has_own_cache or jax.default_backend() == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)
        if has_own_cache:
            logger.warning(
                "JAX_COMPILATION_CACHE_DIR is not used: several CPU hosts can't share a cache."
            )

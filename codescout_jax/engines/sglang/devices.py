"""Check that the GPUs of the trainer's own servers exist."""

import shutil
import subprocess

from codescout_jax.config.engine import EngineSettings
from codescout_jax.errors import CodeScoutError


def check_gpus(settings: EngineSettings) -> None:
    """Refuse settings that give the servers a GPU that this machine lacks."""
    wanted = settings.server_gpus
    if not wanted:
        return
    present = _count_gpus()
    if wanted[-1] >= present:
        raise CodeScoutError(
            f"The SGLang servers are to take GPUs {wanted[0]} to {wanted[-1]}, "
            f"but nvidia-smi finds {present} here. Change engine.first_gpu and engine.servers, "
            "attach to servers with engine.urls, or set engine.kind=jax."
        )


def _count_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    command = ["nvidia-smi", "--list-gpus"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())

"""The compilers with which SGLang builds its GPU kernels while it runs."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from codescout_jax.errors import CodeScoutError

_KERNEL = "#include <cuda_bf16.h>\n__global__ void nothing() {}\n"
_SECONDS = 120


def cuda_home(python: Path) -> Path:
    """The toolkit that install_sglang.sh put beside this interpreter, or else SGLang's choice."""
    own = python.parents[1] / "cuda"
    if own.is_dir():
        return own
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if named:
        return Path(named)
    nvcc = shutil.which("nvcc")
    return Path(nvcc).parents[1] if nvcc else Path("/usr/local/cuda")


def check_compilers(python: Path) -> str:
    """Build and link a kernel as SGLang would, and say with what.

    Without this, a server would die minutes after its start, or at its first top-k request.
    """
    cure = "Run launch/install_sglang.sh, which installs it."
    host_compiler = shutil.which(os.environ.get("CXX", "g++"))
    if not host_compiler:
        raise CodeScoutError(f"SGLang compiles kernels as it runs, and g++ is missing. {cure}")
    home = cuda_home(python)
    nvcc = home / "bin" / "nvcc"
    if not os.access(nvcc, os.X_OK):
        raise CodeScoutError(f"SGLang compiles kernels as it runs, and {nvcc} is missing. {cure}")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(_KERNEL)
        libraries = [f"-L{home}/lib64", f"-L{home}/lib64/stubs", "-lcudart", "-lcuda"]
        _run([str(nvcc), "-c", "-Xcompiler=-fPIC", "kernel.cu", "-o", "kernel.o"], folder)
        _run([host_compiler, "-shared", "kernel.o", *libraries, "-o", "kernel.so"], folder)
        release = re.search(r"release [\d.]+", _run([str(nvcc), "--version"], folder))
    version = release[0] if release else "unknown release"
    return f"{nvcc} ({version}) and {host_compiler} build a kernel"


def _run(command: list[str], folder: str) -> str:
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise CodeScoutError(f"{command[0]} did not end in {_SECONDS} s.") from error
    if not done.returncode:
        return done.stdout
    reason = " ".join(done.stderr.split())[:300]
    cure = "Install a g++ that this nvcc supports, or run launch/install_sglang.sh."
    if re.search(r"-lcuda\b", reason):
        cure = "Install NVIDIA's driver, then run launch/install_sglang.sh again."
    raise CodeScoutError(
        f"SGLang compiles kernels as it runs, and that fails here: {reason}\n{cure}"
    )

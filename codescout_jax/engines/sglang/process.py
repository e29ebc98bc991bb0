"""Starting and ending one server process."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.model import LoraSettings
from codescout_jax.engines.sglang.adapters import lora_flags
from codescout_jax.engines.sglang.client import KEY_VARIABLE
from codescout_jax.engines.sglang.compilers import cuda_home
from codescout_jax.engines.sglang.watchdog import Watchdog
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import HYBRID

CONTEXT_MARGIN = 8
"""SGLang keeps up to this many tokens of its context for itself."""

_CPU_FLAGS = (
    "--attention-backend=torch_native",
    "--sampling-backend=pytorch",
    "--lora-backend=torch_native",
    "--disable-overlap-schedule",
    "--sleep-on-idle",
)


def find_python(settings: EngineSettings) -> Path:
    """An interpreter that has SGLang.

    Links are not followed, since that would leave its virtual environment.
    """
    if settings.python:
        found = shutil.which(Path(settings.python).expanduser())
        if found:
            return Path(found).absolute()
        raise CodeScoutError(
            f"engine.python is '{settings.python}', which is not a program. "
            "Name SGLang's interpreter."
        )
    for folder in (Path.cwd(), Path(__file__).parents[3]):
        python = folder / ".venv-sglang" / "bin" / "python"
        if python.exists():
            return python
    if importlib.util.find_spec("sglang"):
        return Path(sys.executable)
    raise CodeScoutError(
        "SGLang is not installed. Run launch/install_sglang.sh, "
        "or set engine.python to an interpreter that has it."
    )


@dataclass(frozen=True)
class Launch:
    """What all of a run's servers are started with."""

    settings: EngineSettings
    python: Path
    weights: tuple[Path, ...]
    """The model's safetensors files."""
    config: dict[str, Any]
    """Replaces the weights' own config.json. No update reads it again, so this fixes RoPE."""
    context: int
    dtype: str
    log_dir: Path
    key: str = field(repr=False)
    lora: LoraSettings | None = None
    other_files: tuple[Path, ...] = ()
    """What a server reads for a model with a vision tower, though it is sent only ids."""

    def command(self, model: Path, port: int) -> list[str]:
        """The command line of a server for the model in this folder."""
        defaults = ["--skip-tokenizer-init", "--grammar-backend=none", "--log-level-http=warning"]
        if self.settings.device == "cpu":
            defaults += [*_CPU_FLAGS, f"--max-total-tokens={8 * (self.context + CONTEXT_MARGIN)}"]
        if self.lora:
            defaults += [*lora_flags(self.lora), "--max-loras-per-batch=2"]  # Ours, and none.
        if self.settings.replay_routing:
            defaults.append("--enable-return-routed-experts")
        # The last flag wins, so the user's override the defaults, and never those that follow.
        return [
            str(self.python),
            "-m",
            "sglang.launch_server",
            *defaults,
            *self.settings.server_args,
            f"--model-path={model}",
            "--host=127.0.0.1",
            f"--port={port}",
            f"--device={self.settings.device}",
            f"--dtype={self.dtype}",
            f"--tp-size={self.settings.tensor_parallel}",
            f"--context-length={self.context + CONTEXT_MARGIN}",
        ]

    def environment(self, index: int, scratch: Path) -> dict[str, str]:
        """The variables of server number `index`, which give it its GPUs and its key."""
        width = self.settings.tensor_parallel
        gpus = self.settings.server_gpus[index * width : (index + 1) * width]
        for_device = {"CUDA_HOME": str(cuda_home(self.python))}
        if self.settings.device == "cpu":
            for_device = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
            if self.config.get("model_type") in HYBRID:
                for_device |= {"TRITON_INTERPRET": "1", "SGLANG_MAMBA_CONV_DTYPE": self.dtype}
        unwanted = (
            "SGLANG_RETURN_ORIGINAL_LOGPROB",  # It takes log-probabilities before the temperature.
            "PYTHONDONTWRITEBYTECODE",  # It makes each start compile torch.
            "CODESCOUT_PROXY_KEY",
        )
        return {
            **{name: value for name, value in os.environ.items() if name not in unwanted},
            **for_device,
            # Not a flag, since other users can read those, and SGLang logs them.
            KEY_VARIABLE: self.key,
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # As nvidia-smi numbers them.
            # Its kernel builds need the programs of its own environment.
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "TMPDIR": str(scratch),
            # Only the margin is past the model's limit.
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            # The rest keeps it on loopback. By default it opens a socket to a public address to
            # learn its own.
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "no_proxy": "127.0.0.1",
        }


class ServerProcess:
    """A server that the trainer started.

    It and all that it forks are in a watchdog's process group, so none outlives the trainer.
    """

    def __init__(self, launch: Launch, index: int) -> None:
        scratch = Path(tempfile.mkdtemp(prefix="codescout-"))
        self._watchdog = Watchdog(scratch)
        self.log = launch.log_dir / f"sglang-{index}.log"
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            port = placeholder.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        try:
            launch.log_dir.mkdir(parents=True, exist_ok=True)
            with self.log.open("ab") as log:
                self._process = subprocess.Popen(
                    launch.command(_link_model(launch, scratch / "model"), port),
                    env=launch.environment(index, scratch),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=self._watchdog.group,
                )
        except OSError as error:
            self._watchdog.release()
            raise CodeScoutError(
                f"Can't start an SGLang server with {launch.python}: {error}."
            ) from error
        self.pid = self._process.pid
        self._scratch = scratch

    def exit_report(self) -> str | None:
        """How it ended, with the last lines of its log. None while it runs."""
        status = self._process.poll()
        if status is None:
            return None
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 4096))
            last_lines = log.read().decode(errors="replace").strip().splitlines()[-8:]
        quoted = "".join(f"\n  {line[:300]}" for line in last_lines)
        return f"The SGLang server at {self.url} {ending}. {self.log} ends:{quoted}"

    def kill(self) -> None:
        """With SIGKILL: a server has nothing to save, and one that hangs would not exit."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._watchdog.group, signal.SIGKILL)
        self._process.wait()
        self._watchdog.release()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _link_model(launch: Launch, folder: Path) -> Path:
    """A folder with the model's own shards alone, since SGLang may load any that it finds."""
    folder.mkdir()
    for number, file in enumerate(launch.weights, 1):
        name = f"model-{number:05}-of-{len(launch.weights):05}.safetensors"
        (folder / name).symlink_to(file.resolve())
    for file in launch.other_files:
        (folder / file.name).symlink_to(file.resolve())
    (folder / "config.json").write_text(json.dumps(launch.config))
    return folder

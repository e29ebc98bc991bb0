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
from codescout_jax.engines.sglang.client import KEY_VARIABLE
from codescout_jax.engines.sglang.watchdog import Watchdog
from codescout_jax.errors import CodeScoutError

CONTEXT_MARGIN = 8
"""SGLang keeps up to this many tokens of its context for itself."""

_CPU_FLAGS = (
    "--attention-backend=torch_native",
    "--sampling-backend=pytorch",
    "--disable-overlap-schedule",
    "--sleep-on-idle",
)


def find_python(settings: EngineSettings) -> Path:
    """An interpreter that has SGLang. Links are not followed, since that would leave its virtual environment."""
    if settings.python:
        if found := shutil.which(Path(settings.python).expanduser()):
            return Path(found).absolute()
        raise CodeScoutError(
            f"engine.python is '{settings.python}', which is not a program. Name SGLang's interpreter."
        )
    for folder in (Path.cwd(), Path(__file__).parents[3]):
        if (python := folder / ".venv-sglang" / "bin" / "python").exists():
            return python
    if importlib.util.find_spec("sglang"):
        return Path(sys.executable)
    raise CodeScoutError(
        "SGLang is not installed. Run launch/install_sglang.sh, or set engine.python to an interpreter that has it."
    )


@dataclass(frozen=True)
class Launch:
    """What all of a run's servers are started with."""

    settings: EngineSettings
    python: Path
    weights: Path
    config: dict[str, Any]
    """Stands in for the config.json beside the weights. An update never reads it again, so RoPE is settled here."""
    context: int
    dtype: str
    log_dir: Path
    key: str = field(repr=False)

    def command(self, model: Path, port: int) -> list[str]:
        on_cpu = self.settings.device == "cpu"
        return [
            str(self.python),
            *("-m", "sglang.launch_server", "--skip-tokenizer-init", "--grammar-backend=none"),
            "--log-level-http=warning",
            *(
                (*_CPU_FLAGS, f"--max-total-tokens={8 * (self.context + CONTEXT_MARGIN)}")
                if on_cpu
                else ()
            ),
            *self.settings.server_args,  # The last flag wins: these override those above, and never those below.
            f"--model-path={model}",
            "--host=127.0.0.1",
            f"--port={port}",
            f"--device={self.settings.device}",
            f"--dtype={self.dtype}",
            f"--tp-size={self.settings.tensor_parallel}",
            f"--context-length={self.context + CONTEXT_MARGIN}",
        ]

    def environment(self, index: int, scratch: Path) -> dict[str, str]:
        width = self.settings.tensor_parallel
        gpus = self.settings.server_gpus[index * width : (index + 1) * width]
        on_cpu = (
            {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
            if self.settings.device == "cpu"
            else {}
        )
        # The first would take log-probabilities before the temperature; the second makes each start compile torch.
        unwanted = (
            "SGLANG_RETURN_ORIGINAL_LOGPROB",
            "PYTHONDONTWRITEBYTECODE",
            "CODESCOUT_PROXY_KEY",
        )
        return {
            **{name: value for name, value in os.environ.items() if name not in unwanted},
            **on_cpu,
            KEY_VARIABLE: self.key,  # Never a flag: other users can read those, and SGLang logs them.
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # As nvidia-smi numbers them.
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",  # For its kernel builds.
            "TMPDIR": str(scratch),
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # Only the margin is past the model's limit.
            # The rest keeps it on loopback. By default it opens a socket to a public address to learn its own.
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "no_proxy": "127.0.0.1",
        }


class ServerProcess:
    """The server and all that it forks live in a watchdog's process group, so none of them outlives the trainer."""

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

    def epitaph(self) -> str | None:
        """How it ended, or None while it runs."""
        if (status := self._process.poll()) is None:
            return None
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 4096))
            last_lines = log.read().decode(errors="replace").strip().splitlines()[-8:]
        quoted = "".join(f"\n  {line[:300]}" for line in last_lines)
        return f"The SGLang server at {self.url} {ending}. {self.log} ends:{quoted}"

    def kill(self) -> None:
        """A server holds nothing that is worth a graceful exit, and one that hangs would not make it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._watchdog.group, signal.SIGKILL)
        self._process.wait()
        self._watchdog.release()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _link_model(launch: Launch, folder: Path) -> Path:
    folder.mkdir()
    for file in launch.weights.glob("*.safetensors*"):
        (folder / file.name).symlink_to(file.resolve())
    (folder / "config.json").write_text(json.dumps(launch.config))
    return folder

"""`codescout doctor`: can this machine train?"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

import click
from rich.text import Text

from codescout_jax.console import format_table
from codescout_jax.errors import CodeScoutError
from sandboxes.errors import SandboxError

if TYPE_CHECKING:
    from codescout_jax.config.root import Config

Check = Callable[[], str]
"""Says what it found, or raises CodeScoutError with the cause and the cure."""

_LIST_DEVICES = """
import jax
devices = jax.devices()
print(jax.__version__, len(devices), devices[0].platform, devices[0].device_kind)
"""


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    name: str
    ok: bool
    detail: str


@click.command("doctor")
@click.option(
    "--config",
    "name",
    metavar="NAME_OR_FILE",
    help="Check its sandbox, and the servers and memory that it needs.",
)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(name: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Check programs, the sandbox, devices and servers."""
    if overrides and not name:
        raise click.UsageError("KEY=VALUE overrides need --config.")
    from codescout_jax.config.load import load_config

    config = load_config(name, overrides) if name else None
    checks = _checks(config) + (_engine_checks(config) if config else [])
    findings = [_examine(*named) for named in checks]
    if as_json:
        click.echo(json.dumps([asdict(finding) for finding in findings]))
    else:
        click.echo(_table(findings))
    failed = [finding.name for finding in findings if not finding.ok]
    if failed:
        raise click.ClickException(f"These checks failed: {', '.join(failed)}.")


def _table(findings: list[Finding]) -> str:
    rows: list[list[str | Text]] = [["Check", "Result", "Detail"]]
    for finding in findings:
        verdict = Text("ok", "green") if finding.ok else Text("FAILED", "bold red")
        rows.append([finding.name, verdict, finding.detail])
    return format_table(rows, wrap=True)


def _checks(config: "Config | None") -> list[tuple[str, Check]]:
    return [
        *((name, partial(_program, name)) for name in ("git", "rg")),
        ("sandbox", partial(_sandbox, config)),
        ("devices", _devices),
    ]


def _engine_checks(config: "Config") -> list[tuple[str, Check]]:
    from codescout_jax.engines.sglang.checks import sglang_checks

    if config.engine.kind != "sglang" or not config.plays_episodes:
        return []
    trains = bool(config.steps or config.sft)
    context = config.rollout.context
    return sglang_checks(config.engine, config.model, context=context, training=trains)


def _examine(name: str, check: Check) -> Finding:
    try:
        return Finding(name, True, check())
    except (CodeScoutError, SandboxError) as error:
        return Finding(name, False, str(error))


def _program(name: str) -> str:
    from sandboxes.programs import find_program

    path = find_program(name)
    printed = _output([str(path), "--version"], cure=f"Install {name} again.")
    version = printed.partition("\n")[0]
    return f"{version} ({path})"


def _sandbox(config: "Config | None") -> str:
    from codescout_jax.config.data import RepoSettings
    from codescout_jax.config.sandbox import SandboxSettings
    from codescout_jax.envs.workspace import Workspaces

    settings = config.sandbox if config else SandboxSettings(isolation="auto")
    workspaces = Workspaces(RepoSettings(), settings)
    workspaces.check()
    return f"{workspaces.isolation}: starts, and rg works in it"


def _devices() -> str:
    # In another process: a broken driver can abort it, and it lets go of the devices when it ends.
    listing = _output(
        [sys.executable, "-c", _LIST_DEVICES],
        cure="Check JAX_PLATFORMS, the driver and JAX's install.",
    )
    version, count, platform, kind = listing.splitlines()[-1].split(maxsplit=3)
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    chose_cpu = hides_gpus or os.environ.get("JAX_PLATFORMS") == "cpu"
    if platform == "cpu" and not chose_cpu and _has_nvidia_gpu():
        raise CodeScoutError(
            "This machine has an NVIDIA GPU, but JAX sees only the CPU. "
            "Install the `cuda` extra, or set JAX_PLATFORMS=cpu to train on the CPU."
        )
    return f"{count} × {kind} (JAX {version})"


def _has_nvidia_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    if program is None:
        return False
    return subprocess.run([program, "-L"], capture_output=True).stdout.startswith(b"GPU ")


def _output(arguments: list[str], cure: str) -> str:
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # A run may be using the GPU.
    try:
        done = subprocess.run(
            arguments, capture_output=True, text=True, errors="replace", env=env, timeout=120
        )
    except subprocess.TimeoutExpired as error:
        raise CodeScoutError(f"No answer in {error.timeout:g} s. {cure}") from error
    except OSError as error:
        raise CodeScoutError(f"{error}. {cure}") from error
    if done.returncode:
        raise CodeScoutError(f"{_cause(done)}. {cure}")
    return done.stdout.strip()


def _cause(failed: subprocess.CompletedProcess[str]) -> str:
    """The last line that names an error; or else the last line, or the exit code."""
    errors = [line for line in failed.stderr.splitlines() if "Error" in line]
    lines = errors or failed.stderr.strip().splitlines()
    return lines[-1] if lines else f"It exited with {failed.returncode}"

"""What a Harbor task's folder asks for, and what of that we can't give."""

import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from codescout_jax.envs.harbor.machines import Machine, UnplayableError, describe_machine
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.harbor import DIGEST, FOLDER, folder_digest, read_text
from codescout_jax.tasks.read import explain
from codescout_jax.tasks.task import Task

_FETCHES = re.compile(
    r"^[^#\n]*?\b(apt(?:-get)? +(?:-\S+ +)*(?:update|install)|apk add|(?:dnf|yum) install"
    r"|(?:curl|wget|git clone) [^\n]*?https?://(?!localhost|127\.|0\.0\.0\.0)"
    r"|(?:pip3?|npm|conda) install(?![^\n]*--(?:no-index|no-deps|offline))|uvx|uv add)",
    re.MULTILINE,
)
_REFERENCE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)


class _Environment(BaseModel):
    docker_image: str | None = None
    build_timeout_sec: PositiveFloat = 600
    workdir: str | None = None
    env: dict[str, str] = {}
    memory_mb: int | None = None
    os: str = "linux"
    gpus: int | None = None
    tpu: Any = None
    healthcheck: Any = None
    mcp_servers: list[Any] = []
    skills_dir: str | None = None


class _Role(BaseModel):
    env: dict[str, str] = {}
    user: str | int | None = None
    timeout_sec: PositiveFloat | None = None


class _Verifier(_Role):
    environment_mode: Literal["shared", "separate"] | None = None
    environment: _Environment | None = None
    collect: list[Any] = []


class Artifact(BaseModel):
    """A path that a separate verifier gets from the agent's machine."""

    source: str
    exclude: list[str] = []


class _TaskFile(BaseModel):
    environment: _Environment = Field(default_factory=_Environment)
    agent: _Role = Field(default_factory=_Role)
    solution: _Role = Field(default_factory=_Role)
    verifier: _Verifier = Field(default_factory=_Verifier)
    artifacts: list[str | Artifact] = []
    steps: list[Any] = []


@dataclass(frozen=True)
class Script:
    """A task's test.sh or solve.sh."""

    folder: Path
    variables: dict[str, str]
    seconds: float


@dataclass(frozen=True)
class Definition:
    """A task that we can play."""

    machine: Machine
    tests: Script
    solution: Script | None
    verifier: Machine | None
    """Where the tests run, if not in the agent's own machine."""
    artifacts: tuple[Artifact, ...]
    has_tests_built_in: bool


def read_definition(task: Task, *, can_build: bool, has_images: bool) -> Definition:
    """Raises UnplayableError for a task that needs what we can't give, or is malformed."""
    folder = _folder_of(task)
    settings = _read_settings(folder)
    _refuse_unsupported(folder, settings)
    verifier = settings.verifier

    def machine(context: Path, environment: _Environment) -> Machine:
        described = describe_machine(
            context, environment.docker_image, can_build=can_build, has_images=has_images
        )
        return replace(
            described,
            workdir=environment.workdir or described.workdir,
            variables=described.variables | _resolved(environment.env),
            memory_bytes=(environment.memory_mb or 0) * 2**20,
            build_seconds=environment.build_timeout_sec,
        )

    own = verifier.environment
    is_separate = (verifier.environment_mode or ("separate" if own else "shared")) == "separate"
    has_own_image = bool(own and own.docker_image)
    is_built_in = is_separate and (has_own_image or (folder / "tests/Dockerfile").is_file())
    apart = None
    if is_built_in:
        inherited = settings.environment.model_copy(update={"docker_image": None})
        apart = machine(folder / "tests", own or inherited)
    elif is_separate:
        image = {"docker_image": settings.environment.docker_image}
        apart = machine(
            folder / "environment", (own or settings.environment).model_copy(update=image)
        )
    if not is_built_in or (folder / "tests/test.sh").exists():
        _check_script(folder / "tests/test.sh")

    solution = None
    if (folder / "solution/solve.sh").is_file():
        variables = _resolved(settings.solution.env)
        solution = Script(folder / "solution", variables, settings.agent.timeout_sec or 600)
    listed = (Artifact(source=own) if isinstance(own, str) else own for own in settings.artifacts)
    return Definition(
        machine=machine(folder / "environment", settings.environment),
        tests=Script(folder / "tests", _resolved(verifier.env), verifier.timeout_sec or 600),
        solution=solution,
        verifier=apart,
        artifacts=(Artifact(source="/logs/artifacts"), *listed),
        has_tests_built_in=is_built_in,
    )


def _folder_of(task: Task) -> Path:
    if not task.row.get(FOLDER):
        raise CodeScoutError(
            f"{task.instance_id} is not a Harbor task. With env.kind=harbor, data.train and "
            "data.validation name folders that hold task.toml files."
        )
    folder = Path(task.row[FOLDER])
    if not folder.is_dir():
        raise UnplayableError("its folder is missing", str(folder))
    if task.row.get(DIGEST) not in (None, folder_digest(folder)):
        raise UnplayableError("its folder has changed since its row was made", str(folder))
    return folder


def _read_settings(folder: Path) -> _TaskFile:
    try:
        return _TaskFile.model_validate(tomllib.loads(read_text(folder / "task.toml")))
    except (tomllib.TOMLDecodeError, CodeScoutError) as error:
        raise UnplayableError("its task.toml can't be read", str(error)) from error
    except ValidationError as error:
        raise UnplayableError("its task.toml can't be read", explain(error)) from error


def _refuse_unsupported(folder: Path, settings: _TaskFile) -> None:
    environment = settings.environment
    users = {settings.agent.user, settings.verifier.user}
    wanted = {
        "several steps": settings.steps,
        "several containers": any(folder.glob("*/docker-compose.y*ml")),
        "another system than Linux": environment.os.lower() != "linux",
        "an accelerator": environment.gpus or environment.tpu,
        "MCP servers": environment.mcp_servers,
        "skills": environment.skills_dir,
        "a health check": environment.healthcheck,
        "commands that collect artifacts": settings.verifier.collect,
        "a user of its own": users - {None, "root", 0, "0"},
        "an earlier conversation": (folder / "trajectory.json").exists(),
    }
    for what, is_wanted in wanted.items():
        if is_wanted:
            raise UnplayableError(f"it needs {what}")


def _check_script(path: Path) -> None:
    if not path.is_file():
        raise UnplayableError("it has no tests/test.sh")
    text = path.read_bytes().decode(errors="replace")
    if "\r\n" in text:
        raise UnplayableError("its test.sh has Windows line ends", "bash can't run it")
    fetch = _FETCHES.search(text)
    if fetch:
        raise UnplayableError("it needs a network", f"test.sh runs `{fetch[1]}`")


def _resolved(variables: dict[str, str]) -> dict[str, str]:
    """`${NAME}` asks for a variable of the host's. It may be a secret, so none is passed in."""
    resolved = {}
    for name, value in variables.items():
        reference = _REFERENCE.fullmatch(value)
        if reference and reference[2] is None:
            raise UnplayableError("it needs a variable of the host's", reference[1])
        resolved[name] = reference[2] if reference else value
    return resolved

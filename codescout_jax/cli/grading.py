"""The options of every command that runs a repository's tests."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from codescout_jax.envs.repair.grading import Grader

F = TypeVar("F", bound=Callable[..., Any])

IMAGES = click.option(
    "--images",
    metavar="PATTERN",
    help="Where skopeo finds a task's image_name, or `none` to ignore it.  "
    "[default: docker://{image}]",
)
_OPTIONS = (
    click.option(
        "--python",
        type=click.Path(dir_okay=False, path_type=Path),
        help="The interpreter whose environment runs the tests of tasks with no image. "
        "By default, this one.",
    ),
    click.option(
        "--test-seconds",
        type=click.FloatRange(min=0, max=10**6, min_open=True),
        default=120,
        show_default=True,
        help="The time for one run of a task's tests, beside 0.05 s for each test.",
    ),
    click.option("--test-network", is_flag=True, help="Let the tests use this machine's network."),
    click.option(
        "--workers", type=click.IntRange(min=1), help="Test runs at once. By default, one a core."
    ),
    click.option(
        "--sandbox",
        "limits",
        multiple=True,
        metavar="KEY=VALUE",
        help="A setting of a config's sandbox section, such as memory_mb=8192.",
    ),
)


def grading_options(command: F) -> F:
    """Add the options whose values `make_grader` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def make_grader(
    repos: str | None,
    python: Path | None,
    test_seconds: float,
    workers: int | None,
    limits: tuple[str, ...],
    images: str | None = None,
    test_network: bool = False,
) -> "Grader":
    """A grader from the command line's values. `limits` are those of `--sandbox`."""
    from pydantic import ValidationError

    from codescout_jax.config.data import RepoSettings
    from codescout_jax.config.env import RepairSettings
    from codescout_jax.config.sandbox import SandboxSettings
    from codescout_jax.envs.repair.grading import Grader
    from codescout_jax.envs.workspace import Workspaces

    values: dict[str, Any] = {"python": python, "isolation": "auto"}
    if images:
        values["images"] = None if images == "none" else images
    for limit in limits:
        key, _, value = limit.partition("=")
        values[key] = value
    try:
        sandbox = SandboxSettings.model_validate(values)
        settings = RepairSettings(test_seconds=test_seconds, test_network=test_network)
    except ValidationError as error:
        problem = error.errors()[0]
        raise click.UsageError(": ".join([*map(str, problem["loc"]), problem["msg"]])) from error
    repo_settings = RepoSettings(source=repos) if repos else RepoSettings()
    return Grader(Workspaces(repo_settings, sandbox), settings, workers)

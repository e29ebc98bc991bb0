"""The entry point. A command is imported on use, and imports heavy libraries only when it runs."""

import errno
import importlib
import logging

import click

from codescout_jax import console
from codescout_jax.errors import CodeScoutError
from sandboxes.errors import SandboxError

COMMANDS = (
    "train",
    "sweep",
    "eval",
    "locate",
    "serve",
    "score",
    "tasks",
    "sandbox",
    "inspect",
    "export",
    "report",
    "plan",
    "bench",
    "doctor",
)


class _LazyGroup(click.Group):
    """Imports a command when it is named, and turns expected errors into short messages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"codescout_jax.cli.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (CodeScoutError, SandboxError) as error:
            raise click.ClickException(console.printable(str(error))) from error
        except OSError as error:
            if error.errno in (None, errno.EPIPE):  # click ends quietly on a closed pipe.
                raise
            place = error.filename or "The system reports"
            raise click.ClickException(f"{place}: {error.strerror}") from error
        except RuntimeError as error:  # JAX's own class can't be named without importing JAX.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise click.ClickException(
                f"A device ran out of memory: {str(error).splitlines()[0]} "
                "For training, `codescout plan` shows what to change. "
                "For the built-in engine, lower engine.cache_tokens."
            ) from error


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="codescout-jax")
def main() -> None:
    """Train, evaluate and use agents that work in code repositories."""
    handler = console.log_handler()
    for package in console.PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers = [handler]
        logger.propagate = False

"""Run a user's agent or grader: no shell, a deadline, and no process left behind."""

import asyncio
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from codescout_jax.errors import CodeScoutError, InfrastructureError

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_TAIL_BYTES = 2000


@dataclass(frozen=True)
class Finished:
    """A command that has exited: its status, and the files that hold what it printed."""

    status: int
    output: Path
    errors: Path


def located(command: Sequence[str], setting: str) -> list[str]:
    """The command, made to work from any folder.

    Its program and its `./` arguments are found from the current one. Errors name `setting`.
    """
    program = shutil.which(command[0])
    if not program:
        raise CodeScoutError(
            f"{setting} starts with {command[0]!r}, which is no program. "
            "Write a list, such as [python, ./agent.py]."
        )
    arguments = [
        str(Path.cwd() / argument) if argument.startswith("./") else argument
        for argument in command[1:]
    ]
    return [str(Path(program).absolute()), *arguments]


async def run_command(
    name: str,
    command: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    given: Path,
    seconds: float,
) -> Finished:
    """Run `command` in `folder` for at most `seconds`.

    The file `given` is its standard input, and its output goes beside that file.
    """
    output = given.with_name(f"{name}.out")
    errors = given.with_name(f"{name}.err")
    # When our end of this pipe closes, the supervisor ends all that the command started.
    lifeline, held = os.pipe()
    with os.fdopen(held, "wb") as holder, os.fdopen(lifeline, "rb"):
        with given.open("rb") as stdin, output.open("wb") as stdout, errors.open("wb") as stderr:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", str(_SUPERVISOR), str(lifeline), *command),
                cwd=folder,
                env=environment,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[lifeline],
                # Ctrl-C must reach only the trainer, which then ends the command in good order.
                start_new_session=True,
            )
        try:
            status = await asyncio.wait_for(process.wait(), seconds)
            return Finished(status, output, errors)
        except TimeoutError as error:
            raise InfrastructureError(f"The {name} outlasted its {seconds:g} s.") from error
        finally:
            holder.close()
            await process.wait()


def tail(path: Path) -> str:
    """The end of a file, short enough to quote in a message."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").strip()

"""The agent's terminal, in our own short form or as CodeScout's released models know it."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Self

from pydantic import BaseModel, NonNegativeFloat

from codescout_jax.envs.tools import InvalidCallError, run_command, run_counted
from sandboxes.shell import Shell


class Command(BaseModel):
    """The arguments of `terminal`."""

    command: str


class OpenHandsCommand(Command):
    """Adds the OpenHands SDK's arguments. The sandbox's time limit holds, whatever `timeout` is."""

    is_input: bool = False
    timeout: NonNegativeFloat | None = None
    reset: bool = False


class Terminal:
    """One shell at a time, open inside `async with`. It shows bare output, to save tokens."""

    arguments: type[Command] = Command
    shell: Shell

    def __init__(self, open_shell: Callable[[], AbstractAsyncContextManager[Shell]]) -> None:
        self._open_shell = open_shell
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        self.shell = await self._stack.enter_async_context(self._open_shell())
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._stack.__aexit__(*error)  # type: ignore[arg-type]

    async def run(self, call: Command, counts: dict[str, float]) -> str:
        """What the agent reads. Raises InvalidCallError for a call that makes no sense."""
        return await run_command(self.shell, call.command, counts)


class OpenHandsTerminal(Terminal):
    """Ends each output with the status lines that the OpenHands SDK's terminal prints."""

    arguments = OpenHandsCommand

    async def run(self, call: Command, counts: dict[str, float]) -> str:
        """As `Terminal.run`. With `reset`, a new shell is opened first."""
        assert isinstance(call, OpenHandsCommand)
        if call.reset:
            await self._stack.aclose()
            await self.__aenter__()
        if call.is_input or not (call.command.strip() or call.reset):
            raise InvalidCallError(
                "No command is running, so there is nothing to wait for or type into."
            )
        result = await run_counted(self.shell, call.command, counts)
        if result.exit_code is None:
            return result.render()
        status = await self.shell.run("pwd; command -v python")
        folder, _, interpreter = status.output.strip().partition("\n")
        lines = [
            result.output.rstrip(),
            result.note and f"[{result.note}]",
            f"[The command completed with exit code {result.exit_code}.]",
            f"[Current working directory: {folder}]",
            interpreter and f"[Python interpreter: {interpreter}]",
            f"[Command finished with exit code {result.exit_code}]",
        ]
        return "\n".join(filter(None, lines))

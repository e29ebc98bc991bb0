"""A model's tool calls: checked, run, counted, and answered in words that it can act on."""

import re
from collections.abc import Mapping

from pydantic import BaseModel, ValidationError

from codescout_jax.chat.messages import Message, ToolCall
from codescout_jax.tasks.read import explain
from sandboxes.protocol import CommandResult
from sandboxes.shell import Shell

TOOL_COUNTERS = ("tools/calls", "tools/invalid", "tools/not_found", "tools/timeout")
_NOT_FOUND_EXIT = 127
_NOT_FOUND_LINE = re.compile(r"^(bash|environment): line \d+: .+: command not found$", re.MULTILINE)


class InvalidCallError(Exception):
    """A mistake of the agent's. The message is for the agent."""


def parse_call(call: ToolCall, tools: Mapping[str, type[BaseModel]]) -> BaseModel:
    """The call's arguments, as an instance of its tool's class."""
    if call.error:
        raise InvalidCallError(call.error)
    if call.name not in tools:
        raise InvalidCallError(
            f"There is no tool named {call.name[:60]!r}. The tools are {', '.join(tools)}."
        )
    try:
        return tools[call.name].model_validate(call.arguments)
    except ValidationError as error:
        raise InvalidCallError(f"Bad arguments for {call.name}: {explain(error)}") from error


async def run_command(shell: Shell, command: str, counts: dict[str, float]) -> str:
    """As `run_counted`, but gives the text that the agent reads."""
    result = await run_counted(shell, command, counts)
    return result.render()


async def run_counted(shell: Shell, command: str, counts: dict[str, float]) -> CommandResult:
    """Run a command. A missing program or a timeout is added to `counts`."""
    result = await shell.run(command)
    counts["tools/not_found"] += _lacked_a_program(result)
    counts["tools/timeout"] += result.timed_out
    return result


def _lacked_a_program(result: CommandResult) -> bool:
    """`rg x | head` exits with 0 when there is no `rg`, and only bash's complaint shows it."""
    return result.exit_code == _NOT_FOUND_EXIT or bool(_NOT_FOUND_LINE.search(result.output))


def tool_message(content: str) -> Message:
    """A tool's output, as a message of the conversation."""
    return {"role": "tool", "content": content}

"""Tool calls as a model writes them: checked, run, counted, and answered in words that it can act on."""

from collections.abc import Mapping

from pydantic import BaseModel, ValidationError

from codescout_jax.chat.messages import Message, ToolCall
from codescout_jax.tasks.read import explain

TOOL_COUNTERS = ("tools/calls", "tools/invalid", "tools/not_found", "tools/timeout")
COMMAND_NOT_FOUND = 127


class InvalidCallError(Exception):
    """A mistake of the agent's. The message is for the agent."""


def parse_call(call: ToolCall, tools: Mapping[str, type[BaseModel]]) -> BaseModel:
    """The call's arguments, as an instance of its tool's class."""
    if call.error:
        raise InvalidCallError(call.error)
    if call.name not in tools:
        raise InvalidCallError(f"There is no tool named {call.name[:60]!r}. The tools are {', '.join(tools)}.")
    try:
        return tools[call.name].model_validate(call.arguments)
    except ValidationError as error:
        raise InvalidCallError(f"Bad arguments for {call.name}: {explain(error)}") from error


def tool_message(content: str) -> Message:
    return {"role": "tool", "content": content}

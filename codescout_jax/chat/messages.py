"""Messages and tool calls, in OpenAI's shapes."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
"""`role` and `content`. An assistant's may have `reasoning_content` and `tool_calls`.

A call's arguments are an object, not JSON text. In SFT, a turn with `train: False` is context only.
"""

Tool = dict[str, Any]
"""`{"type": "function", "function": {"name", "description", "parameters"}}`."""


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote, or tried to write."""

    name: str
    arguments: dict[str, Any]
    error: str | None = None
    """Why the call could not be read, worded for the agent. `name` may then be empty."""


@dataclass(frozen=True)
class Reply:
    """One assistant turn, parsed."""

    content: str = ""
    """The text before the first tool call."""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str | None = None
    trailing: str = ""
    """Any text after the first tool call that is not itself a call, stripped."""

    def message(self) -> Message:
        """This turn as it goes into a conversation's history."""
        message: Message = {
            "role": "assistant",
            "content": "\n".join(filter(None, (self.content, self.trailing))),
        }
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

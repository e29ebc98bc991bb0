"""A scripted agent for warm starts. It sees only the conversation."""

from codescout_jax.chat.messages import Message, Reply, ToolCall

_UNDO_MISSPELLING = "sed -i '/return.*[^_]_$/s/_$//' $(rg -l _$)"


def scripted_repair(messages: list[Message]) -> Reply:
    """Take the stray underscore off a returned name, then stop.

    That mends the NameError bugs of `codescout tasks inject`, and nothing else. It teaches the
    format of an episode, not how to repair code.
    """
    if any(message["role"] == "tool" for message in messages):
        return Reply("Done.")
    return Reply(tool_calls=(ToolCall("bash", {"command": _UNDO_MISSPELLING}),))

"""A scripted agent for warm starts. Every name that it writes is copied from the conversation."""

import re

from codescout_jax.chat.messages import Message, Reply, ToolCall

# The first `rg` lists every class header and the wanted `def`. The second keeps that `def` and,
# if it is indented, the line before it, which is its class.
_SEARCH = r"rg -ow '^class \w+|.*def {name}' | rg -U '\n.* def |:def '"
_QUOTED_NAME = re.compile(r"`(?:\w+\.)*(\w+)(?:\(\))?`")
_DEFINITION = re.compile(
    r"^(?:.+:class (?P<cls>\w+)\n)?(?P<file>.+\.py):(?P<indent>\s*)(?:async )?def (?P<name>\w+)$",
    re.M,
)


def scripted_search(messages: list[Message]) -> Reply:
    """Search for the first name that the issue puts in backticks, then answer with its definition.

    It solves the tasks that `codescout tasks inject` makes, and few real ones. If it finds no
    definition, its answer is empty.
    """
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if not results:
        request = next(message["content"] for message in messages if message["role"] == "user")
        name = _QUOTED_NAME.search(request)
        if name:
            command = _SEARCH.format(name=name[1])
            return Reply(tool_calls=(ToolCall("terminal", {"command": command}),))
    locations = []
    found = _DEFINITION.search(results[-1]) if results else None
    if found:
        owner = {"class_name": found["cls"]} if found["indent"] and found["cls"] else {}
        locations.append({"file": found["file"], **owner, "function_name": found["name"]})
    return Reply(tool_calls=(ToolCall("localization_finish", {"locations": locations}),))

"""A scripted agent for warm starts. It sees only the conversation, and every name that it writes is copied from it."""

import re

from codescout_jax.chat.messages import Message, Reply, ToolCall

# Every class header and the wanted `def`, cut down to that `def` and, if it is indented, the line before it.
_SEARCH = r"rg -ow '^class \w+|.*def {name}' | rg -U '\n.* def |:def '"
_DEFINITION = re.compile(
    r"^(?:.+:class (?P<cls>\w+)\n)?(?P<file>.+\.py):(?P<indent>\s*)(?:async )?def (?P<name>\w+)$",
    re.M,
)


def scripted_search(messages: list[Message]) -> Reply:
    """Search for the first name that the issue puts in backticks, then answer with its definition.

    It solves the tasks that `codescout tasks inject` makes, and few real ones. At a loss, it names nothing.
    """
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if not results:
        request = next(message["content"] for message in messages if message["role"] == "user")
        if name := re.search(r"`(?:\w+\.)*(\w+)(?:\(\))?`", request):
            return Reply(
                tool_calls=(ToolCall("terminal", {"command": _SEARCH.format(name=name[1])}),)
            )
    locations = []
    if results and (found := _DEFINITION.search(results[-1])):
        owner = {"class_name": found["cls"]} if found["indent"] and found["cls"] else {}
        locations.append({"file": found["file"], **owner, "function_name": found["name"]})
    return Reply(tool_calls=(ToolCall("localization_finish", {"locations": locations}),))

"""An answer in words, for a terminal or an agent."""

from codescout_jax.evaluation.lines import CodeLocation

NO_ANSWER = {
    "finished": "The model named no location.",
    "no_tool_call": "The model stopped without an answer. Was it trained for this task?",
    "turn_limit": "The model used up its turns without an answer. Raise rollout.max_turns.",
    "context_limit": "The model filled its context without an answer. Raise rollout.context.",
}
"""By how the search ended."""


def describe(place: CodeLocation) -> str:
    """`path:start-end`, the name, and any note, on one line."""
    lines = f":{place.start_line}-{place.end_line}" if place.start_line else ""
    name = ".".join(filter(None, (place.class_name, place.function_name)))
    warning = "DOES NOT EXIST: " if place.exists is False else ""
    note = f"({warning}{place.note})" if place.note else ""
    text = "  ".join(filter(None, (place.file + lines, name, note)))
    # A model wrote the names, and a terminal would obey any escape codes in them.
    return text if text.isprintable() else ascii(text)

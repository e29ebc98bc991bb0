"""A model's reasoning, which it writes between think tags before its answer.

The opening tag may be in either place: the model writes it, or the template ends the prompt with
it. A template with thinking turned off ends the prompt with an empty, closed block.
"""

THINK = "<think>"
END_THINK = "</think>"


def ends_inside_thinking(prompt: str) -> bool:
    """Whether the template has opened a think block, so that the reply begins as reasoning."""
    return prompt.rstrip().endswith(THINK)


def ends_after_thinking(prompt: str) -> bool:
    """Whether the template has closed a think block, so that the reply holds no reasoning."""
    return prompt.rstrip().endswith(END_THINK)


def opens_thinking(reply: str) -> bool:
    """Whether the reply begins with an opening tag of its own."""
    return reply.lstrip().startswith(THINK)


def without_opening_tag(reply: str) -> str:
    """What follows the tag, in a reply that `opens_thinking`."""
    return reply.lstrip().removeprefix(THINK)


def split_reasoning(reply: str, began_inside: bool = False) -> tuple[str | None, str]:
    """The reasoning, or None without a think block, and the answer.

    `began_inside` says that the prompt opened the block. If it never closes, all is reasoning.
    """
    if began_inside:
        reply = reply.lstrip("\n").removeprefix(THINK)  # A model may open the block again.
    elif opens_thinking(reply):
        reply = without_opening_tag(reply)
    else:
        return None, reply
    reasoning, _, answer = reply.partition(END_THINK)
    return reasoning.strip("\n"), answer.lstrip("\n")


def without_reasoning(reply: str) -> str:
    """What follows the last think block. For text into which no reasoning may leak."""
    _, _, rest = reply.rpartition(END_THINK)
    return "" if opens_thinking(rest) else rest


def join_reasoning(reasoning: str, answer: str) -> str:
    """A reply with its think block, spaced as Qwen3 writes it."""
    reasoning = reasoning.strip("\n")
    answer = answer.lstrip("\n")
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{answer}"

"""The texts that describe a change, and the choice of the best."""

from collections.abc import Sequence
from dataclasses import dataclass

from codescout_jax.curation.history.leaks import Answer, names_definition, names_file, quotes_patch
from codescout_jax.curation.history.wording import unfit
from codescout_jax.tasks.patches import UnusablePatchError

FULL_WORDS = 25
"""A text of this length is not passed over for a longer one from a worse source."""


@dataclass(frozen=True)
class Text:
    """A possible `problem_statement`."""

    source: str
    """`issue`, `pull_request`, `changelog`, `commit` or `model`; `notes` on the way to a model."""
    body: str


def fault(text: Text, min_words: int, answer: Answer) -> UnusablePatchError | None:
    """Why the text can't be the issue of a task with this answer, if it can't."""
    reason = unfit(text.body, min_words)
    if reason:
        return UnusablePatchError(reason)
    name = names_file(text.body, answer.paths)
    if name:
        return UnusablePatchError("the text names a changed file or module", name)
    name = names_definition(text.body, answer)
    if name:
        return UnusablePatchError("the text names an edited function or class", name)
    name = quotes_patch(text.body, answer)
    if name:
        return UnusablePatchError("the text quotes a private name from the changed lines", name)
    return None


def usable_texts(texts: Sequence[Text], min_words: int, answer: Answer) -> list[Text]:
    """Those without a fault. If there is none, raises the fault of the longest."""
    faults = {text: fault(text, min_words, answer) for text in texts}
    usable = [text for text in texts if faults[text] is None]
    longest_fault = faults[max(texts, key=_words)]
    if longest_fault and not usable:
        raise longest_fault
    return usable


def best_text(texts: Sequence[Text]) -> Text:
    """Of texts in the order of their sources: an issue, the first full one, or else the longest."""
    for text in texts:
        if text.source == "issue" or _words(text) >= FULL_WORDS:
            return text
    return max(texts, key=_words)


def _words(text: Text) -> int:
    return len(text.body.split())

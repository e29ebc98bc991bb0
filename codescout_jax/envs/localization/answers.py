"""From an answer to its scores."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from pydantic import BaseModel, FiniteFloat

from codescout_jax.envs.rewards import Attempt
from codescout_jax.tasks.task import Locations

LEVELS = ("file", "module", "function")


class Location(BaseModel):
    """One entry of an answer, as `localization_finish` takes it."""

    file: str
    class_name: str | None = None
    function_name: str | None = None


class Score(NamedTuple):
    """How well an answer matches the labels at one level."""

    precision: float
    recall: float
    f1: float


def to_levels(answer: Sequence[Location]) -> Locations:
    """The files, modules and functions that an answer names.

    `(p, C, f)` names the file `p`, the module `p:C` and the function `p:C.f`.
    `(p, f)` names the file `p`, the module `p:f` and the function `p:f`.
    One empty file name voids the whole answer. Nothing is normalised: `./a.py` is not `a.py`.
    """
    if any(not location.file.strip() for location in answer):
        return Locations()
    modules = set()
    functions = set()
    for location in answer:
        names = [name for name in (location.class_name, location.function_name) if name]
        if names:
            modules.add(f"{location.file}:{names[0]}")
        if location.function_name:
            functions.add(f"{location.file}:{'.'.join(names)}")
    files = frozenset(location.file for location in answer)
    return Locations(files, frozenset(modules), frozenset(functions))


def score_levels(found: Locations, gold: Locations) -> dict[str, Score]:
    """The score at each of `LEVELS`. A level with no gold scores 0."""
    return {
        "file": _score(found.files, gold.files),
        "module": _score(found.modules, gold.modules),
        "function": _score(found.functions, gold.functions),
    }


def _score(found: Set[str], gold: Set[str]) -> Score:
    right = len(found & gold)
    if not right:
        return Score(0.0, 0.0, 0.0)
    return Score(right / len(found), right / len(gold), 2 * right / (len(found) + len(gold)))


def multilevel_localization_f1_reward(
    attempt: Attempt,
    file_level_weight: FiniteFloat = 1.0,
    module_level_weight: FiniteFloat = 1.0,
    entity_level_weight: FiniteFloat = 1.0,
) -> float:
    """File F1 + module F1 + function F1: from 0 to 3 with the default weights."""
    scores = score_levels(attempt.answer, attempt.task.gold or Locations())
    return (
        file_level_weight * scores["file"].f1
        + module_level_weight * scores["module"].f1
        + entity_level_weight * scores["function"].f1
    )


def efficient_f1_reward(attempt: Attempt) -> float:
    """The sum of the three F1s, times the share of tool output that was new.

    Beside the default reward it gives FuseSearch's F1 + F1 × e (arXiv 2601.19568).
    """
    return multilevel_localization_f1_reward(attempt) * attempt.stats["tools/novelty"]

"""The model under evaluation, and the settings that it is played with."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from codescout_jax.config.base import FOLLOWS_MODEL, flatten
from codescout_jax.config.load import merge
from codescout_jax.config.root import Config
from codescout_jax.envs.localization.search import BASELINE
from codescout_jax.errors import CodeScoutError

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from codescout_jax.models.decoder import Decoder

logger = logging.getLogger(__name__)

_BUILT_IN_ENVS = ("localization", "repair")


@dataclass(frozen=True)
class Subject:
    name: str
    """As people are told."""
    step: int | None = None
    """In its run, if it has one."""
    trained_with: dict[str, Any] = field(default_factory=dict)
    """In the shape of a config. Empty if unknown."""
    files: tuple[Path, ...] = ()
    """Its weights, if they are on this machine."""
    restore: Callable[["Mesh"], "Decoder"] | None = None
    """For a checkpoint: its weights are not those at `model.path`."""
    label: str | None = None
    """Names the folder of its results. By default, `name` does."""


def is_baseline(config: Config) -> bool:
    """Whether the model is the keyword search. An endpoint's model may have any name."""
    return config.model.path == BASELINE and not config.eval.endpoint


def playing_settings(
    config: Config, subject: Subject, defaults: dict[str, Any] | None = None
) -> tuple[Config, list[str]]:
    """The config to play with, and how it differs from what the model was trained with.

    What the config itself sets comes first, then what the model was trained with, then `defaults`.
    """
    own = config.model_dump(mode="json", exclude_unset=True)
    trained = Config.select(subject.trained_with, FOLLOWS_MODEL)
    kind = trained.get("env", {}).get("kind")
    if kind == "localization":
        trained["env"].setdefault(
            "search", False
        )  # Exports from before that setting don't name it.
    adopted = dict(trained)
    if kind not in _BUILT_IN_ENVS or own.get("env", {}).get("kind", kind) != kind:
        adopted.pop("env", None)
        trained["env"] = {"kind": kind} if kind else {}
    layers = [defaults or {}, adopted, own, {"rollout": config.validation.own_limits()}]
    values = reduce(merge, layers)
    try:
        # The training stages are left out: their checks are about settings that play no part here.
        settled = Config.model_validate(
            values | {"steps": 0, "sft": None, "trainer": {}, "export": {}}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise CodeScoutError(
            f"{subject.name} was trained with a setting that can't be used: "
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}. Set it yourself."
        ) from error

    before, now = flatten(config.model_dump(mode="json")), flatten(settled.model_dump(mode="json"))
    if taken := [
        f"{key}={value}"
        for key, value in flatten(adopted).items()
        if before.get(key) != now[key] == value
    ]:
        logger.info("As in its training: %s.", ", ".join(taken))
    differences = [
        f"{key} is {now.get(key)!r}, but was {value!r} in training"
        for key, value in flatten(trained).items()
        if now.get(key) != value
    ]
    differences = _other_tools(flatten(trained), now) + differences
    if differences:
        logger.warning("%s may do worse than it could: %s.", subject.name, "; ".join(differences))
    return settled, differences


def _other_tools(trained: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Said apart from other differences, as a model can lose most of its score to this one."""
    if not trained.get("env.kind") == now["env.kind"] == "localization":
        return []
    if _tools(trained) == _tools(now):
        return []
    return [f"it has other tools than in training ({_tools(now)}, in place of {_tools(trained)})"]


def _tools(settings: dict[str, Any]) -> str:
    terminal = (
        "CodeScout's terminal"
        if settings.get("env.prompts") == "codescout"
        else "the plain terminal"
    )
    return f"{terminal} and search" if settings["env.search"] else terminal


def fingerprint(files: Iterable[Path]) -> str:
    """Tells one set of weights from another by blocks spread over each file, so it is quick at any size."""
    digest = hashlib.sha256()
    for path in sorted(files):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // 256, 4096)):
                file.seek(start)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]

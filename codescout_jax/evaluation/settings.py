"""The settings that a model is played with: the user's, over those that it was trained with."""

import logging
from functools import reduce
from typing import Any

from pydantic import ValidationError

from codescout_jax.config.base import FOLLOWS_MODEL, flatten
from codescout_jax.config.load import merge
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation.subjects import Subject

logger = logging.getLogger(__name__)

_BUILT_IN_ENVS = ("localization", "repair", "harbor")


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
        # Exports from before this setting existed don't name it.
        trained["env"].setdefault("search", False)

    adopted = dict(trained)
    if kind not in _BUILT_IN_ENVS or own.get("env", {}).get("kind", kind) != kind:
        # The model's environment is not used, so only its kind is compared.
        adopted.pop("env", None)
        trained["env"] = {"kind": kind} if kind else {}

    layers = [defaults or {}, adopted, own, {"rollout": config.validation.own_limits()}]
    playing = _checked(reduce(merge, layers), subject.name)

    before = flatten(config.model_dump(mode="json"))
    now = flatten(playing.model_dump(mode="json"))
    _log_adopted(flatten(adopted), before, now)
    differences = _differences(flatten(trained), now)
    if differences:
        logger.warning("%s may do worse than it could: %s.", subject.name, "; ".join(differences))
    return playing, differences


def _checked(values: dict[str, Any], model_name: str) -> Config:
    # The training stages are left out: their checks are about settings that play no part here.
    no_training: dict[str, Any] = {"steps": 0, "sft": None, "trainer": {}, "export": {}}
    try:
        return Config.model_validate(values | no_training)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise CodeScoutError(
            f"{model_name} was trained with a setting that can't be used: "
            f"{key}: {problem['msg']}. Set it yourself."
        ) from error


def _log_adopted(adopted: dict[str, Any], before: dict[str, Any], now: dict[str, Any]) -> None:
    """Name the settings that changed because the model was trained with them."""
    changed = [
        f"{key}={value}"
        for key, value in adopted.items()
        if now[key] == value and before.get(key) != value
    ]
    if changed:
        logger.info("As in its training: %s.", ", ".join(changed))


def _differences(trained: dict[str, Any], now: dict[str, Any]) -> list[str]:
    differences = []
    both_localize = trained.get("env.kind") == now["env.kind"] == "localization"
    if both_localize and _tools(trained) != _tools(now):
        # This comes first and in words, as a model can lose most of its score to it.
        differences.append(
            f"it has other tools than in training ({_tools(now)}, in place of {_tools(trained)})"
        )
    for key, value in trained.items():
        if now.get(key) != value:
            differences.append(f"{key} is {now.get(key)!r}, but was {value!r} in training")
    return differences


def _tools(settings: dict[str, Any]) -> str:
    is_codescout = settings.get("env.prompts") == "codescout"
    terminal = "CodeScout's terminal" if is_codescout else "the plain terminal"
    return f"{terminal} and search" if settings["env.search"] else terminal

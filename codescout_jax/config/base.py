"""What every section of a config shares."""

import difflib
import importlib
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from codescout_jax.errors import CodeScoutError


class Settings(BaseModel):
    """A section of a config. The docstring under each field is its entry in the config reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKeyError(str(key), list(cls.model_fields))
        return values


class UnknownKeyError(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"unknown key '{key}'; {suggest(key, known)}")
        self.key, self.known = key, known


def suggest(name: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"the choices are {', '.join(known)}"


def resolve(name: str, built_in: dict[str, Any], what: str) -> Any:
    """The built-in thing of that name, or the user's own, named as `their.module:thing`."""
    if name in built_in:
        return built_in[name]
    module, colon, attribute = name.partition(":")
    if not colon:
        raise CodeScoutError(
            f"Unknown {what} '{name}': {suggest(name, list(built_in))} Name your own as 'your.module:thing'."
        )
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise CodeScoutError(
            f"Can't load the {what} '{name}': {error}. Is its folder on PYTHONPATH?"
        ) from error

"""What every section of a config shares."""

import difflib
from enum import Enum, auto
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.fields import FieldInfo


class Trait(Enum):
    """A fact about a setting, written on its field: `steps: Annotated[int, MAY_CHANGE]`.

    On a section, it holds for every key inside.
    """

    MAY_CHANGE = auto()
    """It says where, how or how long a run is computed, so it may change on a resume."""
    DECIDES_SCORE = auto()
    """An evaluation stores it, and is not resumed with another value."""
    FOLLOWS_MODEL = auto()
    """A model is played as it was trained. Models come from strangers, so it never names code."""
    SHAPES_CALLS = auto()
    """The proxy's store refuses another value, since its recorded calls would not fit."""


MAY_CHANGE = Trait.MAY_CHANGE
DECIDES_SCORE = Trait.DECIDES_SCORE
FOLLOWS_MODEL = Trait.FOLLOWS_MODEL
SHAPES_CALLS = Trait.SHAPES_CALLS


class Settings(BaseModel):
    """A section of a config. The docstring under each field is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys_and_keep_siblings(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        filled = dict(values)
        for key, value in values.items():
            if key not in cls.model_fields:
                raise UnknownKeyError(str(key), list(cls.model_fields))
            default = cls.model_fields[key].default
            if isinstance(value, dict) and isinstance(default, Settings):
                # Or `sampling: {top_k: 20}` would lose the default's temperature.
                filled[key] = default.model_dump(exclude_unset=True) | value
        return filled

    @classmethod
    def has_trait(cls, key: str, trait: Trait) -> bool:
        """Whether a dotted key, or a section around it, has `trait`."""
        marked = (name for name, field in all_fields(cls) if trait in field.metadata)
        return any(f"{key}.".startswith(f"{name}.") for name in marked)

    @classmethod
    def select(cls, values: dict[str, Any], trait: Trait, prefix: str = "") -> dict[str, Any]:
        """Of values in the shape of these settings, those that have `trait`, in the same shape."""
        selected = {}
        for name, value in values.items():
            if cls.has_trait(f"{prefix}{name}", trait):
                selected[name] = value
            elif isinstance(value, dict):
                inner = cls.select(value, trait, f"{prefix}{name}.")
                if inner:
                    selected[name] = inner
        return selected

    def values_with(self, trait: Trait) -> dict[str, Any]:
        """The settings that have `trait`, as JSON values."""
        return self.select(self.model_dump(mode="json"), trait)


class UnknownKeyError(ValueError):
    """A key that its section does not have. `known` are those that it has."""

    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"unknown key '{key}'; {suggest(key, known)}")
        self.key = key
        self.known = known


def sections(annotation: Any) -> list[type[Settings]]:
    """The sections that a field can hold, through any unions and lists."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections(argument)]


@cache
def all_fields(section: type[Settings]) -> list[tuple[str, FieldInfo]]:
    """Each field at any depth, by its dotted key. A key comes once for each choice that has it."""
    found = []
    for name, field in section.model_fields.items():
        found.append((name, field))
        for inner in sections(field.annotation):
            found += [(f"{name}.{key}", own) for key, own in all_fields(inner)]
    return found


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def suggest(name: str, known: list[str]) -> str:
    """The end of a message about a misspelt name."""
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"the choices are {', '.join(known)}"

"""What rows of tasks and of predictions share: missing values, nested JSON, and other spellings."""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

_ABOUT_CODE = re.compile(r"found|change|edit|entit|module|class|func|method|symbol", re.IGNORECASE)


def is_nan(value: Any) -> bool:
    """pandas writes NaN for a missing value, in a column of any type."""
    return isinstance(value, float) and math.isnan(value)


def without_nan(values: Any) -> Any:
    """An object with null in place of each NaN."""
    if not isinstance(values, dict):
        return values
    return {name: None if is_nan(value) else value for name, value in values.items()}


def decode_nested(value: Any) -> Any:
    """Tables that can't nest keep a list as JSON text, and a missing one as an empty cell."""
    if isinstance(value, str):
        value = json.loads(value) if value.strip() else None
    return None if is_nan(value) else value


def respelled(values: Any, spellings: Mapping[str, str]) -> Any:
    """An object whose fields have our names. `spellings` maps other names to those.

    Raises ValueError if two spellings of one field hold different values.
    """
    if not isinstance(values, dict):
        return values
    ours: dict[str, Any] = {}
    given_as = {}
    for name, value in without_nan(values).items():
        own = spellings.get(name, name)
        if not ours.get(own):
            ours[own] = value
            given_as[own] = name
        elif value and value != ours[own]:
            raise ValueError(f"`{given_as[own]}` and `{name}` differ. Keep one")
    return ours


def unread_names(values: Mapping[str, Any], known: Collection[str] = ()) -> list[str]:
    """The unknown fields that seem to name code, so that passing over them may change a score."""
    return [
        name
        for name, value in values.items()
        if name not in known and _ABOUT_CODE.search(name) and _holds_text(value)
    ]


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_holds_text, value))
    return isinstance(value, str) and bool(value)

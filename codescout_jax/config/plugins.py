"""The user's own code, which a config names as `their.module:thing`."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from codescout_jax.config.base import suggest
from codescout_jax.errors import CodeScoutError

passed_in: dict[str, Any] = {}
"""Objects from the Python API that no import could find, such as lambdas, by their names."""


def resolve(name: str, built_in: Mapping[str, Any], what: str) -> Any:
    """The built-in thing of that name, or the user's own. `what` is its kind, for messages."""
    if name in built_in:
        return built_in[name]
    if name in passed_in:
        return passed_in[name]
    module, colon, attribute = name.partition(":")
    if not colon:
        raise CodeScoutError(
            f"Unknown {what} '{name}': {suggest(name, list(built_in))} "
            "Name your own as 'your.module:thing'."
        )
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise CodeScoutError(
            f"Can't load the {what} '{name}': {error}. Is its folder on PYTHONPATH? "
            "If it was given as a Python object, give it again."
        ) from error


def name_objects(value: Any, named: dict[str, Any] | None = None) -> Any:
    """A config's values, with each function, class or environment replaced by a name for it.

    The names are what a run stores. They are the same each time, so that the same call resumes.
    """
    named = {} if named is None else named
    if isinstance(value, Mapping):
        return {key: _named_part(key, part, named) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [name_objects(part, named) for part in value]
    return _name(value, named) if _is_code(value) else value


def _named_part(key: str, part: Any, named: dict[str, Any]) -> Any:
    """`env: MyEnv` and `rewards: [my_reward]` are short for the mappings that name them."""
    if key in ("env", "loss") and _is_code(part):
        part = {"kind": part}
    if key == "rewards" and isinstance(part, list | tuple):
        part = [entry if isinstance(entry, Mapping) else {"fn": entry} for entry in part]
    # Arguments are data: nothing would turn a name back into its object.
    return part if key == "args" else name_objects(part, named)


def _is_code(value: Any) -> bool:
    return callable(value) or _is_part(value)


def _is_part(value: Any) -> bool:
    """Whether it is an environment or a sandbox back end."""
    return hasattr(value, "session") or inspect.isroutine(getattr(value, "start", None))


def _name(thing: Any, named: dict[str, Any]) -> str:
    definition = getattr(thing, "func", thing)  # A partial goes by its function's name.
    if not hasattr(definition, "__name__"):
        definition = type(definition)
    plain = f"{definition.__module__}:{definition.__name__.strip('<>')}"
    name = plain
    while named.setdefault(name, thing) is not thing:
        name = f"{plain}_{len(named) + 1}"

    module, _, attribute = name.partition(":")
    if getattr(sys.modules.get(module), attribute, None) is thing:
        passed_in.pop(name, None)
    elif _is_part(thing) and not inspect.isclass(thing):
        passed_in[name] = lambda: thing  # A config names what makes one.
    else:
        passed_in[name] = thing
    return name

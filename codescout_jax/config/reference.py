"""The config reference, from the typed settings: `python -m codescout_jax.config.reference > docs/config.md`."""

import json
import re
import types
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic_core import to_jsonable_python

from codescout_jax.config.base import Settings
from codescout_jax.config.load import sections
from codescout_jax.config.root import Config

_INTRODUCTION = """\
# Config reference

<!-- Generated from the typed settings by `make docs`. Edit their docstrings, not this page. -->

A config is a YAML file, or the name of one in `configs/`, of at most 1 MiB. Arguments after it override keys, and their
values are YAML too: `rollout.group_size=4`, `rewards.0.weight=2`, `model.lora.rank=16`, `sft=null`. An unknown key is
an error. Relative paths start from the working folder.
"""


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type_name(arguments[0])
    if origin in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_type_name, arguments)))
    if origin is Literal:
        return " or ".join(f"`{value}`" for value in arguments)
    if origin in (tuple, list):
        return f"list of {_type_name(arguments[0])}"
    if origin is dict or sections(annotation):
        return "mapping"
    return "null" if annotation is type(None) else annotation.__name__.lower()


def _variant_name(section: type[Settings]) -> str:
    """Its `kind`, or else its first key, which tells it from the other choices."""
    kind = section.model_fields.get("kind")
    if kind is None:
        return next(iter(section.model_fields))
    return "your own" if kind.is_required() else kind.default


def _tables(section: type[Settings], key: str, variant: str = "") -> Iterator[str]:
    yield f"\n## {f'`{key}`' if key else 'Top level'}{variant}\n"
    if section.__doc__:
        yield re.sub(r"\s+", " ", section.__doc__).strip() + "\n"
    yield "| Key | Type | Default | Meaning |\n|---|---|---|---|"
    for name, field in section.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        if isinstance(default, Settings):
            default = default.model_dump(exclude_defaults=True)
            if not default and not field.description:
                continue  # it has a table of its own
        shown = (
            "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(default))}`"
        )
        meaning = re.sub(r"\s+", " ", field.description or "See below.").replace("|", r"\|")
        yield f"| `{name}` | {_type_name(field.annotation)} | {shown} | {meaning} |"
    for name, field in section.model_fields.items():
        for inner in (choices := sections(field.annotation)):
            label = f" ({_variant_name(inner)})" if choices[1:] else ""
            yield from _tables(inner, f"{key}.{name}".lstrip("."), label)


def reference() -> str:
    return _INTRODUCTION + "\n".join(_tables(Config, ""))


if __name__ == "__main__":
    print(reference())

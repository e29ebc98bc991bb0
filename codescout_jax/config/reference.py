"""The config reference, written from the typed settings. `make docs` runs this."""

import json
import re
import types
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic_core import to_jsonable_python

from codescout_jax.config.base import MAY_CHANGE, Settings, sections
from codescout_jax.config.data import SourceSettings
from codescout_jax.config.root import Config

_INTRODUCTION = """\
# Config reference

<!-- Generated from the typed settings by `make docs`. Edit their docstrings, not this page. -->

A config is a YAML file of at most 1 MiB, or the name of one in `configs/`. An unknown key is an
error. Relative paths start from the working folder.

```yaml
extends: codescout_4b    # a recipe, a file beside this one, or a list; later ones win
run_dir: runs/longer
rollout: {max_turns: 8}  # the recipe's other `rollout` keys stay
```

Mappings are merged key by key. A list or `null` replaces what was there, and so does another
`env.kind` or another kind of task source. Set `run_dir`, or the parent's is used.

Arguments after the config override keys: `rollout.group_size=4`, `rewards.0.weight=2`,
`model.lora.rank=16`, `sft=null`. The key's siblings stay, while `sft={epochs: 2}` replaces the
whole section. Values are YAML, read by the key's type, so `run_dir=2026-12-26` is a folder's name.

Keys marked ↻, and all the keys of a section marked so, may change when a run is resumed.
"""


def _type_name(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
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


def _mark(key: str) -> str:
    return " ↻" if Config.has_trait(key, MAY_CHANGE) else ""


def _tables(section: type[Settings], key: str, variant: str = "") -> Iterator[str]:
    title = f"`{key}`" if key else "Top level"
    yield f"\n## {title}{variant}{_mark(key)}\n"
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
        mark = "" if _mark(key) else _mark(f"{key}.{name}".lstrip("."))
        yield f"| `{name}`{mark} | {_type_name(field.annotation)} | {shown} | {meaning} |"
    if section is SourceSettings:  # Its parts have their tables elsewhere.
        return
    for name, field in section.model_fields.items():
        choices = sections(field.annotation)
        for inner in choices:
            label = f" ({_variant_name(inner)})" if choices[1:] else ""
            yield from _tables(inner, f"{key}.{name}".lstrip("."), label)


def reference() -> str:
    """All of docs/config.md."""
    return _INTRODUCTION + "\n".join(_tables(Config, ""))


if __name__ == "__main__":
    print(reference())

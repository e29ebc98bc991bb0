"""From a YAML file and `key=value` overrides to a checked Config."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from codescout_jax.config.base import Settings, UnknownKeyError, suggest
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError

RUN_FORMAT = 1
"""The version of a run folder's layout, its config.yaml and its metrics.jsonl."""
PROVENANCE = "provenance"
"""The key under which a run's config.yaml keeps that number and the package versions."""
MAX_BYTES = 1024**2


class _Loader(yaml.SafeLoader):
    """Reads `1e-6` as a number, as YAML 1.2 does, and refuses a key given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789"
)


def load_config(name_or_file: str | Path, overrides: Sequence[str] = ()) -> Config:
    path = find_config(name_or_file)
    values = read_yaml(path)
    if PROVENANCE in values and path.with_name("checkpoints").is_dir():
        values["run_dir"] = str(
            path.parent
        )  # a run's own config means that run, wherever it has been moved
    if (found := values.pop(PROVENANCE, {}).get("format", RUN_FORMAT)) > RUN_FORMAT:
        raise CodeScoutError(
            f"{path} belongs to a run of format {found}. Upgrade codescout-jax to read it."
        )
    for override in overrides:
        _apply(values, override)
    _refuse_placeholders(values)
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = "".join(f"\n  {_explain(problem)}" for problem in error.errors())
        raise CodeScoutError(f"The config {path} can't be used:{problems}") from error


def recipes() -> dict[str, Path]:
    installed = Path(__file__).with_name("recipes")
    folder = installed if installed.is_dir() else Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name_or_file: str | Path) -> Path:
    path = Path(name_or_file).expanduser()
    if path.is_file():
        return path
    if str(name_or_file) in (known := recipes()):
        return known[str(name_or_file)]
    raise CodeScoutError(
        f"'{name_or_file}' is no file and no recipe; {suggest(path.stem, list(known))}"
    )


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise CodeScoutError(f"{path} is over {MAX_BYTES // 1024**2} MiB, too big to be a config.")
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _Loader)
    except yaml.YAMLError as error:
        raise CodeScoutError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise CodeScoutError(
            f"{path} must be a mapping of settings, with lines such as `run_dir: runs/first`."
        )
    return values


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise CodeScoutError(
            f"'{override}' is not an override. Write key=value, such as rollout.group_size=4."
        )
    try:
        value = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise CodeScoutError(
            f"The value of {key} is not valid YAML; put quotes inside the argument. {error}"
        ) from error
    *parents, last = key.split(".")
    holder: Any = values
    for part in parents:
        slot = _slot(holder, part, key)
        if (holder[slot] if isinstance(holder, list) else holder.get(slot)) is None:
            holder[slot] = {}
        holder = holder[slot]
    holder[_slot(holder, last, key)] = value


def _refuse_placeholders(values: dict[str, Any], prefix: str = "") -> None:
    """Lists and `args` may hold shell text of their own, so they are left alone."""
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("args", "env"):
            _refuse_placeholders(value, f"{prefix}{key}.")
        elif isinstance(value, str) and "${" in value:
            raise CodeScoutError(
                f"{prefix}{key} holds '{value}', but ${{…}} is not expanded. Give the value itself."
            )


def _slot(holder: Any, part: str, key: str) -> Any:
    if isinstance(holder, dict):
        return part
    if isinstance(holder, list) and part.isdecimal() and int(part) < len(holder):
        return int(part)
    raise CodeScoutError(
        f"Can't set {key}: the config has {holder!r} there, which has no '{part}'."
    )


def sections(annotation: Any) -> list[type[Settings]]:
    """The sections that a field can hold, through any unions and lists."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections(argument)]


def _all_keys(section: type[Settings]) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield name
        yield from (
            f"{name}.{key}" for inner in sections(field.annotation) for key in _all_keys(inner)
        )


def _explain(problem: Any) -> str:
    known = list(dict.fromkeys(_all_keys(Config)))
    names = {part for key in known for part in key.split(".")}
    place = [
        str(part) for part in problem["loc"] if part in names or isinstance(part, int)
    ]  # without union tags
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        elsewhere = [key for key in known if key.rpartition(".")[2] == cause.key]
        nearest = [
            ".".join([*place, key]) for key in difflib.get_close_matches(cause.key, cause.known)
        ]
        anywhere = difflib.get_close_matches(".".join([*place, cause.key]), known, n=1, cutoff=0.7)
        guesses = nearest[:1] or elsewhere or anywhere
        hint = (
            f"did you mean {' or '.join(guesses)}?"
            if guesses
            else f"the keys there are {', '.join(cause.known)}"
        )
        return f"unknown key {'.'.join([*place, cause.key])}; {hint}"
    if problem["input"] is None:
        return f"{'.'.join(place)} is empty. Give it a value, or remove the key."
    given = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r:.80})"
    return f"{'.'.join(place)}: {cause or problem['msg']}{given}".removeprefix(": ")


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            flatten(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else {f"{prefix}{key}": value}
        )
    return flat

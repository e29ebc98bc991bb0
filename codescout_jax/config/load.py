"""From a recipe's name, a YAML file or a dict, and `key=value` overrides, to a checked Config."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from codescout_jax.config import yaml_text
from codescout_jax.config.base import UnknownKeyError, all_fields, sections, suggest
from codescout_jax.config.plugins import name_objects
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import PROVENANCE, RUN_FORMAT, RunFolder

ConfigSource = str | Path | Mapping[str, Any]
"""A recipe's name, a YAML file, or what such a file would hold."""
Overrides = Sequence[str] | Mapping[str, Any]
"""Each is `key=value`, where the value is YAML; or they map dotted keys to Python values."""

MAX_BYTES = 1024**2


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Later layers win: the configs that `source` extends, in order; itself; the overrides."""
    if isinstance(source, Mapping):
        label = "The config"
        values = _with_parents(name_objects(source), Path(), ())
    else:
        path = find_config(source)
        label = f"The config {path}"
        values = _read_config(path, ())
    for key, value in _parsed(overrides):
        _set(values, key, value)
    _refuse_placeholders(values)
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = "".join(f"\n  {_explain(problem)}" for problem in error.errors())
        raise CodeScoutError(f"{label} can't be used:{problems}") from error


def recipes() -> dict[str, Path]:
    """The configs that come with the package, by name."""
    installed = Path(__file__).with_name("recipes")
    folder = installed if installed.is_dir() else Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name_or_file: str | Path, folder: Path = Path()) -> Path:
    """A file, of which a relative path starts at `folder`; or else a recipe."""
    path = folder / Path(name_or_file).expanduser()
    if path.is_file():
        return path
    known = recipes()
    if str(name_or_file) in known:
        return known[str(name_or_file)]
    hint = suggest(path.stem, list(known))
    raise CodeScoutError(f"'{name_or_file}' is no file and no recipe; {hint}")


def read_yaml(path: Path) -> dict[str, Any]:
    """A file in the shape of a config, as it stands: not extended, and not checked."""
    if path.stat().st_size > MAX_BYTES:
        raise CodeScoutError(f"{path} is over {MAX_BYTES // 1024**2} MiB, too big to be a config.")
    try:
        with path.open("rb") as file:
            values = yaml_text.parse(file, Config)
    except yaml.YAMLError as error:
        raise CodeScoutError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise CodeScoutError(
            f"{path} must be a mapping of settings, with lines such as `run_dir: runs/first`."
        )
    return values


def merge(base: Any, own: Any, annotation: Any = Config) -> Any:
    """`own` on top of `base`. Mappings are merged key by key; lists and null replace."""
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    if _is_another_choice(base, own, annotation):
        return own
    inner = {key: merge(base.get(key), own[key], yaml_text.type_of(annotation, key)) for key in own}
    return base | inner


def _is_another_choice(base: dict[str, Any], own: dict[str, Any], annotation: Any) -> bool:
    """Such as `from_git` in place of `inject`, or another `env.kind`. Their other keys differ."""
    choices = sections(annotation)
    if len(choices) < 2:
        return False
    kind = choices[0].model_fields.get("kind")
    if kind:
        return "kind" in own and own["kind"] != base.get("kind", kind.default)
    first_keys = {next(iter(choice.model_fields)) for choice in choices}
    return bool(first_keys & (own.keys() - base.keys()))


def _read_config(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """`children` are the files that extend it, directly or not."""
    if path.resolve() in children:
        circle = " -> ".join(str(file) for file in (*children, path.resolve()))
        raise CodeScoutError(f"These configs extend each other in a circle: {circle}")
    values = read_yaml(path)
    if PROVENANCE in values and RunFolder(path.parent).checkpoints.is_dir():
        # A run's own config means that run, wherever it has been moved.
        values["run_dir"] = str(path.parent)
    found = values.pop(PROVENANCE, {}).get("format", RUN_FORMAT)
    if found > RUN_FORMAT:
        raise CodeScoutError(
            f"{path} belongs to a run of format {found}. Upgrade codescout-jax to read it."
        )
    return _with_parents(values, path.parent, (*children, path.resolve()))


def _with_parents(
    values: dict[str, Any], folder: Path, children: tuple[Path, ...]
) -> dict[str, Any]:
    parents = values.pop("extends", [])
    parents = parents if isinstance(parents, list) else [parents]
    inherited: dict[str, Any] = {}
    for parent in parents:
        if not isinstance(parent, str | Path):
            raise CodeScoutError(
                f"`extends` takes a recipe's name, a file, or a list of those; not {parent!r:.80}."
            )
        inherited = merge(inherited, _read_config(find_config(parent, folder), children))
    return merge(inherited, values)


def _parsed(overrides: Overrides) -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return list(name_objects(overrides).items())
    if isinstance(overrides, str):
        raise CodeScoutError(f"`overrides` is a list. Write [{overrides!r}].")
    return [_parse_override(override) for override in overrides]


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise CodeScoutError(
            f"'{override}' is not an override. Write key=value, such as rollout.group_size=4."
        )
    annotation: Any = Config
    for part in key.split("."):
        annotation = yaml_text.type_of(annotation, part)
    try:
        return key, yaml_text.parse_override(text, annotation)
    except yaml.YAMLError as error:
        raise CodeScoutError(
            f"The value of {key} is not valid YAML; put quotes inside the argument. {error}"
        ) from error


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    if key == "extends":
        raise CodeScoutError("`extends` goes in a config file, not in an override.")
    *parents, last = key.split(".")
    holder: Any = values
    for part in parents:
        slot = _slot(holder, part, key)
        inner = holder[slot] if isinstance(holder, list) else holder.get(slot)
        if inner is None:
            holder[slot] = {}
        holder = holder[slot]
    holder[_slot(holder, last, key)] = value


def _slot(holder: Any, part: str, key: str) -> Any:
    if isinstance(holder, dict):
        return part
    if isinstance(holder, list) and part.isdecimal() and int(part) < len(holder):
        return int(part)
    raise CodeScoutError(
        f"Can't set {key}: the config has {holder!r} there, which has no '{part}'."
    )


def _refuse_placeholders(values: dict[str, Any], prefix: str = "") -> None:
    """Lists and `args` may hold shell text of their own, so they are left alone."""
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("args", "env"):
            _refuse_placeholders(value, f"{prefix}{key}.")
        elif isinstance(value, str) and "${" in value:
            raise CodeScoutError(
                f"{prefix}{key} holds '{value}', but ${{…}} is not expanded. Give the value itself."
            )


def _explain(problem: Any) -> str:
    """One of pydantic's errors, in the config's own keys."""
    known = list(dict(all_fields(Config)))
    names = {part for key in known for part in key.split(".")}
    # pydantic's path also holds the tags of unions, which the user never wrote.
    place = [str(part) for part in problem["loc"] if part in names or isinstance(part, int)]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        return f"unknown key {'.'.join([*place, cause.key])}; {_hint(cause, place, known)}"
    if problem["input"] is None:
        return f"{'.'.join(place)} is empty. Give it a value, or remove the key."
    given = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r:.80})"
    return f"{'.'.join(place)}: {cause or problem['msg']}{given}".removeprefix(": ")


def _hint(error: UnknownKeyError, place: list[str], known: list[str]) -> str:
    siblings = difflib.get_close_matches(error.key, error.known, n=1)
    beside = [".".join([*place, key]) for key in siblings]
    elsewhere = [key for key in known if key.rpartition(".")[2] == error.key]
    anywhere = difflib.get_close_matches(".".join([*place, error.key]), known, n=1, cutoff=0.7)
    guesses = beside or elsewhere or anywhere
    if guesses:
        return f"did you mean {' or '.join(guesses)}?"
    return f"the keys there are {', '.join(error.known)}"

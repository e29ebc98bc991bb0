"""A grid of runs. Each is an ordinary `codescout train`, so each resumes by itself."""

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codescout_jax.config.load import load_config
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError

MAX_RUNS = 1000
# No step of SFT, and no demonstration, depends on these.
_RL_ONLY = {
    **dict.fromkeys(("run_dir", "steps", "loss", "optimizer", "distill", "trackers"), True),
    "rollout": {"group_size", "groups_per_step", "max_staleness", "temperature", "refill"},
    "data": {"curriculum"},
}


@dataclass(frozen=True)
class Point:
    """One run of a grid."""

    folder: Path
    overrides: tuple[str, ...]
    """With its `run_dir`."""
    warm_start: "Point | None" = None
    """The run that makes its SFT stage, if another point shares that."""


def grid(config_name: str, axes: Sequence[str]) -> list[Point]:
    """Each of `axes` is `key=a,b`, or a plain override. Every point's config is checked."""
    choices = {}
    for axis in axes:
        key, equals, text = axis.partition("=")
        if not equals or key in choices:
            raise CodeScoutError(f"'{axis}': give each key once, as key=a,b.")
        choices[key] = _split(text)
    varying = [key for key in choices if len(choices[key]) > 1]
    if "run_dir" in varying:
        raise CodeScoutError("run_dir is the one folder that holds the sweep's runs.")
    count = math.prod(map(len, choices.values()))
    if count > MAX_RUNS:
        raise CodeScoutError(f"That grid has {count:,} runs. The limit is {MAX_RUNS:,}.")

    combinations = itertools.product(*choices.values())
    points = [dict(zip(choices, values, strict=True)) for values in combinations]
    overrides = [[f"{key}={value}" for key, value in point.items()] for point in points]
    configs = [load_config(config_name, own) for own in overrides]
    top = configs[0].run_dir
    folders = [top / _folder_name({key: point[key] for key in varying}) for point in points]
    if len(set(folders)) < count:
        raise CodeScoutError("The grid names a value twice.")
    starts = [_warm_start(config) for config in configs]
    shared = {}
    for key, users in Counter(filter(None, starts)).items():
        alone = (f"run_dir={top / key}", "steps=0", "distill=null", "trackers=[]")
        if users > 1:
            shared[key] = Point(top / key, (*overrides[starts.index(key)], *alone))
    return [
        Point(folder, (*own, f"run_dir={folder}"), shared.get(key or ""))
        for folder, own, key in zip(folders, overrides, starts, strict=True)
    ]


def _split(text: str) -> list[str]:
    """At the commas that stand outside brackets and quotes."""
    values = [""]
    depth = 0
    for piece in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _folder_name(point: dict[str, str]) -> str:
    name = "_".join(f"{key}-{value}" for key, value in point.items()) or "run"
    safe = re.sub(r"[^\w.+-]+", "-", name)
    return safe if safe == name and len(name) <= 100 else f"{safe[:90]}-{_short_hash(name)}"


def _warm_start(config: Config) -> str | None:
    if not (config.sft and config.steps):
        return None
    settings = config.model_dump(mode="json", exclude=_RL_ONLY)  # type: ignore[arg-type]
    return f"warm-start-{_short_hash(json.dumps(settings, sort_keys=True))}"


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]

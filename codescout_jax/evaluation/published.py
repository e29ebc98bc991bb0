"""CodeScout's released models (arXiv 2603.17829): their settings, and their published figures."""

import re
from typing import Any

CAVEAT = (
    "Published figures come from CodeScout's own harness, which env.prompts=codescout follows in "
    "other words. Scores depend on the harness: a third party measured the released 4B at about "
    "half of these in its own."
)

# File, module and function F1. None: we found no figure.
_FIGURES: dict[str, dict[str, tuple[float | None, ...]]] = {
    "verified": {
        "CodeScout-1.7B": (0.5546, 0.3645, 0.2822),
        "CodeScout-4B": (0.6852, 0.4597, 0.3678),
        "CodeScout-14B": (0.6857, 0.5088, 0.4032),
    },
    "lite": {
        "CodeScout-1.7B": (None, None, 0.2707),
        "CodeScout-4B": (None, None, 0.3987),
        "CodeScout-14B": (0.7184, 0.5923, 0.4443),
    },
}
_DENOMINATORS = {"verified": 500, "lite": 274}
_RELEASED = re.compile(r"(?<![a-z])codescout-(1\.7|4|14)b(?![a-z])", re.IGNORECASE)


def released_settings(model: str) -> dict[str, Any]:
    """What a released model, known by its name, expects, in the shape of a config; else empty."""
    if not _RELEASED.search(model):
        return {}
    return {
        "env": {"kind": "localization", "prompts": "codescout", "search": False},
        "rollout": {"max_turns": 15, "last_turn_reminder": True},
        "sandbox": {"max_output_bytes": 30_000},
    }


def published_figures(source: str) -> dict[str, Any] | None:
    """The figures for the benchmark that the name of a task file or data set shows, if any."""
    match = re.search(r"swe.?bench.?(verified|lite)(?![a-z])[^/]*/?$", source.lower())
    if not match:
        return None
    benchmark = match[1]
    names = ("f1/file", "f1/module", "f1/function")
    figures = _FIGURES[benchmark]
    return {
        "benchmark": f"SWE-bench {benchmark.title()}",
        "tasks": _DENOMINATORS[benchmark],
        "models": {model: dict(zip(names, row, strict=True)) for model, row in figures.items()},
        "caveat": CAVEAT,
    }

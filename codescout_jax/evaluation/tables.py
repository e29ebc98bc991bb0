"""Results and comparisons as text."""

from typing import Any

from codescout_jax.console import format_table, printable

_LEVELS = ("file", "module", "function")
_MEASURES = ("precision", "recall", "f1")
_BY_LEVEL = {f"{measure}/{level}" for level in _LEVELS for measure in _MEASURES}
_HEADLINE = ("resolved", "reward/mean", "f1/file", "f1/module", "f1/function")
_SHOWN_FIRST = (*_HEADLINE, "turns", "tokens/prompt", "tokens/sampled")
_INTERVALS = "Brackets hold 95% bootstrap intervals over tasks."


def describe_result(result: dict[str, Any]) -> str:
    """One evaluation: its scores, the published ones if there are any, and what went wrong."""
    metrics = result["metrics"]
    lines = [printable(result["model"]), _denominator(result), ""]

    names = _ordered(metrics)
    if metrics.keys() >= _BY_LEVEL:
        lines += [_level_table(result), ""]
        names = [name for name in names if name.removeprefix("bm25/") not in _BY_LEVEL]
    rows = [[name, _estimate(metrics[name], result["tasks"])] for name in names]
    lines += [format_table(rows), ""]

    if result["published"]:
        lines += [_published_table(result), "", result["published"]["caveat"], ""]
    failures = result["failures"]
    if failures:
        lines.append(
            f"{len(failures)} of {result['episodes']} episodes were lost to the infrastructure, "
            "and are in no mean. "
            f"The same command tries them again. The first: {printable(failures[0]['error'])}"
        )
    lines += [f"Warning: {printable(warning)}" for warning in result["warnings"]]
    lines.append(f"{_INTERVALS} Episodes and scores are in {result['folder']}.")
    return "\n".join(lines)


def describe_steps(results: list[dict[str, Any]]) -> str:
    """The headline scores of a run's checkpoints, one a row."""
    names = [name for name in _HEADLINE if all(name in result["metrics"] for result in results)]
    rows = [["step", "tasks", *names]]
    for result in results:
        scores = [_interval(result["metrics"][name]) for name in names]
        rows.append([str(result["step"]), str(result["tasks"]), *scores])
    return format_table(rows)


def describe_comparison(comparison: dict[str, Any]) -> str:
    """What `results.compare` returns: the settings that differ, then a row for each metric."""
    lines = [
        f"First:  {printable(comparison['first'])}",
        f"Second: {printable(comparison['second'])}",
        f"Paired over {comparison['tasks']} tasks; "
        f"{len(comparison['unpaired'])} scored in only one are left out.",
    ]
    for key, (first, second) in comparison["settings"].items():
        lines.append(f"  {key}: {first!r} -> {second!r}")

    rows = [["", "first", "second", "second − first", "higher", "lower"]]
    for name in _ordered(comparison["metrics"]):
        metric = comparison["metrics"][name]
        means = [_number(metric["first"]), _number(metric["second"])]
        difference = _estimate(metric, comparison["tasks"], sign="+")
        rows.append([name, *means, difference, str(metric["higher"]), str(metric["lower"])])
    lines += ["", format_table(rows), "", f"{_INTERVALS} `higher` and `lower` count tasks."]
    return "\n".join(lines)


def _level_table(result: dict[str, Any]) -> str:
    metrics = result["metrics"]
    titles = {"precision": "precision", "recall": "recall", "f1": "F1"}
    if "bm25/f1/file" in metrics:
        titles["bm25/f1"] = "F1 of bm25"
    rows = [["", *titles.values()]]
    for level in _LEVELS:
        cells = [_estimate(metrics[f"{measure}/{level}"], result["tasks"]) for measure in titles]
        rows.append([level, *cells])
    return format_table(rows)


def _published_table(result: dict[str, Any]) -> str:
    published = result["published"]
    rows = [[f"F1 on {published['benchmark']}", *_LEVELS]]
    for model, figures in published["models"].items():
        title = f"{model} (published, of {published['tasks']})"
        rows.append([title, *map(_number, figures.values())])
    own = [result["metrics"][f"f1/{level}"]["mean"] for level in _LEVELS]
    rows.append([f"This model (of {result['tasks']})", *map(_number, own)])
    return format_table(rows)


def _denominator(result: dict[str, Any]) -> str:
    """Which tasks the means are over, and why the others are not among them."""
    parts = [
        f"Means over {result['tasks']} of {result['tasks_given']} tasks, "
        f"{result['rollouts']} episode(s) each"
    ]
    parts += [f"{count} left out ({reason})" for reason, count in result["left_out"].items()]
    if result["unscored"]:
        parts.append(f"{len(result['unscored'])} lost to the infrastructure")
    return "; ".join(parts) + "."


def _ordered(metrics: dict[str, Any]) -> list[str]:
    """The names to show, the main ones first. Others that are always 0 are only in the JSON."""
    names = [name for name in _SHOWN_FIRST if name in metrics]
    for name, metric in metrics.items():
        is_nonzero = any(metric.get(key) for key in ("mean", "high", "first"))
        if is_nonzero and name not in _SHOWN_FIRST:
            names.append(name)
    return names


def _estimate(metric: dict[str, Any], all_tasks: int, sign: str = "") -> str:
    """The mean and its interval, and the number of tasks if only some have this metric."""
    count = "" if metric["tasks"] == all_tasks else f" of {metric['tasks']} tasks"
    return _interval(metric, sign) + count


def _interval(metric: dict[str, Any], sign: str = "") -> str:
    mean = _number(metric["mean"], sign)
    if metric["low"] is None:
        return mean
    return f"{mean} [{_number(metric['low'], sign)}, {_number(metric['high'], sign)}]"


def _number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "?"
    decimals = 0 if abs(value) >= 100 else 3
    return f"{value:{sign}.{decimals}f}"

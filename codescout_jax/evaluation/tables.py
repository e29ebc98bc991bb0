"""Results and comparisons as text."""

from typing import Any

_LEVELS, _MEASURES = ("file", "module", "function"), ("precision", "recall", "f1")
_GRID = {f"{measure}/{level}" for level in _LEVELS for measure in _MEASURES}
_FIRST = (
    "resolved",
    "reward/mean",
    "f1/file",
    "f1/module",
    "f1/function",
    "turns",
    "tokens/prompt",
    "tokens/sampled",
)
_INTERVALS = "Brackets hold 95% bootstrap intervals over tasks."


def describe_result(result: dict[str, Any]) -> str:
    metrics, lines = result["metrics"], [result["model"], _denominator(result), ""]
    localizes = metrics.keys() >= _GRID
    if localizes:
        lines += _table(_by_level(result))
    shown = [
        name
        for name in _ordered(metrics)
        if not (localizes and name.removeprefix("bm25/") in _GRID)
    ]
    lines += _table(
        [[name, _interval(metrics[name]) + _own_count(metrics[name], result)] for name in shown]
    )
    if published := result["published"]:
        rows = {
            f"{name} (published, of {published['tasks']})": row
            for name, row in published["models"].items()
        }
        rows[f"This model (of {result['tasks']})"] = {
            f"f1/{level}": metrics[f"f1/{level}"]["mean"] for level in _LEVELS
        }
        lines += _table(
            [[f"F1 on {published['benchmark']}", *_LEVELS]]
            + [[name, *map(_number, row.values())] for name, row in rows.items()]
        )
        lines += [published["caveat"], ""]
    if failures := result["failures"]:
        lines.append(
            f"{len(failures)} of {result['episodes']} episodes were lost to the infrastructure, and are in no mean. "
            f"The same command tries them again. The first: {failures[0]['error']}"
        )
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    return "\n".join([*lines, f"{_INTERVALS} Episodes and scores are in {result['folder']}."])


def describe_steps(results: list[dict[str, Any]]) -> str:
    names = [name for name in _FIRST[:5] if all(name in result["metrics"] for result in results)]
    rows = [
        [str(one["step"]), str(one["tasks"]), *(_interval(one["metrics"][n]) for n in names)]
        for one in results
    ]
    return "\n".join(_table([["step", "tasks", *names], *rows])).rstrip()


def describe_comparison(comparison: dict[str, Any]) -> str:
    metrics = comparison["metrics"]
    lines = [f"First:  {comparison['first']}", f"Second: {comparison['second']}"]
    lines.append(
        f"Paired over {comparison['tasks']} tasks; {len(comparison['unpaired'])} scored in only one are left out."
    )
    lines += [
        f"  {key}: {first!r} -> {second!r}"
        for key, (first, second) in comparison["settings"].items()
    ]
    rows = [["", "first", "second", "second − first", "higher", "lower"]]
    for name in _ordered(metrics):
        one = metrics[name]
        difference = _interval(one, "+") + _own_count(one, comparison)
        rows.append(
            [
                name,
                _number(one["first"]),
                _number(one["second"]),
                difference,
                one["higher"],
                one["lower"],
            ]
        )
    return "\n".join([*lines, "", *_table(rows), f"{_INTERVALS} `higher` and `lower` count tasks."])


def _by_level(result: dict[str, Any]) -> list[list[str]]:
    metrics = result["metrics"]
    columns = {"precision": "precision", "recall": "recall", "f1": "F1"}
    if "bm25/f1/file" in metrics:
        columns["bm25/f1"] = "F1 of bm25"
    rows = [["", *columns.values()]]
    for level in _LEVELS:
        own = [metrics[f"{column}/{level}"] for column in columns]
        rows.append([level, *(_interval(metric) + _own_count(metric, result) for metric in own)])
    return rows


def _denominator(result: dict[str, Any]) -> str:
    parts = [
        f"Means over {result['tasks']} of {result['tasks_given']} tasks, {result['rollouts']} episode(s) each"
    ]
    parts += [f"{count} left out ({reason})" for reason, count in result["left_out"].items()]
    parts += [f"{len(result['unscored'])} lost to the infrastructure"] if result["unscored"] else []
    return "; ".join(parts) + "."


def _ordered(metrics: dict[str, Any]) -> list[str]:
    """The headline first. Counts that never left 0 are only in the JSON."""
    moved = [
        name
        for name, one in metrics.items()
        if any(one.get(key) for key in ("mean", "high", "first"))
    ]
    return [name for name in _FIRST if name in metrics] + [
        name for name in moved if name not in _FIRST
    ]


def _own_count(metric: dict[str, Any], whole: dict[str, Any]) -> str:
    return "" if metric["tasks"] == whole["tasks"] else f" of {metric['tasks']} tasks"


def _interval(metric: dict[str, Any], sign: str = "") -> str:
    mean, low, high = (_number(metric[key], sign) for key in ("mean", "low", "high"))
    return mean if metric["low"] is None else f"{mean} [{low}, {high}]"


def _number(value: float | None, sign: str = "") -> str:
    return "?" if value is None else f"{value:{sign}.{0 if abs(value) >= 100 else 3}f}"


def _table(rows: list[list[Any]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows] + [""]

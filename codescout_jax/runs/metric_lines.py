"""Read metrics.jsonl, which a crash may have cut and an editor may have saved again."""

import json
import logging
from pathlib import Path
from typing import Any

from codescout_jax.runs.folder import STAGES

logger = logging.getLogger(__name__)

Line = dict[str, Any]


def read_metric_lines(path: Path, *, quiet: bool = False) -> list[Line]:
    """One line for each stage and step, in order of step. Damaged lines are skipped, and named."""
    lines: dict[tuple[str, int], Line] = {}
    damaged = []
    texts = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
        except ValueError:
            if not text.endswith((b"\n", b"\r")) or not text.strip():
                continue  # A blank line, or a last line that is still being written.
            line = None
        if _is_metrics(line):
            lines[line["stage"], line["step"]] = line
        else:
            damaged.append(number)
    if damaged and not quiet:
        logger.warning(
            "Skipped %d damaged line(s) of %s, the first at line %d. Mend or remove them: "
            "a line is a JSON object of a `stage` (%s), a whole `step` and numbers.",
            len(damaged),
            path,
            damaged[0],
            ", ".join(STAGES),
        )
    return sorted(lines.values(), key=lambda line: line["step"])


def _is_metrics(line: Any) -> bool:
    if not isinstance(line, dict):
        return False
    if line.get("stage") not in STAGES or not isinstance(line.get("step"), int):
        return False
    values = (value for name, value in line.items() if name != "stage")
    return all(isinstance(value, int | float | None) for value in values)

"""A line for each step, and on a terminal a bar with the time left."""

import logging
import time
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from codescout_jax import console

logger = logging.getLogger(__name__)

_SHOWN = {
    "reward/mean": "reward {:.2f}",
    "f1/file": "file F1 {:.2f}",
    "bm25/f1/file": "bm25's {:.2f}",
    "train/loss": "loss {:.3f}",
    "validation/loss": "loss {:.3f}",
    "train/grad_norm": "grad {:.2f}",
    "tokens/trained": "{:,} tokens",
    "time/step": "{:.1f} s",
}


def describe(metrics: dict[str, Any]) -> str:
    """The main metrics, for one line of the log."""
    return ", ".join(
        form.format(metrics[name]) for name, form in _SHOWN.items() if metrics.get(name) is not None
    )


class StageProgress:
    """Shows the steps after `step`, inside a `with` block."""

    def __init__(self, name: str, step: int, last_step: int) -> None:
        self._name = name
        self._first_step = step
        self._last_step = last_step
        columns = (
            TextColumn(name),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
        )
        self._bar = Progress(
            *columns, console=console.stderr, transient=True, disable=not console.stderr.is_terminal
        )
        self._task = self._bar.add_task("", completed=step, total=last_step)
        self._start = time.monotonic()
        self._warm = False

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, step: int, metrics: dict[str, float]) -> None:
        """Log a finished step, with an estimate of the time left."""
        now = time.monotonic()
        pace = (now - self._start) / (step - self._first_step)
        # The first step waits for compilation and a validation, so it says little of the rest.
        if not self._warm:
            self._start = now
            self._first_step = step
            self._warm = True
        left = f"{timedelta(seconds=round(pace * (self._last_step - step)))} left"
        self._bar.update(self._task, completed=step, description=left)
        logger.info(
            "%s step %d/%d: %s, %s", self._name, step, self._last_step, describe(metrics), left
        )

"""Where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_PARTS = ("wait", "update", "sync", "checkpoint", "validation")


class Stopwatch:
    """Adds up the seconds spent inside `with stopwatch("update"):` and the like."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(_PARTS, 0.0)
        self._lap_start = time.monotonic()

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[part] += time.monotonic() - start

    def lap(self) -> dict[str, float]:
        """The `time/` metrics since the last lap."""
        now = time.monotonic()
        metrics = {f"time/{part}": seconds for part, seconds in self._seconds.items()}
        metrics["time/step"] = now - self._lap_start
        self._seconds = dict.fromkeys(_PARTS, 0.0)
        self._lap_start = now
        return metrics

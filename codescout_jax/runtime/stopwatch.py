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
        metrics["time/trainer_idle"] = self._seconds["wait"] + self._seconds["sync"]
        metrics["time/step"] = now - self._lap_start
        self._seconds = dict.fromkeys(_PARTS, 0.0)
        self._lap_start = now
        return metrics


class IdleClock:
    """Adds up the seconds in which no block of `with clock.busy():` is open. For one thread."""

    def __init__(self) -> None:
        self._open = 0
        self._seconds = 0.0
        self._since = time.monotonic()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Blocks may overlap."""
        self._count()
        self._open += 1
        try:
            yield
        finally:
            self._count()
            self._open -= 1

    def lap(self) -> float:
        """The idle seconds since the last lap."""
        self._count()
        seconds = self._seconds
        self._seconds = 0.0
        return seconds

    def _count(self) -> None:
        now = time.monotonic()
        if not self._open:
            self._seconds += now - self._since
        self._since = now

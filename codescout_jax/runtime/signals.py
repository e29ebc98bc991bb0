"""Ctrl-C and SIGTERM ask the run to save and exit. A second Ctrl-C ends it at once."""

import os
import signal
import sys
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """Until the run first asks, it is still loading and has nothing to save, so a signal ends it there and then."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._asked = False

    def __call__(self) -> bool:
        self._asked = True
        return self.signal is not None

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._asked:
            sys.exit(128 + number)
        os.write(
            2, b"\nStopping after a save. Ctrl-C again ends the run at once.\n"
        )  # print is not safe in a handler
        self.signal = number
        signal.signal(
            signal.SIGINT, signal.SIG_DFL
        )  # not SIGTERM: schedulers and wrappers often send it twice

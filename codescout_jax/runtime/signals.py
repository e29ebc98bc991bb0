"""Ctrl-C and SIGTERM ask the work in hand to save and stop."""

import os
import signal
import sys
import threading
from types import FrameType
from typing import Any, Self


class StopRequest:
    """For a command. Call it to ask whether a signal has come. A second Ctrl-C ends the process.

    Until the run first asks, it is still loading and has nothing to save, so a signal ends it.
    """

    _signals: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM)

    def __init__(self) -> None:
        self.signal: int | None = None
        self._was_asked = False

    def __call__(self) -> bool:
        self._was_asked = True
        return self.signal is not None

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()  # Only it gets signals.
        numbers = self._signals if is_main else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._was_asked:
            sys.exit(128 + number)
        # `print` is not safe in a signal handler.
        os.write(2, b"\nStopping after a save. Ctrl-C again ends the run at once.\n")
        self.signal = number
        # Not SIGTERM too: schedulers and wrappers often send it twice.
        signal.signal(signal.SIGINT, signal.SIG_DFL)


class Interruption(StopRequest):
    """For a library. Where a command would end its process, this raises KeyboardInterrupt."""

    _signals = (signal.SIGINT,)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._was_asked or self.signal is not None:
            raise KeyboardInterrupt
        self.signal = number

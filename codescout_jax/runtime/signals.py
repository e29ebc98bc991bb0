"""Ctrl-C, SIGTERM and a closed terminal ask the work in hand to save and stop."""

import os
import select
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, Self


class StopRequest:
    """For a command. Call it to ask whether a signal has come. A second Ctrl-C ends the process.

    Until the run first asks, it is still loading and has nothing to save, so a signal ends it.
    """

    _signals: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def __init__(self) -> None:
        self.signal: int | None = None
        self._was_asked = False

    def __call__(self) -> bool:
        self._was_asked = True
        _mute_unread_streams()
        return self.signal is not None

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()  # Only it gets signals.
        numbers = set(self._signals if is_main else ())
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # As under nohup.
            numbers.discard(signal.SIGHUP)
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        _mute_unread_streams()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._was_asked:
            sys.exit(128 + number)
        self.signal = number
        with suppress(OSError):  # The same Ctrl-C may have ended the reader, such as `tee`.
            # `print` is not safe in a signal handler.
            os.write(2, b"\nStopping after a save. Ctrl-C again ends the run at once.\n")
        _mute_unread_streams()
        # Not SIGTERM too: schedulers and wrappers often send it twice.
        signal.signal(signal.SIGINT, signal.SIG_DFL)


class Interruption(StopRequest):
    """For a library. Where a command would end its process, this raises KeyboardInterrupt."""

    _signals = (signal.SIGINT,)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._was_asked or self.signal is not None:
            raise KeyboardInterrupt
        self.signal = number


def _mute_unread_streams() -> None:
    """Once a pipe or terminal has no reader, a line printed to it would raise, and end the work."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLERR | select.POLLHUP)
    for descriptor, _ in streams.poll(0):
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)

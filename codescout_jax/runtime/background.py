"""An event loop in a thread of its own, so that episodes go on while the main thread trains."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import closing
from typing import Any, TypeVar

from codescout_jax.errors import StoppedError

T = TypeVar("T")


class BackgroundLoop:
    """Runs coroutines for code that is not async itself."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T], stop: Callable[[], bool] = lambda: False) -> T:
        """Wait for the result. Once `stop` is true, cancel it and raise StoppedError."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        while not futures.wait([future], timeout=0.2).done:
            if stop() and future.cancel():
                raise StoppedError
        return future.result()

    def close(self) -> None:
        """Cancel what is still running, and wait for its clean-up."""
        self.run(self._drain())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _drain(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            if not task.cancelling():  # a second cancellation would cut its clean-up short
                task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_asyncgens()


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, which fails where an event loop is running already, as in a notebook."""
    with closing(BackgroundLoop()) as loop:
        return loop.run(coroutine)

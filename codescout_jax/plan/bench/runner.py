"""Run the cases in another process, so that a crash or a hang costs one case and not the rest."""

import importlib
import logging
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from codescout_jax import console
from codescout_jax.errors import CodeScoutError
from codescout_jax.runtime.devices import start_jax

CASE_SECONDS = 600.0


class Worker:
    """Calls the functions of a module in a process of its own, which a failure replaces.

    After some errors, such as a bad address, a GPU can do nothing more for that process.
    """

    def __init__(
        self, module: str = "codescout_jax.plan.bench.worker", seconds: float = CASE_SECONDS
    ) -> None:
        self._module = module
        self._seconds = seconds
        self._process: BaseProcess | None = None

    def call(self, function: str, *arguments: Any) -> Any:
        """Any failure is raised as a CodeScoutError."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._module, theirs), daemon=True)
            self._process.start()
            theirs.close()
        process = self._process
        try:
            self._pipe.send((function, arguments))
            has_answer = self._pipe.poll(self._seconds)
            too_slow = None, f"It did not end in {self._seconds:g} s."
            result, error = self._pipe.recv() if has_answer else too_slow
        except (EOFError, ConnectionError):
            process.join()
            result = None
            error = f"Its process ended with status {process.exitcode}."
        if error:
            self.close()
            raise CodeScoutError(error)
        return result

    def close(self) -> None:
        """End the process, which frees the device."""
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def run_cases(worker: Worker, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each case's result, as soon as it ends."""
    for name in names:
        start = time.monotonic()
        try:
            result = {"ok": True, **worker.call("measure", name)}
        except CodeScoutError as error:
            result = {"ok": False, "tokens_per_second": None, "error": str(error)}
        yield {"name": name, **result, "seconds": time.monotonic() - start}


def _serve(module: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Its parent ends it.
    os.dup2(2, 1)  # Kernels' libraries print, and standard output is for the results.
    logging.getLogger("codescout_jax").addHandler(console.log_handler())
    start_jax(())
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:  # Its parent was killed.
            return
        try:
            pipe.send((getattr(importlib.import_module(module), function)(*arguments), None))
        except CodeScoutError as error:
            pipe.send((None, str(error)))
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()  # Unexpected, so whoever mends it needs the place.
            pipe.send((None, f"{type(error).__name__}: {error!s:.1000}"))

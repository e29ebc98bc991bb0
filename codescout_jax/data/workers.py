"""Encode conversations on several cores. Run as a module, this file is one worker.

`multiprocessing` won't do: a fork is unsafe beside JAX's threads, and a spawn runs the caller's
script again, with its call of `train`.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from codescout_jax.chat.template import Chat
from codescout_jax.chat.words import WordEncoder
from codescout_jax.data.encoding import Written, chains
from codescout_jax.data.packed import pack
from codescout_jax.errors import CodeScoutError

SECONDS_ALONE = 3.0
"""A worker takes about this long to start, so less work than this is done without any."""
MAX_WORKERS = 12
"""The process that reads the rows can't feed more."""


class Workers:
    """Encodes the first conversations itself, and the rest in other processes."""

    def __init__(self, chat: Chat) -> None:
        self.count = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
        self._chat = chat
        self._words = WordEncoder(chat.encoder)
        self._seconds = 0.0
        self._pickled_chat = b""
        self._threads = ThreadPoolExecutor(self.count)  # Each waits on one process.
        self._of_thread = threading.local()
        self._processes: list[subprocess.Popen[bytes]] = []

    def submit(self, written: Written) -> Future[bytes]:
        """The packed row, now or later."""
        if self.count > 1 and self._seconds >= SECONDS_ALONE:
            self._pickled_chat = self._pickled_chat or pickle.dumps(self._chat)
            return self._threads.submit(self._ask, written)
        began = time.perf_counter()
        done: Future[bytes] = Future()
        done.set_result(pack(chains(self._chat, self._words, written)))
        self._seconds += time.perf_counter() - began
        return done

    def close(self) -> None:
        """Drop the work that has not begun, and end the processes."""
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.kill()
            process.communicate()

    def _ask(self, written: Written) -> bytes:
        request = pickle.dumps(written)
        if not hasattr(self._of_thread, "process"):
            self._of_thread.process = _start()
            self._processes.append(self._of_thread.process)
            request = self._pickled_chat + request
        process = self._of_thread.process
        try:
            process.stdin.write(request)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise CodeScoutError(
                f"{written.name}: the process that encoded it ended with code {process.wait()}. "
                "If memory ran out, start on fewer cores, with `taskset`."
            ) from error
        if isinstance(answer, CodeScoutError):
            raise answer
        return answer


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the parent. A worker ends with its input.
    )


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    with suppress(EOFError, BrokenPipeError):  # The parent has ended.
        chat = pickle.load(sys.stdin.buffer)
        words = WordEncoder(chat.encoder)
        while True:
            answer: Any
            try:
                answer = pack(chains(chat, words, pickle.load(sys.stdin.buffer)))
            except CodeScoutError as error:
                answer = error
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()

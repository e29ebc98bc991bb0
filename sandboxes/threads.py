"""Blocking work, kept off the event loop, that cancellation can't leave half done."""

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import TypeVar

T = TypeVar("T")


@functools.cache
def _pool(name: str, _process: int) -> ThreadPoolExecutor:
    # Never shut down: a sandbox dies with the *thread* that started it, so these must last as long as the process.
    return ThreadPoolExecutor(max_workers=32, thread_name_prefix=name)


async def call_in_thread(function: Callable[[], T], pool: str) -> T:
    return await asyncio.wrap_future(_pool(pool, os.getpid()).submit(function))


@asynccontextmanager
async def in_thread(
    manager: Callable[[], AbstractContextManager[T]], pool: str
) -> AsyncIterator[T]:
    """Enter and leave a blocking context manager on a named pool. Slow clones then can't hold up anything else."""
    stack = ExitStack()
    leaving = _pool("leave", os.getpid())
    entering = _pool(pool, os.getpid()).submit(lambda: stack.enter_context(manager()))
    try:
        yield await asyncio.wrap_future(entering)
    finally:
        if entering.done():
            await asyncio.shield(asyncio.wrap_future(leaving.submit(stack.close)))
        else:  # Cancelled on the way in: don't wait for a clone to end, but leave as soon as it has.
            entering.add_done_callback(lambda _: stack.close())

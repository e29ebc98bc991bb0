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
    """One pool for each name and process, since a forked process has none of its parent's threads.

    Pools are never shut down, because a sandbox dies with the *thread* that started it.
    """
    return ThreadPoolExecutor(max_workers=32, thread_name_prefix=name)


async def call_in_thread(function: Callable[[], T], pool: str) -> T:
    """Run a blocking function on the named pool, and wait for its result."""
    return await asyncio.wrap_future(_pool(pool, os.getpid()).submit(function))


@asynccontextmanager
async def in_thread(
    manager: Callable[[], AbstractContextManager[T]], pool: str
) -> AsyncIterator[T]:
    """Enter a blocking context manager on the named pool, and leave it on another.

    With separate pools, slow clones can't hold up anything else.
    """
    stack = ExitStack()
    leaving = _pool("leave", os.getpid())
    entering = _pool(pool, os.getpid()).submit(lambda: stack.enter_context(manager()))
    try:
        yield await asyncio.wrap_future(entering)
    finally:
        if entering.done():
            await asyncio.shield(asyncio.wrap_future(leaving.submit(stack.close)))
        else:
            # Cancelled while entering. Don't wait for a clone to end, but leave as soon as it has.
            entering.add_done_callback(lambda _: stack.close())

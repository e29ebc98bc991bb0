"""Which page of the KV cache holds what.

A full page is known by a hash of all the tokens up to its end, so any request that begins alike
finds it again: the rest of a group, or an episode's next turn.
"""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Sequence

import numpy as np

SCRATCH_PAGE = 0
"""Where padding writes."""


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """A hash of one page's tokens and of the key of the page before it."""
    return hashlib.blake2b(previous + np.array(tokens, np.int32).tobytes(), digest_size=16).digest()


class PagePool:
    """Counts each page's users. A page without any keeps its contents until it is needed."""

    def __init__(self, pages: int) -> None:
        # Least recently used first.
        self._unused = OrderedDict.fromkeys(range(SCRATCH_PAGE + 1, pages))
        self._users: Counter[int] = Counter()
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """How many pages have no user."""
        return len(self._unused)

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_by_key

    def find(self, key: bytes) -> int | None:
        """Share the page with these contents, if there still is one."""
        page = self._page_by_key.get(key)
        if page is not None:
            self._unused.pop(page, None)
            self._users[page] += 1
        return page

    def allocate(self) -> int:
        """Take the least recently used page, and forget what it held."""
        page, _ = self._unused.popitem(last=False)
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]
        self._users[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Let `find` give out this page, unless another has the same contents."""
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def release(self, pages: list[int]) -> None:
        """Give up one sequence's pages. Those that can't be found again are reused first."""
        # A sequence's end is evicted before its start, which others are likelier to want.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._unused[page] = None
                self._unused.move_to_end(page, last=page in self._key_by_page)

    def forget(self) -> None:
        """Make every page's contents unknown to `find`."""
        self._page_by_key.clear()
        self._key_by_page.clear()

"""Which server a request goes to."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence

from codescout_jax.engines.sglang.server import Server
from codescout_jax.errors import InfrastructureError

_REMEMBERED_KEYS = 65_536


class Pool:
    """Sends requests with one affinity key to one server, whose cache holds their prefix.

    A new key goes to the least busy server, and stays there while that server is up. Hashing would
    need no table, but a step has so few groups that one server would often get twice its share.
    """

    def __init__(self, servers: Sequence[Server], patience_seconds: float) -> None:
        self.servers = servers
        self._patience = patience_seconds
        self._homes: OrderedDict[str, Server] = OrderedDict()
        self._order = list(servers)

    async def choose(self, affinity: str, avoid: Collection[Server] = ()) -> Server:
        """Waits while no server is up. One in `avoid` is chosen only if there is no other."""
        deadline = time.monotonic() + self._patience
        while not any(server.up for server in self._order):
            if time.monotonic() > deadline or all(server.given_up for server in self.servers):
                problems = "\n".join(server.problem for server in self.servers)
                raise InfrastructureError(f"No SGLang server is in service.\n{problems}")
            await asyncio.sleep(0.1)
        up = [server for server in self._order if server.up]
        candidates = [server for server in up if server not in avoid] or up
        server = self._homes.pop(affinity, None)
        if server is None or server not in candidates:
            server = min(candidates, key=lambda candidate: candidate.requests)
            # It moves to the back, so that servers which are equally busy take turns.
            self._order.remove(server)
            self._order.append(server)
        if affinity:
            self._homes[affinity] = server
            if len(self._homes) > _REMEMBERED_KEYS:
                self._homes.popitem(last=False)
        return server

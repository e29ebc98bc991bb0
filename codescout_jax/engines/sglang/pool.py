"""Which server a request goes to."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence

from codescout_jax.engines.sglang.server import Server
from codescout_jax.errors import InfrastructureError

_REMEMBERED_KEYS = 65_536


class Pool:
    """A new key goes to the least busy server, and stays with that prefix cache for as long as the server is up.

    Hashing would need no table, but a step has so few groups that it would often give one server twice its share.
    """

    def __init__(self, servers: Sequence[Server], patience_seconds: float) -> None:
        self.servers = servers
        self._patience = patience_seconds
        self._homes: OrderedDict[str, Server] = OrderedDict()
        self._turn = list(servers)

    async def choose(self, affinity: str, avoid: Collection[Server] = ()) -> Server:
        """Waits while no server is up. One in `avoid` is chosen only if there is no other."""
        deadline = time.monotonic() + self._patience
        while not (up := [server for server in self._turn if server.up]):
            if time.monotonic() > deadline or all(server.given_up for server in self.servers):
                problems = "\n".join(server.problem for server in self.servers)
                raise InfrastructureError(f"No SGLang server is in service.\n{problems}")
            await asyncio.sleep(0.1)
        candidates = [server for server in up if server not in avoid] or up
        server = self._homes.pop(affinity, None)
        if server is None or server not in candidates:
            server = min(candidates, key=lambda candidate: candidate.requests)
            self._turn.remove(server)
            self._turn.append(server)  # Ties go round.
        if affinity:
            self._homes[affinity] = server
            if len(self._homes) > _REMEMBERED_KEYS:
                self._homes.popitem(last=False)
        return server

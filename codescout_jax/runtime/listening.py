"""What the proxy and a served scout share: taking a port, and checking a client's key."""

import hmac
import socket
from collections.abc import Collection

from aiohttp import web

from codescout_jax.errors import CodeScoutError


def bind(host: str, port: int, *, who: str, cure: str) -> socket.socket:
    """Take the port. It accepts nobody until a server is started on it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    bound = None
    try:
        bound = socket.socket(family)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:  # Or `::` would open every IPv4 address too.
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        bound.bind((host, port))
    except OSError as error:
        if bound:
            bound.close()
        raise CodeScoutError(f"{who} can't listen on {host}:{port}: {error}. {cure}") from error
    return bound


def has_key(request: web.Request, keys: Collection[str]) -> bool:
    """Whether it carries one of `keys`, as a bearer token or in `x-api-key`."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = [token] if scheme.lower() == "bearer" else []
    offered += request.headers.getall("x-api-key", [])
    return any(hmac.compare_digest(_bytes(one), _bytes(key)) for one in offered for key in keys)


def _bytes(key: str) -> bytes:
    """`compare_digest` refuses a string that is not ASCII."""
    return key.strip().encode(errors="surrogateescape")

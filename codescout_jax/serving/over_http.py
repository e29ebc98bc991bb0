"""`POST /v1/locate`."""

import asyncio
import ipaddress
import logging
import os
import socket
from dataclasses import asdict
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ConfigDict, ValidationError

from codescout_jax.errors import CodeScoutError
from codescout_jax.runtime import listening
from codescout_jax.serving.scout import QuestionError, Scout
from sandboxes.errors import SandboxError

logger = logging.getLogger(__name__)

KEY_VARIABLE = "CODESCOUT_SERVE_KEY"
MAX_BODY_BYTES = 4 * 2**20


class _Question(BaseModel):
    model_config = ConfigDict(extra="forbid")

    query: str
    repo: str | None = None


def bind(host: str, port: int) -> socket.socket:
    """Take the port now, before a model is loaded for nothing. It accepts nobody yet."""
    if not _is_loopback(host) and not os.environ.get(KEY_VARIABLE, "").strip():
        raise CodeScoutError(
            f"Anyone who can reach {host or 'this machine'} could search your code. "
            f"Set {KEY_VARIABLE} to a long secret, which clients then send as a bearer token."
        )
    return listening.bind(host, port, who="The scout", cure="Change --port or --host.")


async def serve(scout: Scout, bound: socket.socket) -> None:
    """Until it is cancelled."""
    key = os.environ.get(KEY_VARIABLE, "").strip()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if key and not listening.has_key(request, [key]):
            return _refusal(401, f"Send {KEY_VARIABLE} as a bearer token.")
        if not key and not _is_local(request):
            return _refusal(403, f"Without {KEY_VARIABLE}, only requests to localhost are served.")
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return _refusal(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB.")
        except web.HTTPClientError as error:
            return _refusal(error.status, "The one route is POST /v1/locate.")

    async def locate(request: web.Request) -> web.Response:
        try:
            question = _Question.model_validate_json((await request.read()).decode("utf-8-sig"))
        except (ValidationError, UnicodeError) as error:
            return _refusal(400, f'The body must be JSON such as {{"query": "…"}}. {_fault(error)}')
        try:
            answer = await asyncio.to_thread(scout.locate, question.query, question.repo)
        except QuestionError as error:
            return _refusal(400, str(error))
        except (CodeScoutError, SandboxError, OSError) as error:
            logger.warning("A question failed. %s", error)
            return _refusal(503, str(error))
        return web.json_response(asdict(answer))

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/v1/locate", locate)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        site = web.SockSite(runner, bound)
        await site.start()
        logger.info("The scout is listening at %s/v1/locate", site.name.rstrip("/"))
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()


def _is_local(request: web.Request) -> bool:
    """A web page can have a browser call loopback, but not under loopback's name."""
    urls = (f"//{request.host}", request.headers.get("Origin", "//localhost"))
    try:
        return all(_is_loopback(urlsplit(url).hostname or "") for url in urls)
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _fault(error: ValidationError | UnicodeError) -> str:
    if isinstance(error, UnicodeError):
        return "It is not UTF-8."
    problem = error.errors()[0]
    return ": ".join([*(f"{part!s:.80}" for part in problem["loc"]), problem["msg"]])


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)

"""The proxy's routes.

Each is served under `/v1`, and under `/tags/TAGS/v1` for agents that let you set only a URL.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import Sequence
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from codescout_jax.config.proxy import ProxySettings
from codescout_jax.errors import InfrastructureError
from codescout_jax.proxy import reports, status
from codescout_jax.proxy.apis.api import RECEIPT_HEADER, Exchange
from codescout_jax.proxy.apis.chat import ChatExchange
from codescout_jax.proxy.apis.messages import MessagesExchange, TokenCount
from codescout_jax.proxy.apis.responses import ResponsesExchange
from codescout_jax.proxy.completions import Admitted, Answer, Completions
from codescout_jax.proxy.setup import ProxySetup
from codescout_jax.proxy.store import Store
from codescout_jax.proxy.wire import (
    RefusalError,
    Report,
    checked,
    read_json,
    read_tags,
)
from codescout_jax.runtime.listening import bind, has_key

logger = logging.getLogger(__name__)

TAGS_HEADER = "X-CodeScout-Tags"
_GRACE_SECONDS = 2.0
"""For the requests in flight when the run ends."""


def take_port(settings: ProxySettings) -> socket.socket:
    """Bind the proxy's port, or say which setting to change."""
    return bind(settings.host, settings.port, who="The proxy", cure="Set proxy.port or proxy.host.")


def _api_of(request: web.Request) -> type[Exchange]:
    if request.path.endswith("/v1/responses"):
        return ResponsesExchange
    is_messages = request.path.endswith(("/v1/messages", "/v1/messages/count_tokens"))
    return MessagesExchange if is_messages else ChatExchange


class Server:
    """The HTTP side of the proxy. Every request must carry one of `keys`."""

    def __init__(
        self, setup: ProxySetup, completions: Completions, store: Store, keys: Sequence[str]
    ) -> None:
        self._setup = setup
        self._env = setup.env
        self._completions = completions
        self._store = store
        self._keys = keys
        self._names = list(dict.fromkeys(["policy", setup.model_name, *setup.proxy.aliases]))
        self._runner: web.AppRunner | None = None
        self._last_warning = ""
        self.url = ""
        self.step = 0
        """The step whose weights are being served."""
        self.changed = asyncio.Event()
        """Set when there may be something new for the trainer: a report, or a broken engine."""

    async def start(self) -> None:
        """Open the port, and set `url`."""
        limit = int(self._setup.proxy.max_request_mb * 2**20)
        app = web.Application(middlewares=[self._authorize_and_handle], client_max_size=limit)
        for prefix in ("/v1", "/tags/{tags:.+}/v1"):
            for route in ("chat/completions", "messages", "responses"):
                app.router.add_post(f"{prefix}/{route}", self._call)
            app.router.add_post(f"{prefix}/messages/count_tokens", self._count_tokens)
            app.router.add_post(f"{prefix}/reports", self._report)
            app.router.add_get(f"{prefix}/status", self._status)
            app.router.add_get(f"{prefix}/models", self._models)
            app.router.add_get(f"{prefix}/models/{{name:.+}}", self._model)
        bound = take_port(self._setup.proxy)
        host, port = bound.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=_GRACE_SECONDS
        )
        await self._runner.setup()
        await web.SockSite(self._runner, bound, backlog=1024).start()

    async def close(self) -> None:
        """Give the requests in flight a moment to finish, and close the port."""
        if self._runner:
            await self._runner.cleanup()

    @web.middleware
    async def _authorize_and_handle(
        self, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        try:
            self._check_key(request)
            return await handler(request)
        except (RefusalError, InfrastructureError, web.HTTPClientError) as error:
            refusal = self._as_refusal(request, error)
            response = web.json_response(
                _api_of(request).error_body(refusal), status=refusal.status
            )
            if request.content.exception():  # The client must not reuse a broken connection.
                response.force_close()
            return response

    def _check_key(self, request: web.Request) -> None:
        if not has_key(request, self._keys):
            message = "Send the run's CODESCOUT_PROXY_KEY as the API key."
            raise RefusalError(401, "invalid_api_key", message)

    def _as_refusal(self, request: web.Request, error: Exception) -> RefusalError:
        if isinstance(error, web.HTTPClientError):
            message = (
                f"There is no {request.method} {request.path:.200}. The routes are "
                "POST /v1/chat/completions, POST /v1/messages, POST /v1/responses, "
                "POST /v1/reports, GET /v1/models and GET /v1/status."
            )
            return RefusalError(error.status, "unknown_route", message)
        if isinstance(error, RefusalError):
            refusal = error
        else:
            refusal = RefusalError(503, "unavailable", str(error))
        if refusal.status >= 500 and str(refusal) != self._last_warning:
            self._last_warning = str(refusal)
            logger.warning("The proxy is refusing calls. %s", refusal)
        return refusal

    async def _body(self, request: web.Request) -> dict[str, Any]:
        megabytes = self._setup.proxy.max_request_mb
        too_large = f"The request is larger than proxy.max_request_mb, {megabytes:g} MiB."
        if (request.content_length or 0) > request.client_max_size:
            raise RefusalError(413, "request_too_large", too_large)
        try:
            return read_json(await request.read())
        except web.HTTPRequestEntityTooLarge as error:
            raise RefusalError(413, "request_too_large", too_large) from error
        except (web.RequestPayloadError, HttpProcessingError) as error:
            message = f"The body can't be read: {error!s:.200}"
            raise RefusalError(400, "invalid_body", message) from error

    async def _call(self, request: web.Request) -> web.StreamResponse:
        exchange = _api_of(request)(await self._body(request))
        self._check_name(exchange.request.model)
        url_tags = request.match_info.get("tags", "")
        header_tags = request.headers.getall(TAGS_HEADER, [])
        tags = {*exchange.request.tags, *read_tags([url_tags, *header_tags])}
        receipt = exchange.receipt_prefix + secrets.token_hex(16)
        try:
            job = await self._completions.admit(exchange.request, sorted(tags), receipt)
        except RefusalError as refusal:
            if not exchange.refuses_in_stream(refusal):
                raise
            await exchange.open(request, receipt)
            await exchange.fail(refusal)
            return exchange.response
        if exchange.request.stream:
            return await self._stream(request, exchange, job)
        body = exchange.whole(job, await self._answer(job, None))
        return web.json_response(body, headers={RECEIPT_HEADER: receipt})

    async def _stream(
        self, request: web.Request, exchange: Exchange, job: Admitted
    ) -> web.StreamResponse:
        keep_alive = asyncio.create_task(exchange.keep_alive())
        try:
            await exchange.open(request, job.receipt)
            await exchange.begin(job)
            try:
                answer = await self._answer(job, exchange)
                await exchange.show(answer.reply)
                await exchange.finish(job, answer)
            except InfrastructureError as error:
                await exchange.fail(self._as_refusal(request, error))
        except ConnectionError:
            logger.debug("The client of %s has gone.", job.receipt)
        finally:
            keep_alive.cancel()
        return exchange.response

    async def _answer(self, job: Admitted, stream: Exchange | None) -> Answer:
        try:
            return await self._completions.answer(job, stream.show if stream else None)
        finally:
            if self._completions.failure:
                self.changed.set()

    async def _count_tokens(self, request: web.Request) -> web.Response:
        asked = TokenCount(await self._body(request)).request
        self._check_name(asked.model)
        return web.json_response({"input_tokens": await self._completions.count(asked)})

    async def _report(self, request: web.Request) -> web.Response:
        if self._env.agent:
            message = "This run scores its own agents, with env.grader."
            raise RefusalError(403, "graded_by_trainer", message)
        report = checked(Report, await self._body(request))
        group_by = self._env.group_by
        size = self._setup.rollout.group_size
        try:
            filed = await self._store.run(reports.file_report, report, group_by, size, {})
            return web.json_response(filed)
        finally:
            self.changed.set()  # The report is filed even if the client has gone.

    async def _status(self, request: web.Request) -> web.Response:
        own = {
            "step": self.step,
            "steps": self._setup.batching.batches * self._setup.batching.steps,
            "generating": self._completions.generating,
        }
        counts = await self._store.run(status.status, self._setup.rollout)
        return web.json_response(own | counts | {"ignored_settings": self._completions.ignored})

    async def _models(self, request: web.Request) -> web.Response:
        models = [self._describe(name) for name in self._names]
        return web.json_response({"object": "list", "data": models})

    async def _model(self, request: web.Request) -> web.Response:
        self._check_name(request.match_info["name"])
        return web.json_response(self._describe(request.match_info["name"]))

    def _describe(self, name: str) -> dict[str, Any]:
        context = self._completions.context
        return {
            "id": name,
            "object": "model",
            "created": 0,
            "owned_by": "codescout",
            "max_model_len": context,
        }

    def _check_name(self, name: str) -> None:
        if self._setup.proxy.aliases and name not in self._names:
            message = (
                f"There is no model {name!r:.100}. "
                f"Ask for one of {self._names}, or add it to proxy.aliases."
            )
            raise RefusalError(404, "model_not_found", message, "model")

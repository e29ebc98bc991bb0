"""A server for faults that the real one can't be made to produce.

Its replies have the form of recorded ones.
"""

import asyncio
import contextlib
from collections import deque

from aiohttp import web
from aiohttp.test_utils import TestServer

from codescout_jax.engines.sglang.client import WARM_UP
from codescout_jax.models import tiny
from tests.engines.sglang.helpers import make_engine

LENGTH = {"type": "length", "length": 1}
ABORT = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}


def reply(tokens, finish=LENGTH, logprob=-1.0, **meta):
    scored = [[logprob, token, None] for token in tokens]
    return {
        "output_ids": list(tokens),
        "meta_info": {"finish_reason": finish, "output_token_logprobs": scored, **meta},
    }


class StandIn:
    """`script` holds the next answers to /generate: a body, a status, or an event to wait for."""

    def __init__(self, *script, jax=False, **flags):
        self.script, self.jax, self.flags = deque(script), jax, flags
        self.version, self.update_status = "default", 200
        self.requests, self.aborted, self.loaded = [], [], []
        self.warm_ups, self.compiled, self.load_seconds = [], asyncio.Event(), 0
        self.compiled.set()

    def application(self):
        prefix = "/get_" if self.jax else "/"
        application = web.Application()
        application.add_routes(
            [
                web.get(f"{prefix}model_info", self.model_info),
                web.get(f"{prefix}server_info", self.server_info),
                web.get("/health_generate", self.health),
                web.post("/continue_generation", self.nothing),
                web.post("/flush_cache", self.nothing),
                web.post("/load_lora_adapter", self.nothing),
                web.post("/abort_request", self.abort),
                web.post("/update_weights_from_disk", self.update),
                web.post("/generate", self.generate),
            ]
        )
        return application

    async def nothing(self, _):
        return web.Response()

    async def health(self, _):
        # This route can kill a real sglang-jax that is busy.
        return web.Response(status=500 if self.jax else 200)

    async def model_info(self, _):
        return web.json_response({} if self.jax else {"weight_version": self.version})

    async def server_info(self, _):
        return web.json_response(
            {"model_path": str(tiny.cached_folder()), "max_req_input_len": 1018, **self.flags}
        )

    async def abort(self, request):
        self.aborted.append(await request.json())
        return web.Response()

    async def update(self, request):
        body = await request.json()
        if self.update_status != 200:
            return web.json_response(
                {"success": False, "message": "No room."}, status=self.update_status
            )
        await asyncio.sleep(self.load_seconds)
        self.version = body["weight_version"]
        self.loaded.append(body["model_path"])
        return web.json_response({"success": True})

    async def generate(self, request):
        body = await request.json()
        if body.get("rid", "").startswith(WARM_UP):
            self.warm_ups.append(body["sampling_params"])
            await self.compiled.wait()
            return web.json_response(reply([9, 9]))
        if "logprob_start_len" in body:  # The start-up proof, which the real servers' tests cover.
            return web.json_response(
                reply([], input_token_logprobs=[[-1.0, t, None] for t in body["input_ids"]])
            )
        self.requests.append(body)
        answer = self.script.popleft() if self.script else None
        if isinstance(answer, int):
            return web.json_response({"error": {"message": "Out of order."}}, status=answer)
        if isinstance(answer, asyncio.Event):
            await answer.wait()
        if not isinstance(answer, dict):
            answer = reply(
                [9] * body["sampling_params"]["max_new_tokens"], weight_version=self.version
            )
        return web.json_response(answer)


@contextlib.asynccontextmanager
async def attached(folder, *stand_ins, training=False, **settings):
    async with contextlib.AsyncExitStack() as stack:
        for stand_in in stand_ins:
            stand_in.http = await stack.enter_async_context(
                TestServer(stand_in.application(), host="127.0.0.1")
            )
        urls = [str(stand_in.http.make_url("/")) for stand_in in stand_ins]
        engine = make_engine(folder, training=training, urls=urls, **settings)
        await engine.start()
        stack.push_async_callback(engine.close)
        yield engine

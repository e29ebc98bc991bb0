import asyncio
import functools
import json
from contextlib import asynccontextmanager
from unittest import mock

import aiohttp
import numpy as np

from codescout_jax.config.load import load_config
from codescout_jax.engines.protocol import Generation
from codescout_jax.proxy.service import Proxy
from codescout_jax.proxy.setup import ProxySetup
from tests.chat.helpers import tiny_chat

KEY = "test-key-4f9c"
HEADERS = {"Authorization": f"Bearer {KEY}"}


def sync(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        return asyncio.run(asyncio.wait_for(test(*args, **kwargs), 550))

    return run


def user(text):
    return [{"role": "user", "content": text}]


class ScriptedEngine:
    """Writes `script(prompt text)`, given as text or ids, and an end token.

    It can go on from any part of that.
    """

    max_tokens = 2**20

    def __init__(self, chat, script):
        self.chat, self.script, self.version = chat, script, 0
        self.requests, self.running = [], 0
        self.permits = None
        """A semaphore, when a test wants to let requests through one by one."""

    async def generate(self, request):
        self.requests.append(request)
        self.running += 1
        try:
            await (self.permits.acquire() if self.permits else asyncio.sleep(0))
        finally:
            self.running -= 1
        encoder = self.chat.encoder
        header = encoder.encode("<|im_start|>assistant\n")
        start = np.flatnonzero(request.prompt == header[0])[-1] + len(header)
        reply = self.script(encoder.decode(request.prompt[:start]))
        whole = np.array(
            [*(encoder.encode(reply) if isinstance(reply, str) else reply), self.chat.end_id],
            np.int32,
        )
        tokens = whole[len(request.prompt) - start :][: request.max_new_tokens]
        finish = "stop" if tokens[-1] == self.chat.end_id else "length"
        return Generation(
            tokens, -tokens.astype(np.float32) / 1000, np.full_like(tokens, self.version), finish
        )


class Client:
    def __init__(self, proxy, engine, session):
        self.proxy, self.engine, self.session = proxy, engine, session

    async def post(self, route, body, **options):
        async with self.session.post(route, json=body, **options) as response:
            return response.status, await response.json()

    async def chat(self, messages="hi", **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        code, body = await self.post(
            "/v1/chat/completions", {"model": "policy", "messages": messages, **fields}
        )
        assert code == 200, body
        return body

    async def report(self, name, score=0, group="g", **fields):
        return await self.post(
            "/v1/reports", {"id": name, "score": score, "group": group, **fields}
        )

    async def attempt(self, name, score=0, group="g", **fields):
        receipt = (await self.chat(name))["id"]
        code, body = await self.report(name, score, group, receipts=[receipt], **fields)
        assert code == 200, body
        return body

    async def pair(self, name):
        for score in (0, 1):
            await self.attempt(f"{name}{score}", score, name)

    async def status(self):
        async with self.session.get("/v1/status") as response:
            status = await response.json()
        for account in (status["calls"], status["tokens"], status["reports"]):
            assert account["total"] == account["trained"] + account["waiting"] + sum(
                account["dropped"].values()
            )
        return status

    async def publish(self, version):
        self.engine.version = version
        await self.proxy.serve(version)

    async def step(self, batch):
        """As the loop does, with every episode trained."""
        groups = await self.proxy.take(batch)
        await self.proxy.record_outcomes(dict.fromkeys(report_ids(groups), "trained"))
        await self.publish(batch + 1)
        return groups


def report_ids(groups):
    return [episode.info["report"] for group in groups for episode in group.episodes]


@asynccontextmanager
async def serving(
    folder, *overrides, script=lambda prompt: "ok", chat=None, step=0, key=KEY, task=None
):
    """A running proxy and a client of it. With `task`, it launches env.agent on that task."""
    task_at = None if task is None else lambda place: task
    config = load_config("external_smoke", [f"run_dir={folder}", "proxy.port=0", *overrides])
    engine = ScriptedEngine(chat or tiny_chat(), script)
    engine.version = step
    with mock.patch.dict("os.environ", CODESCOUT_PROXY_KEY=key):
        proxy = Proxy(ProxySetup.of(config, config.env), engine.chat, engine, task_at)
        try:
            await proxy.serve(step)
            async with aiohttp.ClientSession(proxy.server.url, headers=HEADERS) as session:
                yield Client(proxy, engine, session)
        finally:
            await proxy.close()


async def events(response):
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def joined(chunks, name):
    return "".join(choice["delta"].get(name, "") for chunk in chunks for choice in chunk["choices"])


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.05)

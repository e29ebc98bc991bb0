"""The engine against two real servers, which all of these tests share."""

import asyncio
import itertools
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import pytest

from codescout_jax.config.load import load_config
from codescout_jax.engines.sglang import engine as engine_module
from codescout_jax.engines.sglang import sync, weights
from codescout_jax.engines.sglang.checks import sglang_checks
from codescout_jax.engines.sglang.client import KEY_VARIABLE
from codescout_jax.errors import CodeScoutError
from tests.engines.sglang.helpers import (
    alive,
    changed,
    expected_logprobs,
    make_engine,
    request,
    sglang_python,
    until,
)
from tests.models.helpers import load

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("sglang"), pytest.mark.timeout(900)]

# A short original context makes YaRN move every log-probability, so each comparison also proves
# that it arrived.
YARN = {"yarn": {"factor": 4.0, "original_context": 64}}
RUNNING_AT_ONCE = 4


@dataclass
class Rig:
    engine: engine_module.SGLangEngine
    runner: asyncio.Runner
    folder: Path
    models: list

    async def update(self):
        self.models.append(changed(self.models[0], seed=len(self.models)))
        await self.engine.update_weights(self.models[-1], len(self.models) - 1)

    async def check(self, asked, engine=None):
        """Generates, and holds the result to the trainer's own numbers."""
        generation = await (engine or self.engine).generate(asked)
        self.compare(asked, generation)
        return generation

    def compare(self, asked, generation):
        np.testing.assert_allclose(
            generation.logprobs, expected_logprobs(self.models, asked, generation), atol=1e-4
        )

    @property
    def key(self):
        return psutil.Process(self.engine.servers[0].process.pid).environ()[KEY_VARIABLE]

    def attach(self, folder, **options):
        return make_engine(
            folder,
            **{"model": YARN, "urls": [s.client.url for s in self.engine.servers], **options},
        )

    async def restore(self):
        """After another engine has used the servers."""
        await self.update()
        self.engine.drain_metrics()


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    arguments = [f"--max-running-requests={RUNNING_AT_ONCE}"]
    engine = make_engine(
        folder, model=YARN, servers=2, python=sglang_python(), server_args=arguments
    )
    models = [load("tiny-random", **YARN)]
    before = set(psutil.Process().children(recursive=True))
    with asyncio.Runner() as runner:
        try:
            runner.run(engine.start())
            runner.run(engine.update_weights(models[0], 0))
            yield Rig(engine, runner, folder, models)
        finally:
            started = set(psutil.Process().children(recursive=True)) - before
            runner.run(engine.close())
        runner.run(until(lambda: not alive(started), 30))
    assert [path.name for path in folder.iterdir()] == ["logs"]


def test_a_warm_prompt_gets_the_new_weights(rig):
    async def scenario():
        asked = request(range(100), affinity="warm")
        await rig.check(asked)
        rig.engine.drain_metrics()
        await rig.check(asked)
        assert rig.engine.drain_metrics()["engine/cached_tokens"] >= 99
        await rig.update()
        assert set((await rig.check(asked)).versions) == {len(rig.models) - 1}
        assert len(list(rig.folder.glob("*/*/model.safetensors"))) == 1

    rig.runner.run(scenario())


def test_it_stops_only_where_it_is_told_to_and_fills_the_whole_context(rig):
    async def scenario():
        assert rig.engine.max_tokens == 256
        assert len((await rig.check(request(np.arange(255), tokens=1))).tokens) == 1
        # At this temperature the model's own end token, at which the server stops unasked, turns
        # up in most runs of 250.
        for _ in range(20):
            generation = await rig.check(request([1], tokens=255, temperature=5.0))
            assert (len(generation.tokens), generation.finish) == (255, "length")
            if 258 in generation.tokens[:-1]:
                break
        else:
            pytest.fail("the end token was never drawn")
        generation = await rig.check(
            request(tokens=200, stop=tuple(range(0, 264, 4)), temperature=5.0)
        )
        assert generation.finish == "stop"
        assert np.flatnonzero(generation.tokens % 4 == 0).tolist() == [len(generation.tokens) - 1]

    rig.runner.run(scenario())


def test_an_update_loses_no_running_or_queued_request(rig):
    async def scenario():
        asked = [
            request([n, 2, 3], tokens=120 + 8 * n, affinity=str(n % 2))
            for n in range(4 * RUNNING_AT_ONCE)
        ]
        jobs = [asyncio.create_task(rig.engine.generate(one)) for one in asked]
        await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        first = len(rig.models) - 1
        await rig.update()
        await rig.update()
        generations = await asyncio.gather(*jobs)
        for one, generation in zip(asked, generations, strict=True):
            assert len(generation.tokens) == one.max_new_tokens
            assert (np.diff(generation.versions) >= 0).all()
            rig.compare(one, generation)
        assert any(g.versions[0] == first < g.versions[-1] for g in generations), "none was running"
        assert any(g.versions[0] > first for g in generations), "none was queued"
        metrics = rig.engine.drain_metrics()
        assert metrics["engine/retries"] == metrics["engine/server_failures"] == 0

    rig.runner.run(scenario())


def test_an_update_outwaits_a_request_that_the_engine_did_not_send(rig, monkeypatch):
    """A health check is one such, and a server refuses to flush its cache while any is running."""
    server, strays = rig.engine.servers[0], []
    call = server.client._call

    async def with_a_stray_request(route, *args, **options):
        if route.startswith("/flush_cache"):
            strays.append(
                asyncio.create_task(server.client.generate("stray", [1], {"max_new_tokens": 200}))
            )
            await asyncio.sleep(0.1)
        return await call(route, *args, **options)

    async def scenario():
        await rig.update()
        assert len(await asyncio.gather(*strays)) == 1
        assert server.up

    monkeypatch.setattr(server.client, "_call", with_a_stray_request)
    rig.runner.run(scenario())


def test_a_partial_checkpoint_reaches_no_server(rig, monkeypatch):
    whole = sync.host_tensors
    monkeypatch.setattr(sync, "host_tensors", lambda *args: itertools.islice(whole(*args), 1, None))
    with pytest.raises(CodeScoutError, match=r"1 missing, such as model\."):
        rig.runner.run(rig.engine.update_weights(changed(rig.models[0], 99), 99))
    assert set(rig.runner.run(rig.check(request())).versions) == {len(rig.models) - 1}


def test_the_proof_catches_a_tensor_that_the_server_passes_over(rig, tmp_path, monkeypatch):
    """Without `verify`, the real server loads a partial checkpoint and reports success."""
    whole, lost = sync.host_tensors, "model.layers.1.mlp.up_proj.weight"
    monkeypatch.setenv(KEY_VARIABLE, rig.key)

    async def scenario():
        engine = rig.attach(tmp_path)
        await engine.start()
        try:
            with (
                monkeypatch.context() as patch,
                pytest.raises(CodeScoutError, match="does not use all of them"),
            ):
                patch.setattr(
                    sync,
                    "host_tensors",
                    lambda *args: [t for t in whole(*args) if t[0] != lost],
                )
                patch.setattr(weights, "verify", lambda *args: None)
                await engine.update_weights(rig.models[-1], 0)
        finally:
            await engine.close()
            await rig.restore()

    rig.runner.run(scenario())


def test_attaching_wakes_a_paused_server_and_a_hung_one_costs_no_request(
    rig, tmp_path, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, rig.key)
    # Only the children are frozen, so its HTTP front goes on answering.
    frozen = psutil.Process(rig.engine.servers[0].process.pid).children()

    async def scenario():
        engine = rig.attach(tmp_path, hang_timeout_seconds=10)
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {rig.key}"}, raise_for_status=True
        ) as http:
            await http.post(
                f"{rig.engine.servers[0].client.url}/pause_generation", json={"mode": "retract"}
            )
        await engine.start()
        try:
            await engine.update_weights(rig.models[-1], len(rig.models) - 1)
            for process in frozen:
                process.suspend()
            await asyncio.gather(*(rig.check(request(affinity=str(n)), engine) for n in range(4)))
            assert not engine.servers[0].up
            rig.models.append(changed(rig.models[0], seed=len(rig.models)))
            await engine.update_weights(rig.models[-1], len(rig.models) - 1)
            for process in frozen:
                process.resume()
            await until(lambda: all(server.up for server in engine.servers))
            for generation in await asyncio.gather(
                *(rig.check(request(), engine) for _ in range(2))
            ):
                assert set(generation.versions) == {len(rig.models) - 1}
        finally:
            for process in frozen:
                process.resume()
            await engine.close()
            await rig.restore()

    rig.runner.run(scenario())


def test_evaluation_uses_what_the_servers_hold(rig, tmp_path):
    async def scenario():
        engine = rig.attach(tmp_path, training=False)
        await engine.start()
        try:
            generation = await engine.generate(asked := request())
        finally:
            await engine.close()
        np.testing.assert_allclose(
            generation.logprobs, expected_logprobs(rig.models[-1:], asked, generation), atol=1e-4
        )

    rig.runner.run(scenario())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model": {}}, "other RoPE settings"), ({"context": 1024}, "rollout.context is 1024")],
)
def test_a_server_that_does_not_suit_the_run_is_refused(rig, tmp_path, options, message):
    with pytest.raises(CodeScoutError, match=message):
        rig.runner.run(rig.attach(tmp_path, **options).start())
    assert not list(tmp_path.iterdir())


def test_doctor_looks_at_the_servers(rig):
    urls = [server.client.url for server in rig.engine.servers]

    def checks(*overrides):
        config = load_config("smoke", ["engine.kind=sglang", f"engine.urls={urls}", *overrides])
        return dict(sglang_checks(config.engine, config.model, context=256, training=True))

    with_yarn = checks(f"model.yarn={YARN['yarn']}")
    assert all("running" in with_yarn[url]() for url in urls)
    with pytest.raises(CodeScoutError, match="other RoPE settings"):
        checks()[urls[0]]()


def test_the_key_stays_secret_and_every_listener_is_on_loopback(rig):
    assert not any(rig.key in log.read_text() for log in (rig.folder / "logs").iterdir())
    server = psutil.Process(rig.engine.servers[0].process.pid)
    family = [server, *server.children(recursive=True)]
    assert not any(rig.key in " ".join(process.cmdline()) for process in family)
    listening = {
        c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}


def test_a_killed_server_costs_no_request_and_returns_with_the_current_weights(rig):
    async def scenario():
        victim = rig.engine.servers[0]
        family = psutil.Process(victim.process.pid).children(recursive=True)
        asked = [request([n, 2], tokens=100, affinity=str(n)) for n in range(6)]
        jobs = [asyncio.create_task(rig.engine.generate(one)) for one in asked]
        await asyncio.sleep(0)
        assert victim.requests == 3
        os.kill(victim.process.pid, signal.SIGKILL)
        await rig.update()  # It misses this one.
        for one, generation in zip(asked, await asyncio.gather(*jobs), strict=True):
            assert len(generation.tokens) == 100
            rig.compare(one, generation)
        await until(lambda: rig.engine.drain_metrics()["engine/server_recoveries"])
        assert not alive(family)
        jobs = [asyncio.create_task(rig.check(request())) for _ in range(2)]
        await asyncio.sleep(0)
        assert victim.requests == 1
        for generation in await asyncio.gather(*jobs):
            assert set(generation.versions) == {len(rig.models) - 1}

    rig.runner.run(scenario())

"""LoRA on a real server."""

import asyncio
import os
import signal
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest

from tests.engines.sglang.helpers import (
    expected_logprobs,
    make_engine,
    request,
    sglang_python,
    until,
)
from tests.models.helpers import load

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("lora"), pytest.mark.timeout(900)]

# Each target has a sibling that SGLang fuses with it, and the scale is not 1.
LORA = {"lora": {"rank": 4, "alpha": 6, "targets": ["q_proj", "o_proj", "up_proj"]}}


def nudged(model, size, seed):
    random = np.random.default_rng(seed)
    return model.with_weights(
        {
            name: old + random.normal(0, size, old.shape).astype(np.float32)
            if "lora" in name
            else old
            for name, old in model.weights().items()
        }
    )


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    engine = make_engine(folder, model=LORA, servers=1, python=sglang_python())
    models = [load("tiny-random", **LORA)]

    async def update(size):
        models.append(nudged(models[0], size, seed=len(models)))
        await engine.update_weights(models[-1], len(models) - 1)

    with asyncio.Runner() as runner:
        try:
            runner.run(engine.start())
            runner.run(engine.update_weights(models[0], 0))
            yield SimpleNamespace(
                engine=engine, run=runner.run, models=models, update=update, folder=folder
            )
        finally:
            runner.run(engine.close())


def gap(models, asked, generation):
    return np.abs(generation.logprobs - expected_logprobs(models, asked, generation)).mean()


def test_after_a_small_update_the_gap_is_as_small_as_before(rig):
    async def scenario():
        asked = request(range(100), tokens=150, affinity="warm")

        async def draw():
            return await asyncio.gather(*(rig.engine.generate(asked) for _ in range(6)))

        def mean_gap(models, generations):
            return np.mean([gap(models, asked, generation) for generation in generations])

        before = mean_gap(rig.models, await draw())
        await rig.update(size=1e-4)
        generations = await draw()
        after = mean_gap(rig.models, generations)
        if_it_lagged = mean_gap([rig.models[0]] * 2, generations)
        print(f"gap before {before:.2g}, after {after:.2g}; the update is {if_it_lagged:.2g}")
        assert {version for own in generations for version in own.versions} == {1}
        assert after < 1.5 * before < if_it_lagged / 20  # Two means of rounding errors.

    rig.run(scenario())


def test_updates_lose_no_request_and_leave_one_adapter(rig):
    async def scenario():
        server = rig.engine.servers[0]
        asked = [request([n, 2, 3], tokens=30 + 30 * n) for n in range(8)]
        jobs = [asyncio.create_task(rig.engine.generate(one)) for one in asked]
        abandoned = asyncio.create_task(rig.engine.generate(request(tokens=250)))
        await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        abandoned.cancel()
        await rig.update(size=0.05)
        await rig.update(size=0.05)
        generations = await asyncio.gather(*jobs)
        assert any(own.versions[0] < own.versions[-1] for own in generations), "none was running"
        assert max(map(gap, [rig.models] * 8, asked, generations)) < 1e-5
        assert rig.engine.drain_metrics()["engine/server_failures"] == 0
        async with aiohttp.request("GET", f"{server.client.url}/v1/models") as response:
            served = (await response.json())["data"]
        assert [model["id"] for model in served[1:]] == [server.adapter]
        files = sorted(path.name for path in rig.folder.glob("*/*/*.safetensors"))
        assert files == ["adapter_model.safetensors", "model.safetensors"]

    rig.run(scenario())


def test_a_killed_server_returns_with_the_current_adapter(rig):
    async def scenario():
        os.kill(rig.engine.servers[0].process.pid, signal.SIGKILL)
        await until(lambda: not rig.engine.servers[0].up)
        await rig.update(size=0.05)
        generation = await rig.engine.generate(asked := request())
        assert set(generation.versions) == {len(rig.models) - 1}
        assert gap(rig.models, asked, generation) < 1e-5

    rig.run(scenario())

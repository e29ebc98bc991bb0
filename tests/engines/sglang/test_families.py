"""Real servers for Qwen2.5, for Qwen3.5 with its kernels interpreted, and for replayed routing."""

import asyncio
import base64
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from codescout_jax.chat.template import Chat
from codescout_jax.config.rollout import Sampling
from codescout_jax.engines.sglang.client import ServerError
from codescout_jax.episodes.forest import pack
from codescout_jax.episodes.records import Episode
from codescout_jax.errors import CodeScoutError
from codescout_jax.rollout.policies import EpisodeKey, TokenPolicy
from tests.engines.sglang.helpers import (
    changed,
    expected_logprobs,
    make_engine,
    request,
    sglang_python,
)
from tests.engines.sglang.stand_in import ABORT, StandIn, attached, reply
from tests.engines.sglang.test_adapters import nudged
from tests.models.helpers import load, save_reference
from tests.models.test_published import save_published
from tests.training.helpers import TEMPERATURE, make_learner

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SMALL_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "initializer_range": 0.1,
}


@asynccontextmanager
async def serving(folder, model, lora=None, **settings):
    source = {"path": str(folder), "lora": lora}
    engine = make_engine(folder, model=source, servers=1, python=sglang_python(), **settings)
    try:
        await engine.start()
        await engine.update_weights(model, 0)
        yield engine
    finally:
        await engine.close()


@pytest.mark.integration
@pytest.mark.timeout(900)
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
@pytest.mark.slow
def test_a_server_samples_from_the_weights_and_adapters_that_it_is_sent(tmp_path, family):
    lora = None
    if family == "qwen2":
        save_reference(tmp_path, family, **SIZES)
    else:
        save_published(tmp_path, family, **SIZES, **SMALL_HYBRID)
        lora = {"rank": 4, "targets": ["q_proj", "in_proj_qkv", "out_proj"]}
    first = changed(load(tmp_path, lora=lora), 0)  # Not what the server starts with.
    models = [first, nudged(first, 0.05, 1) if lora else changed(first, 1)]

    async def main():
        async with serving(tmp_path, first, lora) as engine:
            before = await engine.generate(request(range(70)))
            await engine.update_weights(models[1], 1)
            return before, await engine.generate(request(range(70)))

    for version, drawn in enumerate(asyncio.run(main())):
        assert set(drawn.versions) == {version}
        expected = expected_logprobs(models, request(range(70)), drawn)
        np.testing.assert_allclose(drawn.logprobs, expected, atol=1e-4)
        lagging = expected_logprobs(models[::-1], request(range(70)), drawn)
        assert np.abs(drawn.logprobs - lagging).mean() > 0.01


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_a_servers_routing_reaches_the_trainer_turn_by_turn(tmp_path):
    reference = save_reference(tmp_path, "qwen3_moe", **SIZES)

    async def main():
        async with serving(tmp_path, load(tmp_path), replay_routing=True) as engine:
            policy = TokenPolicy(
                EpisodeKey("g", (0,)),
                engine=engine,
                chat=Chat.load(tmp_path),
                sampling=Sampling(temperature=TEMPERATURE),
                context=128,
                max_new_tokens=12,
            )
            messages = [{"role": "user", "content": "Where?"}]
            messages += [(await policy.reply(messages, [])).message(), messages[0]]
            await policy.reply(messages, [])
            return Episode("t", policy.calls)

    learner, _ = make_learner(tmp_path)
    forest, used = pack([asyncio.run(main())], learner.compute.layout.budgets)
    output = reference(torch.tensor(forest.tokens[:, :used]).long(), output_router_logits=True)
    expected = torch.stack(output.router_logits, dim=1).topk(2).indices
    np.testing.assert_array_equal(np.sort(forest.routes[0, :used]), np.sort(expected))

    def gap(forest):
        gaps = np.abs(learner.logprobs(forest) - forest.targets.sampler_logprob)
        return gaps[forest.targets.place >= 0].mean()

    assert gap(forest) < 1e-4
    # A router that has drifted, as it does while an episode goes stale, now changes only shares.
    router = "layers.mlp.gate.weight"
    learner.trained[router] = changed(learner.model, 0).weights()[router]
    assert gap(forest) < 0.7 * gap(forest._replace(routes=None))


def routed(tokens, routes, **options):
    encoded = base64.b64encode(np.array(routes, np.int32).tobytes()).decode()
    return reply(tokens, routed_experts=encoded, **options)


def test_routes_survive_an_abort_and_impossible_ones_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("codescout_jax.engines.sglang.engine._ATTEMPTS", 1)
    save_reference(tmp_path, "qwen3_moe")
    routes = np.array([[[n, n + 1]] * 2 for n in range(5)])
    server = StandIn(model_path=str(tmp_path), enable_return_routed_experts=True)
    settings = {"training": True, "model": {"path": str(tmp_path)}, "replay_routing": True}
    asked = replace(request(tokens=3), routes_from=1)

    async def main():
        async with attached(tmp_path, server, **settings) as engine:
            await engine.update_weights(load(tmp_path), 0)
            label = {"weight_version": server.version}
            server.script += [
                routed([1], routes[:3], finish=ABORT, **label),
                routed([2, 3], routes[3:], **label),
            ]
            np.testing.assert_array_equal((await engine.generate(asked)).routes, routes)
            assert [own["routed_experts_start_len"] for own in server.requests] == [1, 4]
            for wrong, sign in ((routes[1:], "each token"), (routes * 0, "no router")):
                server.script.append(routed([1, 2, 3], wrong, **label))
                with pytest.raises(ServerError, match=sign):
                    await engine.generate(asked)
        with pytest.raises(CodeScoutError, match="--enable-return-routed-experts"):
            async with attached(tmp_path, StandIn(model_path=str(tmp_path)), **settings):
                pass

    asyncio.run(main())
    with pytest.raises(CodeScoutError, match="tiny-random has none"):
        make_engine(tmp_path, replay_routing=True)


def test_adapters_that_a_server_would_die_of_are_refused(tmp_path):
    with pytest.raises(CodeScoutError, match="no adapters for a text-only save"):
        make_engine(tmp_path, model={"path": "tiny-random-hybrid", "lora": {}})

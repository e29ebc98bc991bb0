import asyncio
import functools
import json
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from tenacity import wait_none

from codescout_jax.engines.sglang import engine as engine_module
from codescout_jax.engines.sglang.client import KEY_VARIABLE, Reply
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.models import tiny
from codescout_jax.models.save import hf_tensors
from tests.data.helpers import with_random_adapters
from tests.engines.sglang.helpers import request, until
from tests.engines.sglang.stand_in import ABORT, StandIn, attached, reply
from tests.models.helpers import load


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(engine_module, "wait_exponential", lambda **_: wait_none())


@pytest.fixture(scope="module")
def model():
    return load("tiny-random")


def test_every_recorded_reply_is_read_or_refused(shared_data):
    read = {}
    for file in (shared_data / "sglang").glob("*.jsonl"):
        for exchange in map(json.loads, file.read_text().splitlines()):
            body = exchange["response"]
            if isinstance(body, dict) and "output_ids" in body:
                is_jax = exchange["server"].startswith("sglang-jax")
                if is_jax and exchange["case"] == "generate_stop_token":
                    # It was asked without no_stop_trim.
                    with pytest.raises(ValueError, match="do not line up"):
                        Reply.parse(body)
                else:
                    read[file.stem, exchange["case"]] = Reply.parse(body)
    assert read["sglang-1.0.1", "generate_across_update_retract"].labels == ["4"] * 4 + ["5"] * 36
    assert read["sglang-1.0.1", "generate_after_early_abort"].tokens == []
    assert read["sglang-0.5.23", "generate_after_update"] == Reply(
        [31697], [-6.628543376922607], ["1"], 0
    )
    assert read["sglang-jax-0.1.0rc0", "generate_aborted"].labels == [None] * 20


@on_a_loop
async def test_partial_output_survives_a_change_of_server(tmp_path):
    first, second = (
        StandIn(reply([20, 21], ABORT), 500),
        StandIn(reply([22], ABORT), reply([23, 3], ABORT)),
    )
    async with attached(tmp_path, first, second) as engine:
        generation = await engine.generate(request([5], tokens=8, stop=(3,), affinity="a"))
        assert (generation.tokens.tolist(), generation.finish) == ([20, 21, 22, 23, 3], "stop")
        asked = [(r["input_ids"], r["sampling_params"]["max_new_tokens"]) for r in second.requests]
        assert asked == [([5, 20, 21], 6), ([5, 20, 21, 22], 5)]
        metrics = engine.drain_metrics()
        assert (metrics["engine/continuations"], metrics["engine/retries"]) == (2, 1)
        assert engine.drain_metrics()["engine/retries"] == 0


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (reply([1], {"type": "stop", "matched": "NaN happened"}), "was NaN"),
        (reply([1], logprob=None), "not finite"),
        (reply([], ABORT), "before its first token"),
        (reply([264]), "outside the model's vocabulary"),
        (reply([1] * 9), "too many tokens"),
        ({"text": "hello"}, "not in SGLang's form"),
        (503, "503.*Out of order"),
    ],
)
@on_a_loop
async def test_a_bad_reply_is_tried_again_a_bounded_number_of_times(tmp_path, answer, message):
    async with attached(tmp_path, server := StandIn(*[answer] * 6)) as engine:
        with pytest.raises(InfrastructureError, match=message):
            await engine.generate(request())
        assert len({sent["rid"] for sent in server.requests}) == 5
        assert (await engine.generate(request())).tokens.tolist() == [9] * 8


@on_a_loop
async def test_a_refusal_is_not_tried_again(tmp_path):
    async with attached(tmp_path, StandIn(400, 401)) as engine:
        for message in ("400.*Out of order", KEY_VARIABLE):
            with pytest.raises(InfrastructureError, match=message):
                await engine.generate(request())


@pytest.mark.parametrize(
    "asked",
    [
        request([1, 264]),
        request([-1]),
        request(stop=(264,)),
        request([]),
        request([1] * 250, tokens=7),
    ],
)
@on_a_loop
async def test_a_request_that_could_harm_a_server_is_never_sent(tmp_path, asked):
    async with attached(tmp_path, server := StandIn()) as engine:
        with pytest.raises(CodeScoutError, match=r"vocabulary of 264|must fit in 256"):
            await engine.generate(asked)
        assert not server.requests


@on_a_loop
async def test_groups_are_spread_evenly_and_only_a_dead_server_s_groups_move(tmp_path):
    servers = [StandIn() for _ in range(3)]

    async def homes(engine):
        for server in servers:
            server.requests.clear()
        await asyncio.gather(
            *(
                engine.generate(request([key], affinity=str(key)))
                for key in range(6)
                for _ in range(4)
            )
        )
        return [{sent["input_ids"][0] for sent in server.requests} for server in servers]

    async with attached(tmp_path, *servers) as engine:
        before = await homes(engine)
        assert [len(keys) for keys in before] == [2, 2, 2]
        assert await homes(engine) == before
        await servers[0].http.close()
        after = await homes(engine)
        assert after[1] >= before[1] and after[2] >= before[2]
        assert sorted([*after[1], *after[2]]) == list(range(6))
        assert await homes(engine) == after


@on_a_loop
async def test_with_no_server_left_a_request_fails_and_says_why(tmp_path):
    async with attached(tmp_path, server := StandIn(), start_timeout_seconds=0.3) as engine:
        await server.http.close()
        with pytest.raises(
            InfrastructureError, match=r"No SGLang server is in service.\n.*can't be reached"
        ):
            await engine.generate(request())


@on_a_loop
async def test_cancelling_aborts_the_generation(tmp_path):
    async with attached(tmp_path, server := StandIn(done := asyncio.Event())) as engine:
        job = asyncio.create_task(engine.generate(request()))
        await until(lambda: server.requests)
        job.cancel()
        await until(lambda: server.aborted, 30)
        assert server.aborted == [{"rid": server.requests[0]["rid"]}]
        done.set()


@pytest.mark.parametrize("deterministic", [False, True])
@on_a_loop
async def test_only_a_deterministic_server_gets_a_seed(tmp_path, deterministic):
    async with attached(
        tmp_path, server := StandIn(enable_deterministic_inference=deterministic)
    ) as engine:
        await engine.generate(request())
        assert server.requests[0]["sampling_params"].get("sampling_seed") == (
            7 if deterministic else None
        )


@on_a_loop
async def test_sglang_jax_evaluates_and_does_not_train(tmp_path):
    async with attached(tmp_path, StandIn(reply([4, 5]), jax=True)) as engine:
        assert (await engine.generate(request(tokens=2))).versions.tolist() == [0, 0]
        await engine.servers[0].client.check_health(60)
    with pytest.raises(CodeScoutError, match="can't take new weights over HTTP"):
        async with attached(tmp_path, StandIn(jax=True), training=True):
            pass


@on_a_loop
async def test_another_model_is_refused_and_one_that_can_t_be_seen_is_reported(tmp_path, caplog):
    config = json.loads((tiny.cached_folder() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 100}))
    with pytest.raises(CodeScoutError, match="vocab_size is 100, not 264"):
        async with attached(tmp_path, StandIn(model_path=str(tmp_path))):
            pass
    async with attached(tmp_path, StandIn(model_path=str(tmp_path / "elsewhere"))):
        assert "were not checked" in caplog.text


@on_a_loop
async def test_the_cure_for_other_rope_settings_works(tmp_path):
    yarn = {"yarn": {"factor": 2.0, "original_context": 512}}
    with pytest.raises(CodeScoutError, match="other RoPE settings") as refusal:
        async with attached(tmp_path, StandIn(), model=yarn):
            pass
    async with attached(
        tmp_path, StandIn(json_model_override_args=str(refusal.value).split("'")[-2]), model=yarn
    ):
        pass


@on_a_loop
async def test_tokens_from_weights_of_another_run_are_thrown_away(tmp_path, model):
    async with attached(tmp_path, server := StandIn(), training=True) as engine:
        await engine.update_weights(model, 3)
        server.version = "default"  # Its owner restarted it.
        assert (await engine.generate(request(tokens=2))).versions.tolist() == [3, 3]
        assert len(server.requests) == 2
        assert server.loaded[-1] == server.loaded[-2]


@on_a_loop
async def test_a_refused_update_is_an_error_and_keeps_the_weights_before_it(tmp_path, model):
    async with attached(tmp_path, server := StandIn(), training=True) as engine:
        await engine.update_weights(model, 0)
        server.update_status = 400
        with pytest.raises(InfrastructureError, match=r"No server took the new weights.*No room"):
            await engine.update_weights(model, 1)
        assert (Path(server.loaded[-1]) / "model.safetensors").exists()
        server.update_status = 200
        assert set((await engine.generate(request())).versions) == {1}


@on_a_loop
async def test_a_server_that_missed_an_update_gets_no_traffic(tmp_path, model):
    async with attached(tmp_path, behind := StandIn(), StandIn(), training=True) as engine:
        await engine.update_weights(model, 0)
        behind.update_status = 500
        await engine.update_weights(model, 1)
        generations = await asyncio.gather(*(engine.generate(request()) for _ in range(4)))
        assert {version for generation in generations for version in generation.versions} == {1}
        assert not behind.requests


@on_a_loop
async def test_a_slow_first_compilation_is_not_taken_for_a_hang(tmp_path):
    server = StandIn()
    server.compiled.clear()
    asyncio.get_running_loop().call_later(1, server.compiled.set)
    async with attached(tmp_path, server, hang_timeout_seconds=0.4) as engine:
        assert server.compiled.is_set()
        assert any("top_k" in sampling for sampling in server.warm_ups)
        await engine.generate(request())
        assert engine.drain_metrics()["engine/server_failures"] == 0


@on_a_loop
async def test_a_server_without_lora_gets_merged_weights_and_a_warning(tmp_path, warnings):
    lora = {"lora": {"rank": 4, "targets": ["q_proj"]}}
    adapted = with_random_adapters(load("tiny-random", **lora))
    async with attached(tmp_path, server := StandIn(), training=True, model=lora) as engine:
        assert "--enable-lora --max-lora-rank=4" in warnings.text
        for version in (0, 1):
            await engine.update_weights(adapted, version)
            sent = load_file(Path(server.loaded[-1]) / "model.safetensors")
            for name, merged in hf_tensors(adapted, "float32"):
                np.testing.assert_array_equal(sent[name], merged)


@on_a_loop
async def test_a_server_that_ignores_adapters_is_found_out(tmp_path):
    lora = {"lora": {"rank": 4, "targets": ["v_proj"]}}
    server = StandIn(enable_lora=True, max_lora_rank=4)
    async with attached(tmp_path, server, training=True, model=lora) as engine:
        with pytest.raises(CodeScoutError, match="one for v_proj changes nothing"):
            await engine.update_weights(load("tiny-random", **lora), 0)


@on_a_loop
async def test_idle_time_is_the_mean_over_the_servers(tmp_path):
    async with attached(tmp_path, StandIn(done := asyncio.Event()), StandIn()) as engine:
        asyncio.get_running_loop().call_later(1, done.set)
        start = time.monotonic()
        engine.drain_metrics()
        await engine.generate(request())
        share = engine.drain_metrics()["time/sampler_idle"] / (time.monotonic() - start)
        assert share == pytest.approx(0.5, abs=0.1)

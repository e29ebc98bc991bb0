import asyncio
from contextlib import asynccontextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.rollout import Sampling
from codescout_jax.engines.builtin.engine import BuiltinEngine
from codescout_jax.engines.builtin.forward import PagedDecoder
from codescout_jax.engines.builtin.sampling import Draws, sample
from codescout_jax.engines.protocol import Request
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.save import merged_weight
from tests.models.helpers import load, our_logits, reference_logits, save_reference


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5_text"])
def models(tmp_path_factory, request):
    """Two versions of a policy: ours, and as transformers runs it."""
    pairs = []
    for spread in (0.2, 0.3):
        folder = tmp_path_factory.mktemp("model")
        reference = save_reference(folder, request.param, initializer_range=spread)
        pairs.append((load(folder), reference))
    return pairs


@asynccontextmanager
async def serving(model, devices=1, lock_step=False, training=False, **settings):
    settings = EngineSettings(**{"max_batch": 4} | settings)
    engine = BuiltinEngine(
        settings,
        model.config,
        jax.devices()[:devices],
        jnp.dtype("float32"),
        context=320,
        lock_step=lock_step,
        training=training,
    )
    await engine.start()
    try:
        await engine.update_weights(model, 0)
        yield engine
    finally:
        await engine.close()


def request(prompt, new=20, seed=0, stop=(), temperature=0.6):
    return Request(np.array(prompt, np.int32), new, stop, Sampling(temperature=temperature), seed)


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, 264, length)


def assert_drawn_from(models, prompt, drawn, temperature=0.6):
    for version in set(drawn.versions.tolist()):
        logits = reference_logits(models[version][1], [*prompt, *drawn.tokens])[
            len(prompt) - 1 : -1
        ]
        expected = log_softmax(logits / temperature, -1)[np.arange(len(logits)), drawn.tokens]
        own = drawn.versions == version
        np.testing.assert_allclose(drawn.logprobs[own], expected[own], atol=2e-4)


@pytest.mark.parametrize(("devices", "cache_tokens"), [(1, None), (1, 320), (8, None)])
def test_log_probabilities_match_transformers_whatever_shares_the_batch(
    models, devices, cache_tokens
):
    prompts = [
        prompt_of(length, seed)
        for length, seed in [(1, 0), (16, 0), (17, 0), (33, 1), (150, 1), (150, 1), (250, 2)]
    ]

    async def main():
        async with serving(models[0][0], devices, cache_tokens=cache_tokens) as engine:
            drawn = await asyncio.gather(
                *(engine.generate(request(p, 70, seed)) for seed, p in enumerate(prompts))
            )
            return drawn, engine.drain_metrics()

    drawn, counts = asyncio.run(main())
    for prompt, generation in zip(prompts, drawn, strict=True):
        assert (len(generation.tokens), generation.finish) == (70, "length")
        assert_drawn_from(models, prompt, generation)
    assert ("engine/retracted" in counts) == bool(cache_tokens)


def test_a_groups_prompt_and_earlier_turns_are_read_once_with_no_new_shapes(models, caplog):
    async def main():
        async with serving(models[0][0]) as engine:
            first = await asyncio.gather(
                *(engine.generate(request(prompt_of(161), 32, seed)) for seed in range(4))
            )
            assert engine.drain_metrics()["engine/cached_tokens"] == 3 * 160
            later = [*prompt_of(161), *first[0].tokens, *prompt_of(77, 1)]
            jax.config.update("jax_log_compiles", True)
            try:
                assert_drawn_from(models, later, await engine.generate(request(later)))
            finally:
                jax.config.update("jax_log_compiles", False)
            assert engine.drain_metrics()["engine/cached_tokens"] == 192

    asyncio.run(main())
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("cache_tokens", [None, 320])
def test_guesses_save_steps_and_change_no_token(models, cache_tokens):
    model = models[0][0]
    prompt = prompt_of(110)

    async def main(guessed_tokens):
        async with serving(model, guessed_tokens=guessed_tokens, cache_tokens=cache_tokens) as own:
            first = await own.generate(request(prompt, 60))
            # A repeat is guessed right. A cooler one is guessed right in part, and then wrong.
            again = [
                request(prompt, 37),
                request(prompt, 60, stop=(int(first.tokens[29]),)),
                request(prompt, 60, temperature=0.59),
                request(prompt, 60, seed=1),  # A twin of the first two, until it draws otherwise.
            ]
            drawn = await asyncio.gather(*map(own.generate, again))
            # This reads the pages that the guesses filled.
            again.append(request([*prompt, *drawn[2].tokens, 7]))
            drawn.append(await own.generate(again[-1]))
            return again, drawn, own.drain_metrics().get("engine/guessed_tokens", 0)

    requests, guessed, saved = asyncio.run(main(7))
    _, plain, none_saved = asyncio.run(main(0))
    for asked, ours, theirs in zip(requests, guessed, plain, strict=True):
        assert (ours.tokens.tolist(), ours.finish) == (theirs.tokens.tolist(), theirs.finish)
        assert_drawn_from(models, asked.prompt, ours, asked.sampling.temperature)
    assert none_saved == 0
    assert saved == 0 if model.config.recurrence else saved > 20


def test_twins_share_rows_until_they_part_and_each_draws_what_it_would_alone(models, monkeypatch):
    prompt = prompt_of(45)
    requests = [request(prompt, 40, seed, temperature=0.1) for seed in range(8)]
    rows = []
    draw = PagedDecoder.draw
    monkeypatch.setattr(
        PagedDecoder, "draw", lambda self, x, *rest: rows.append(len(x)) or draw(self, x, *rest)
    )

    async def main():
        async with serving(models[0][0], max_batch=8, guessed_tokens=0) as engine:
            together = await asyncio.gather(*map(engine.generate, requests))
            return together, list(rows), [await engine.generate(own) for own in requests]

    together, widths, alone = asyncio.run(main())
    assert (widths[0], widths[-1]) == (8 if models[0][0].config.recurrence else 4, 8)
    for ours, theirs in zip(together, alone, strict=True):
        assert ours.tokens.tolist() == theirs.tokens.tolist()
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)


@pytest.mark.parametrize("training", [False, True])
def test_in_lock_step_a_used_engine_gives_the_bits_of_a_new_one(models, training):
    """As after a resume. Its pages have other numbers, and the rows here span several blocks."""

    async def play(engine, seed):
        with engine.caller():
            own = prompt_of(300, seed)
            return (await engine.generate(request(own, 8, seed))).logprobs.tolist()

    async def main():
        async with serving(models[0][0], lock_step=True, training=training) as engine:
            return [await asyncio.gather(*(play(engine, n) for n in range(4))) for _ in range(4)]

    new, *used = asyncio.run(main())
    assert used == [new] * 3


@pytest.mark.parametrize("training", [False, True])
def test_in_lock_step_a_trainer_gets_the_memory_of_the_cache_between_batches(models, training):
    model = models[0][0]
    tokens = 64_000
    config = model.config
    cache_bytes = tokens * 2 * config.attention_layers * config.kv_heads * config.head_dim * 4

    def held():
        return sum(array.nbytes for array in jax.live_arrays())

    async def main():
        async with serving(model, lock_step=True, training=training, cache_tokens=tokens) as engine:
            with engine.caller():
                await engine.generate(request(prompt_of(40)))
                during = held()
            await asyncio.sleep(0)
            await engine.update_weights(model, 1)  # It waits for whatever the engine has begun.
            return during - held()

    assert asyncio.run(main()) / cache_bytes == pytest.approx(int(training), abs=0.05)


async def first_step(engine):
    """Waits on the batcher's lock, since polling would take a core from the compiler."""
    while "engine/prompt_tokens" not in engine.drain_metrics():
        await asyncio.sleep(0)
        async with engine._batcher_lock:
            pass


def test_an_update_loses_no_request_and_leaves_no_old_keys(models):
    prompt = prompt_of(40)

    async def main():
        async with serving(models[0][0]) as engine:
            running = asyncio.gather(
                *(engine.generate(request(prompt, 100, seed)) for seed in range(6))
            )
            await first_step(engine)
            await engine.update_weights(models[1][0], 1)
            return [*await running, await engine.generate(request(prompt))]

    drawn = asyncio.run(main())
    assert [set(generation.versions.tolist()) for generation in drawn] == [{0, 1}] * 4 + [{1}] * 3
    for generation in drawn:
        assert_drawn_from(models, prompt, generation)


def test_stop_tokens_greedy_requests_and_cancellation(models):
    prompt = prompt_of(10)

    async def main():
        async with serving(models[0][0], max_batch=1) as engine:
            abandoned = asyncio.create_task(engine.generate(request(prompt, 310)))
            await first_step(engine)
            (stream,) = engine._replies
            abandoned.cancel()
            greedy = await engine.generate(request(prompt, temperature=0))
            assert len(stream.logprobs) < 5
            with pytest.raises(CodeScoutError, match="vocabulary"):
                await engine.generate(request([264]))
            return greedy, await engine.generate(
                request(prompt, stop=(int(greedy.tokens[0]),), temperature=0)
            )

    greedy, stopped = asyncio.run(main())
    assert (
        greedy.tokens.tolist()
        == reference_logits(models[0][1], [*prompt, *greedy.tokens])[9:-1].argmax(-1).tolist()
    )
    assert_drawn_from(models, prompt, greedy, temperature=1)
    assert (stopped.tokens.tolist(), stopped.finish) == ([greedy.tokens[0]], "stop")


def test_in_lock_step_timing_changes_no_bit(models):
    async def main(delays):
        async with serving(models[0][0], lock_step=True, max_batch=8) as engine:

            async def episode(index):
                with engine.caller():
                    await asyncio.sleep(delays[index])
                    return (
                        await engine.generate(request(prompt_of(20 + 9 * index), 5 + index, index))
                    ).logprobs

            return np.concatenate(await asyncio.gather(*map(episode, range(6)))).tobytes()

    assert asyncio.run(main([0] * 6)) == asyncio.run(main([0.3, 0, 0.1, 0.2, 0, 0.05]))


def test_broken_weights_fail_the_request_instead_of_hanging_it(models):
    model = models[0][0]

    async def main():
        async with serving(
            model.with_weights({name: x * jnp.nan for name, x in model.weights().items()})
        ) as engine:
            await engine.generate(request([1]))

    with pytest.raises(CodeScoutError, match="not finite"):
        asyncio.run(main())


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (20, 1.0), (None, 0.5), (20, 0.8)])
def test_draws_follow_the_distribution_that_transformers_would_use(top_k, top_p):
    import torch
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    random, draws = np.random.default_rng(0), 8000
    logits = np.where(random.random(600) < 0.1, random.normal(0, 0.4, 600), -np.inf).astype(
        np.float32
    )
    warped = TopPLogitsWarper(top_p)(
        None, TopKLogitsWarper(top_k or 600)(None, torch.tensor(logits[None] / 0.7))
    )
    expected = softmax(warped[0].double().numpy())

    settings = (np.full(draws, value, np.float32) for value in (0.7, top_k or np.inf, top_p))
    uniform = np.append(random.random(draws - 2, np.float32), np.float32([0, 1 - 2**-24]))
    tokens, _ = jax.jit(sample, static_argnums=2)(
        np.tile(logits, (draws, 1)), Draws(uniform, *settings), bool(top_k or top_p < 1)
    )
    counts = np.bincount(tokens, minlength=600)
    assert (counts > 0).tolist() == (expected > 0).tolist()
    assert chisquare(counts[expected > 0], draws * expected[expected > 0]).pvalue > 0.001


def test_a_small_adapter_on_bfloat16_weights_reaches_the_sampler_whole(tmp_path):
    """The share of the trainer's change that the sampler follows, by least squares."""
    save_reference(tmp_path)
    lora = {"rank": 4, "alpha": 4, "targets": ["q_proj", "v_proj", "down_proj"]}
    before = load(tmp_path, lora=lora, compute_dtype="bfloat16")
    random = np.random.default_rng(0)
    after = before.with_weights(
        {
            name: old + random.normal(0, 2e-4, old.shape).astype(np.float32)
            if "_B" in name
            else old
            for name, old in before.weights().items()
        }
    )
    prompts = [prompt_of(12, seed) for seed in range(48)]

    async def first_logprobs(engine, model, version):
        await engine.update_weights(model, version)
        asked = [request(prompt, 1, temperature=0) for prompt in prompts]
        return await asyncio.gather(*map(engine.generate, asked))

    async def main():
        async with serving(before) as engine:
            # The frozen weights are not read again.
            adapters = {
                name: own if "lora" in name else None for name, own in after.weights().items()
            }
            return (
                await first_logprobs(engine, before, 0),
                await first_logprobs(engine, after.with_weights(adapters), 1),
            )

    def trainers(model, drawn):
        rows = zip(prompts, drawn, strict=True)
        return np.array([log_softmax(our_logits(model, p)[-1])[own.tokens[0]] for p, own in rows])

    old, new = asyncio.run(main())
    change = trainers(after, new) - trainers(before, old)

    def followed(logprobs):
        return (logprobs - [own.logprobs[0] for own in old]) @ change / (change @ change)

    merged = {
        name: jnp.stack(
            [merged_weight(after, after.weights(), name, (n,), "bfloat16") for n in (0, 1)]
        )
        for name in before.weights()
        if name.endswith("proj.weight")
    }
    assert followed(np.array([own.logprobs[0] for own in new])) == pytest.approx(1, abs=0.02)
    assert followed(trainers(before.with_weights(before.weights() | merged), new)) < 0.7

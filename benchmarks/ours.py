"""Our side of each model benchmark."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.rollout import Sampling
from codescout_jax.config.root import Config
from codescout_jax.engines.builtin.engine import BuiltinEngine
from codescout_jax.engines.protocol import Request
from codescout_jax.episodes.records import Call, Episode, Group
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.packing import Packed, RowLayout, pack_update
from codescout_jax.learning.speed import update_flops
from codescout_jax.learning.step import Compute, Method
from codescout_jax.learning.updates import Update, imitation_update, policy_update
from codescout_jax.models.load import load_model
from codescout_jax.models.sharding import make_mesh
from codescout_jax.models.source import ModelSource

TRAINER = {"row_tokens": 3072, "row_widths": 12, "remat": "keep_matmuls"}


def _config(model: str, trainer: dict[str, Any] = TRAINER) -> Config:
    sections = {
        "model": {"path": model},
        "loss": {"kind": "grpo"},
        "rollout": {"context": 1536},
        "trainer": trainer,
    }
    return Config.model_validate({"run_dir": "unused", **sections})


def _calls(sequence: workloads.Sequence) -> list[Call]:
    """One call for each stretch of sampled tokens."""
    ids = np.array(sequence["ids"], np.int32)
    edges = np.flatnonzero(np.diff([0, *sequence["mask"], 0]))
    calls = []
    for start, end in edges.reshape(-1, 2):
        logprobs = np.zeros(end - start, np.float32)
        versions = np.zeros(end - start, np.int32)
        calls.append(Call(ids[:start], ids[start:end], logprobs, versions))
    return calls


def _episodes(batch: workloads.Batch) -> list[Episode]:
    return [Episode("task", _calls(sequence), reward=sequence["reward"]) for sequence in batch]


def _pack_one_row_a_call(update: Update, layout: RowLayout) -> Packed:
    (episode,) = update.episodes
    rows = [
        pack_update(replace(update, episodes=[replace(episode, calls=[call])]), layout)
        for call in episode.calls
    ]
    arrays = [(row.forest, row.terms) for row in rows]
    forest, terms = jax.tree.map(lambda *parts: np.concatenate(parts), *arrays)
    return Packed(update, forest, terms, sum(row.tokens for row in rows))


def _pack_side_by_side(update: Update, layout: RowLayout) -> Packed:
    """Each call as a sequence of its own, several to a row.

    A different extra token before each call keeps them apart in the packer, and is then hidden from
    attention.
    """
    (episode,) = update.episodes
    calls = [
        replace(call, prompt=np.insert(call.prompt, 0, index))
        for index, call in enumerate(episode.calls)
    ]
    packed = pack_update(replace(update, episodes=[replace(episode, calls=calls)]), layout)
    depths = packed.forest.depths
    ends = packed.forest.ends
    ends[:] = np.where(depths == 0, np.arange(ends.shape[1]) + 1, ends)
    depths[:] = np.maximum(depths - 1, 0)
    return packed


_LAYOUTS: dict[str, tuple[Callable[[Update, RowLayout], Packed], dict[str, Any]]] = {
    "forest": (pack_update, TRAINER),
    "one row a call": (_pack_one_row_a_call, TRAINER | {"row_tokens": 1536}),
    "calls side by side": (_pack_side_by_side, TRAINER),
}


def _updates(kind: str, config: Config) -> list[Update]:
    if kind == "grpo":
        groups = [Group("g", _episodes(batch)) for batch in workloads.grpo_batches()]
        return [policy_update([group], config.loss, 512) for group in groups]
    if kind == "sft":
        return [imitation_update(_episodes(batch)) for batch in workloads.sft_batches()]
    sessions = [
        [call for sequence in batch for call in _calls(sequence)]
        for batch in workloads.forked_batches()
    ]
    return [imitation_update([Episode("session", calls)]) for calls in sessions]


def update(model: str, kind: str, layout: str = "forest") -> dict[str, Any]:
    """Time the `grpo`, `sft` or `forked` updates, with packing. The first is a warm-up."""
    pack, trainer = _LAYOUTS[layout]
    config = _config(model, trainer)
    mesh = make_mesh(config.mesh)
    decoder = load_model(ModelSource.open(config.model), mesh)
    compute = Compute.choose(mesh, decoder.config, config.model, config.trainer, config.context)
    rl = Method.rl(config.loss, config.optimizer, temperature=1.0)
    learner = Learner(compute, decoder, rl if kind == "grpo" else Method.sft(config.optimizer))
    updates = _updates(kind, config)

    seconds: list[float] = []
    norms = []
    flops = []
    compilations = []

    def note_late_compilation(event: str, duration_secs: float, **details: Any) -> None:
        if seconds and event.endswith("backend_compile_duration"):
            compilations.append(event)

    jax.monitoring.register_event_duration_secs_listener(note_late_compilation)
    for one in updates:
        start = time.perf_counter()
        packed = pack(one, compute.layout)
        (metrics,) = learner.train([packed], [workloads.LEARNING_RATE])
        norms.append(metrics["train/grad_norm"])
        seconds.append(time.perf_counter() - start)
        flops.append(update_flops(decoder.config, packed.forest, packed.tokens, frozen_base=False))
    speed = {"seconds": fmean(seconds[1:]), "flops_per_second": sum(flops[1:]) / sum(seconds[1:])}
    return speed | {"check": norms, "late_compilations": len(compilations)}


def matmul_peak() -> dict[str, Any]:
    """JAX's best rate for a float32 product on this machine."""
    multiply = jax.jit(jnp.matmul)
    return workloads.matmul_peak(
        square=lambda size: jnp.ones((size, size)),
        multiply=lambda a, b: multiply(a, b).block_until_ready(),
    )


@asynccontextmanager
async def _engine(model: str, settings: EngineSettings) -> AsyncIterator[BuiltinEngine]:
    config = _config(model)
    decoder = load_model(ModelSource.open(config.model), make_mesh(config.mesh))
    engine = BuiltinEngine(
        settings,
        decoder.config,
        jax.devices(),
        jnp.dtype("float32"),
        context=640,
        lock_step=True,
    )
    await engine.start()
    await engine.update_weights(decoder, 0)
    yield engine
    await engine.close()


async def _rollout(engine: BuiltinEngine) -> dict[str, Any]:
    async def play(episode: dict[str, Any], seed: int, temperature: float) -> list[int]:
        tokens: list[int] = []
        with engine.caller():
            for text, count in zip(episode["inputs"], episode["new_tokens"], strict=True):
                prompt = np.array(tokens + text, np.int32)
                request = Request(prompt, count, (), Sampling(temperature=temperature), seed)
                tokens += text + (await engine.generate(request)).tokens.tolist()
        return tokens

    async def play_all(temperature: float) -> list[list[int]]:
        episodes = enumerate(workloads.rollout_episodes())
        plays = [play(episode, seed, temperature) for seed, episode in episodes]
        return await asyncio.gather(*plays)

    greedy = await play_all(0)  # The warm-up. Both sides must agree on these tokens.
    start = time.perf_counter()
    await play_all(1)  # In lock step the cache starts empty again, so the warm-up gives no help.
    return {"seconds": time.perf_counter() - start, "check": greedy}


async def _decode(engine: BuiltinEngine) -> dict[str, Any]:
    async def complete(tokens: int) -> list[list[int]]:
        requests = [
            Request(np.array(prompt, np.int32), tokens, (), Sampling(temperature=0), seed)
            for seed, prompt in enumerate(workloads.decode_prompts())
        ]
        replies = await asyncio.gather(*map(engine.generate, requests))
        return [reply.tokens.tolist() for reply in replies]

    await complete(workloads.DECODED)  # This reads the prompts, and compiles.
    seconds = []
    for _ in range(workloads.REPEATS):
        start = time.perf_counter()
        tokens = await complete(workloads.DECODED)
        seconds.append(time.perf_counter() - start)
    return {"seconds": min(seconds), "check": tokens}


def sample(model: str, work: str) -> dict[str, Any]:
    """Time the built-in engine on the `rollout` episodes, or on the `decode` streams."""
    # These streams repeat themselves, and are repeated, so guesses would flatter us.
    settings = EngineSettings(guessed_tokens=0) if work == "decode" else EngineSettings()

    async def run() -> dict[str, Any]:
        async with _engine(model, settings) as engine:
            return await {"rollout": _rollout, "decode": _decode}[work](engine)

    return asyncio.run(run())


if __name__ == "__main__":
    workloads.serve({"update": update, "sample": sample, "peak": matmul_peak})

"""Seeded work that both sides of a comparison are given, as plain JSON.

A sequence is `{"ids", "mask", "reward"}`; the mask marks the sampled tokens. The first batch of a
list is a warm-up. This file needs only the standard library.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Sequence = dict[str, Any]
Batch = list[Sequence]

BATCHES = 3
LEARNING_RATE = 1e-6
PROMPT = 256
DECODED = 64
REPEATS = 2


def _text(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(100, 40_000) for _ in range(length)]


def _turns(rng: random.Random, opening: list[int], length: int, sampled_share: float) -> Sequence:
    """Three replies, with tool output between them."""
    reply = round(length * sampled_share / 3)
    output = round(length * (1 - sampled_share) / 2)
    mask = ([1] * reply + [0] * output) * 2 + [1] * reply
    return {
        "ids": opening + _text(rng, len(mask)),
        "mask": [0] * len(opening) + mask,
        "reward": rng.uniform(0, 3),
    }


def grpo_batches() -> list[Batch]:
    """A group of 8: a 256-token prompt, then 64 to 448 more, a fifth of them sampled."""
    rng = random.Random(0)
    batches = []
    for _ in range(BATCHES):
        prompt = _text(rng, PROMPT)
        offsets = [rng.randrange(192) for _ in range(4)]
        lengths = [256 + sign * offset for offset in offsets for sign in (1, -1)]
        batches.append([_turns(rng, prompt, length, 0.2) for length in lengths])
    return batches


def sft_batches() -> list[Batch]:
    """8 conversations of about 100 to 500 tokens, half of them the assistant's. None is shared."""
    rng = random.Random(1)
    return [
        [_turns(rng, _text(rng, 32), rng.randrange(64, 480), 0.55) for _ in range(8)]
        for _ in range(BATCHES)
    ]


def forked_batches() -> list[Batch]:
    """20 calls of an agent that rewrites its history.

    Each reply comes back without its first 8 tokens, as thinking does, and call 11 follows a
    summary.
    """
    rng = random.Random(2)
    system = _text(rng, PROMPT)
    history = system
    calls = []
    for turn in range(20):
        if turn == 10:
            history = system + _text(rng, 96)
        reply = _text(rng, 32)
        mask = [0] * len(history) + [1] * len(reply)
        calls.append({"ids": history + reply, "mask": mask, "reward": 1.0})
        history = history + reply[8:] + _text(rng, 64)
    return [calls, calls]


def rollout_episodes() -> list[dict[str, Any]]:
    """2 groups of 8 episodes.

    Each has a 256-token prompt and three replies of 16 to 48 tokens, with 32 to 96 tokens of tool
    output between them.
    """
    rng = random.Random(3)
    prompts = [_text(rng, PROMPT) for _ in range(2)]
    return [
        {
            "inputs": [prompt, _text(rng, rng.randint(32, 96)), _text(rng, rng.randint(32, 96))],
            "new_tokens": [rng.randint(16, 48) for _ in range(3)],
        }
        for prompt in prompts
        for _ in range(8)
    ]


def decode_prompts() -> list[list[int]]:
    """16 streams that share nothing. Each is read first, and then DECODED tokens are timed."""
    rng = random.Random(4)
    return [_text(rng, PROMPT + 1) for _ in range(16)]


def matmul_peak(
    square: Callable[[int], Any], multiply: Callable[[Any, Any], Any]
) -> dict[str, Any]:
    """The best rate of a library's own float32 product over a few sizes, and its mean rate.

    On a shared machine they lie far apart, and no long job can pass the mean.
    """
    flops = []
    seconds = []
    for matrix in map(square, (1024, 2048, 4096)):
        multiply(matrix, matrix)
        for _ in range(8):
            start = time.perf_counter()
            multiply(matrix, matrix)
            seconds.append(time.perf_counter() - start)
            flops.append(2 * len(matrix) ** 3)
    rates = [work / taken for work, taken in zip(flops, seconds, strict=True)]
    return {"flops_per_second": max(rates), "mean_flops_per_second": sum(flops) / sum(seconds)}


def serve(jobs: dict[str, Callable[..., dict[str, Any]]]) -> None:
    """Run the job named by `python -m benchmarks.SIDE JOB ARGUMENTS_JSON OUT`.

    This lets each side have a process, and an environment, of its own.
    """
    job, arguments, out = sys.argv[1:]
    Path(out).write_text(json.dumps(jobs[job](**json.loads(arguments))))

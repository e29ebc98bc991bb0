"""Seeded work that both sides of a comparison are given, as plain JSON. This file needs only the standard library.

A sequence is `{"ids", "mask", "reward"}`; the mask marks the sampled tokens. The first batch of a list is a warm-up.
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


def _text(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(100, 40_000) for _ in range(length)]


def _turns(rng: random.Random, opening: list[int], length: int, sampled_share: float) -> Sequence:
    """Three replies, with tool output between them."""
    reply, output = round(length * sampled_share / 3), round(length * (1 - sampled_share) / 2)
    mask = ([1] * reply + [0] * output) * 2 + [1] * reply
    return {
        "ids": opening + _text(rng, len(mask)),
        "mask": [0] * len(opening) + mask,
        "reward": rng.uniform(0, 3),
    }


def grpo_batches() -> list[Batch]:
    """A group of 8: a 256-token prompt, then 64 to 448 more, a fifth of them sampled."""
    rng, batches = random.Random(0), []
    for _ in range(BATCHES):
        prompt, offsets = _text(rng, PROMPT), [rng.randrange(192) for _ in range(4)]
        batches.append(
            [
                _turns(rng, prompt, 256 + sign * offset, 0.2)
                for offset in offsets
                for sign in (1, -1)
            ]
        )
    return batches


def sft_batches() -> list[Batch]:
    """8 conversations of about 100 to 500 tokens, half of them the assistant's, with nothing shared."""
    rng = random.Random(1)
    return [
        [_turns(rng, _text(rng, 32), rng.randrange(64, 480), 0.55) for _ in range(8)]
        for _ in range(BATCHES)
    ]


def forked_batches() -> list[Batch]:
    """20 calls. Each reply comes back without its first 8 tokens, as thinking does, and call 11 follows a summary."""
    rng = random.Random(2)
    system = _text(rng, PROMPT)
    history, calls = system, []
    for turn in range(20):
        if turn == 10:
            history = system + _text(rng, 96)
        reply = _text(rng, 32)
        calls.append(
            {"ids": history + reply, "mask": [0] * len(history) + [1] * len(reply), "reward": 1.0}
        )
        history = history + reply[8:] + _text(rng, 64)
    return [calls, calls]


def rollout_episodes() -> list[dict[str, Any]]:
    """2 groups of 8 episodes: a 256-token prompt, three replies of 16 to 48 tokens, 32 to 96 of tool output between."""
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


def matmul_peak(
    square: Callable[[int], Any], multiply: Callable[[Any, Any], Any]
) -> dict[str, Any]:
    """The best rate of a library's own float32 product, over a few sizes."""
    rates = []
    for matrix in map(square, (1024, 2048, 4096)):
        for _ in range(4):
            start = time.perf_counter()
            multiply(matrix, matrix)
            rates.append(2 * len(matrix) ** 3 / (time.perf_counter() - start))
    return {"flops_per_second": max(rates)}


def serve(jobs: dict[str, Callable[..., dict[str, Any]]]) -> None:
    """`python -m benchmarks.SIDE JOB ARGUMENTS_JSON OUT`: each side has a process, and an environment, of its own."""
    job, arguments, out = sys.argv[1:]
    Path(out).write_text(json.dumps(jobs[job](**json.loads(arguments))))

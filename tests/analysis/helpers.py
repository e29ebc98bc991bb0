"""Simulated runs, written by the trainer's own writers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from codescout_jax.analysis import Run
from codescout_jax.analysis.runs import metrics_frame
from codescout_jax.config.load import load_config
from codescout_jax.episodes.records import Call, Episode, Group
from codescout_jax.episodes.store import write_groups
from codescout_jax.runs.claim import claim
from codescout_jax.runs.folder import RunFolder

HOSTILE = (
    "</script><script>window.hacked=1</script><img src=x onerror=window.hacked=1>"
    "<!-- $data \u2028 é"
)
EXAMPLE = Path(__file__).parents[2] / "notebooks" / "example_run"


def rising(steps, start=0.9, end=1.7, pace=60):
    return end - (end - start) * np.exp(-np.arange(steps) / pace)


def noisy(skill, seed, groups=8):
    """Rewards from 0 to 3 with mean `skill`, on tasks of very mixed difficulty, 8 rollouts each."""
    random = np.random.default_rng(seed)
    chance = np.clip(np.asarray(skill) / 3, 1e-3, 1 - 1e-3)[:, None]
    tasks = random.beta(2 * chance, 2 * (1 - chance), (len(chance), groups))
    return pd.Series(
        3 * random.binomial(8, tasks).mean(axis=1) / 8, index=range(1, len(chance) + 1)
    )


def healthy_lines(rewards, seed=0):
    random, lines = np.random.default_rng(seed), []
    for step, reward in enumerate(rewards, 1):
        counts = random.binomial([8, 64, 64, 50], [0.4, 0.12, 0.05, 0.15])
        flat, cut, missing, wrong = counts.tolist()
        dropped = {"no_advantage": flat * 8 * 400, "turn_limit": cut * (8 - flat) * 60}
        lines.append(
            {
                "stage": "rl",
                "step": step,
                "reward/mean": reward,
                "reward/max": 3.0,
                "episodes/count": 64,
                "groups/count": 8,
                "groups/no_advantage": flat,
                "endings/turn_limit": cut / 64,
                "tools/calls": 6.0,
                "tools/not_found": missing / 64,
                "tools/timeout": 0.02,
                "answer/given": 50 / 64,
                "answer/wrong_paths": wrong / 64,
                "policy/logprob_gap": random.uniform(0.005, 0.03),
                "tokens/sampled": 25600,
                "tokens/trained": 25600 - sum(dropped.values()),
                **{f"tokens/dropped/{reason}": count for reason, count in dropped.items()},
            }
        )
    return lines


def in_memory(lines, overrides=(), checkpoints=(), recipe="codescout_4b"):
    return Run(
        "run", Path("run"), metrics_frame(lines), load_config(recipe, overrides), tuple(checkpoints)
    )


def write_run(folder, lines, overrides=(), episodes=None):
    """`episodes` maps (stage, step) to groups."""
    with claim(load_config("codescout_4b", [f"run_dir={folder}", *overrides])):
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for (stage, step), groups in (episodes or {}).items():
        write_groups(RunFolder(folder).episode_file(stage, step), groups)
    return folder


def episode(reward=1.0, replies=("search", "answer"), output="found", task="task", **fields):
    prompt = np.arange(5, dtype=np.int32)
    calls = []
    messages = [{"role": "user", "content": "the issue"}]
    for reply in replies:
        calls.append(Call.demonstration(prompt, np.arange(3, dtype=np.int32), reply))
        prompt = np.concatenate([prompt, calls[-1].sampled, np.ones(4, np.int32)])
        messages += [
            {"role": "assistant", "content": "as parsed"},
            {"role": "tool", "content": output},
        ]
    return Episode(task, calls, messages[:-1], reward=reward, **fields)


def group(*episodes):
    return Group("key", list(episodes))


def fading_reward(attempt, run_dir: str, last_good: int):
    """1 up to a step of the run, and 0 after it."""
    return float(len((Path(run_dir) / "metrics.jsonl").read_text().splitlines()) < last_good)


def valid_call_reward(attempt):
    """1 for a tool call that can be read. A ruined model may repeat the tag, but writes no JSON."""
    return float(attempt.stats["tools/calls"] > attempt.stats["tools/invalid"])

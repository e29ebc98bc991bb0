"""Whole RL steps on real issues: the work that both sides get, and our side."""

import random
import resource
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import workloads
from codescout_jax.config.load import load_config
from codescout_jax.episodes.records import Group

RECIPE = "cpu_real_issues"
STEPS = 4
"""The first is a warm-up."""


def overrides(folder: str, repos: str, run_dir: str) -> list[str]:
    """GRPO alone, from the warm start and on the tasks that `prepare` left in `folder`."""
    return [
        f"run_dir={run_dir}",
        f"model.path={folder}/warm_start/export/float32",
        f"data.train={folder}/tasks.jsonl",
        f"repos.source={repos}",
        f"steps={STEPS}",
        f"optimizer.lr={workloads.LEARNING_RATE}",
        "data.validation=null",
        "sft=null",
    ]


def outcome(
    seconds: Sequence[float], steps: Sequence[list[Group]], norms: list[float]
) -> dict[str, Any]:
    """One side's result, from each step's time, groups and gradient norm."""
    played = [
        [[call.sampled.tolist() for call in own.calls] for group in step for own in group.episodes]
        for step in steps
    ]
    return {
        "seconds": sum(seconds[1:]) / (STEPS - 1),
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024**2,
        "tasks": [group.key for step in steps for group in step],
        "check": list(zip(played, norms, strict=True)),
    }


def prepare(folder: str, tasks: str, repos: str) -> dict[str, Any]:
    """Train the warm start, once. Draw the issues, and make their snapshots and indexes."""
    from benchmarks.learning import codescout
    from benchmarks.real_issues import PROJECTS, evaluate, train
    from codescout_jax.tasks.read import read_tasks
    from codescout_jax.tasks.rows import write_rows

    source = f"repos.source={repos}"
    model = Path(folder, "warm_start/export/float32")
    if not model.exists():
        run = train(model.parents[1], source, "steps=0", "data.validation=null")
        codescout("export", str(run.path), f"--out={model}", "--dtype=float32")

    held_out = [task for task in read_tasks(tasks) if task.repo.partition("/")[2] in PROJECTS]
    count = STEPS * load_config(RECIPE).rollout.groups_per_step
    task_file = Path(folder, "tasks.jsonl")
    write_rows((task.row for task in random.Random(0).sample(held_out, count)), task_file)
    with tempfile.TemporaryDirectory() as scores:
        evaluate("bm25", Path(scores), source, f"data.validation={task_file}")
    return {}


def ours(folder: str, repos: str) -> dict[str, Any]:
    """A run as a user makes it. Its checkpoint and export come after the steps that are timed."""
    import codescout_jax

    with tempfile.TemporaryDirectory() as run_dir:
        run = codescout_jax.train(RECIPE, overrides(folder, repos, run_dir))
        steps = [run.groups(step) for step in range(1, STEPS + 1)]
        result = outcome(
            run.curve("time/step").tolist(), steps, run.curve("train/grad_norm").tolist()
        )
        parts = ("time/wait", "time/update", "tokens/sampled", "groups/no_advantage")
        return result | {name: float(run.curve(name).iloc[1:].mean()) for name in parts}


if __name__ == "__main__":
    workloads.serve({"prepare": prepare, "ours": ours})

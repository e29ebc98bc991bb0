"""Measurements that need no model: sandboxes, packing, padding, and growth with size."""

import asyncio
import gc
import json
import subprocess
import sysconfig
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from shutil import copytree, ignore_patterns
from statistics import median
from typing import Any

import numpy as np

from benchmarks import workloads
from codescout_jax.analysis import load_run
from codescout_jax.config.data import RepoSettings
from codescout_jax.config.load import load_config
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.episodes.forest import RowBudget, computed_places, pack
from codescout_jax.episodes.records import Call, Episode, Group
from codescout_jax.episodes.store import read_groups, write_groups
from codescout_jax.learning.packing import row_layout
from codescout_jax.models.kernels.choose import FUSED_TILE
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runs.metrics import MetricsLog
from codescout_jax.tasks.read import read_tasks
from codescout_jax.tasks.task import Task
from sandboxes.repositories import register_folder

_LISTING = "find . -name .git -prune -o -type f -print0 | LC_ALL=C sort -z | xargs -0 cat | md5sum"


def _patch(text: str) -> str:
    return f"--- /dev/null\n+++ b/bug.py\n@@ -0,0 +1 @@\n+{text}\n"


def sandbox() -> dict[str, Any]:
    """Time sandboxes and clones of one repository: Python's standard library and NumPy."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        skipped = ignore_patterns("site-packages", "test", "__pycache__", "*.so", "*.a")
        copytree(sysconfig.get_path("stdlib"), folder / "source", ignore=skipped)
        copytree(Path(np.__file__).parent, folder / "source" / "numpy", ignore=skipped)
        repo, commit = register_folder(folder / "source", "", folder / "repos", folder / "cache")
        repos = RepoSettings(source=str(folder / "repos"), cache_dir=folder / "cache")
        patches = [_patch(f"bug = {n}") for n in range(4)]
        tasks = [Task(str(n), "?", repo, commit, patches[n], use_patch=True) for n in range(4)]
        ours = asyncio.run(_start_episodes(Workspaces(repos, SandboxSettings()), tasks))

        seconds = []
        for task in tasks[1:]:
            start = time.perf_counter()
            for episode in range(8):
                clone = folder / f"clone-{task.instance_id}-{episode}"
                _clone_and_patch(folder / "repos" / repo, clone, commit, task.patch)
            seconds.append(time.perf_counter() - start)
        listing = subprocess.run(
            ["bash", "-c", _LISTING], cwd=clone, check=True, capture_output=True, text=True
        )
    return ours | {"clone_seconds": median(seconds), "clone_check": listing.stdout.strip()}


def _clone_and_patch(origin: Path, clone: Path, commit: str, patch: str) -> None:
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", origin, clone], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=clone, check=True)
    subprocess.run(["git", "apply"], input=patch, text=True, cwd=clone, check=True)


async def _start_episodes(workspaces: Workspaces, tasks: list[Task]) -> dict[str, Any]:
    async def start_eight(task: Task) -> float:
        all_ready = asyncio.Barrier(8)

        async def episode() -> float:
            async with workspaces.shell(task) as shell:
                await shell.run("true")
                ready = time.perf_counter()
                await all_ready.wait()
            return ready

        start = time.perf_counter()
        return max(await asyncio.gather(*(episode() for _ in range(8)))) - start

    await start_eight(tasks[0])  # This warms the mirror.
    new = [await start_eight(task) for task in tasks[1:]]
    cached = [await start_eight(task) for task in tasks[1:]]
    async with workspaces.shell(tasks[-1]) as shell:
        commands = []
        for _ in range(200):
            start = time.perf_counter()
            await shell.run("true")
            commands.append(time.perf_counter() - start)
        files = (await shell.run("find -type f | wc -l")).output.strip()
        listing = (await shell.run(_LISTING)).output.strip()
    times = {
        "new_seconds": median(new),
        "cached_seconds": median(cached),
        "command_seconds": median(commands),
    }
    return times | {"files": int(files), "check": listing}


def _group(
    random: np.random.Generator, prompt: int, lengths: list[int], turns: int
) -> list[Episode]:
    """Episodes of these lengths that share a prompt. A fifth of the rest is sampled."""
    opening = random.integers(150_000, size=prompt, dtype=np.int32)
    episodes = []
    for length in lengths:
        rest = random.integers(150_000, size=length - prompt, dtype=np.int32)
        ids = np.concatenate([opening, rest])
        reply = (length - prompt) // turns // 5
        starts = np.linspace(prompt, length - reply, turns, dtype=int)
        calls = [Call.demonstration(ids[:at], ids[at : at + reply]) for at in starts]
        episodes.append(Episode("task", calls))
    return episodes


def packing() -> dict[str, Any]:
    """The time to pack 64 six-turn episodes of 40,000 tokens."""
    random = np.random.default_rng(0)
    episodes = [episode for _ in range(8) for episode in _group(random, 2000, [40_000] * 8, 6)]
    config = load_config("codescout_4b")
    budgets = row_layout(config.trainer, config.context, FUSED_TILE, 1).budgets
    start = time.perf_counter()
    pack(episodes, budgets, 4)
    return {"seconds": time.perf_counter() - start}


def padding() -> dict[str, Any]:
    """The share of padding with each recipe's own batch, rows and devices, over 20 updates.

    The recipes' real lengths are not published. These are log-normal, with a median of a quarter of
    the context.
    """
    shares = {}
    for recipe in ("codescout_1_7b", "codescout_4b", "codescout_14b", "openthoughts_sft_4b"):
        config = load_config(recipe)
        random = np.random.default_rng(0)
        devices = config.engine.first_gpu if config.steps else 8
        rows = devices // (config.mesh.tensor * config.mesh.sequence)
        budgets = row_layout(config.trainer, config.context, FUSED_TILE, rows).budgets
        groups = config.sft.batch_size if config.sft else config.rollout.groups_per_step
        size = 1 if config.sft else config.rollout.group_size
        real = 0
        total = 0
        for _ in range(20):
            drawn = random.lognormal(np.log(config.context / 4), 0.6, (groups, size))
            episodes = []
            for lengths in drawn.clip(2500, config.context).astype(int):
                episodes += _group(random, 1500, lengths.tolist(), 4)
            forest, tokens = pack(episodes, budgets, rows)
            real += tokens
            total += computed_places(forest, budgets, rows)
        shares[recipe] = 1 - real / total
    return shares


def _read_tasks(folder: Path, scale: int) -> Callable[[], object]:
    row = {"repo": "a/b", "base_commit": "main", "problem_statement": "It breaks. " * 100}
    lines = [json.dumps(row | {"instance_id": str(n)}) + "\n" for n in range(5000 * scale)]
    (folder / "t.jsonl").write_text("".join(lines))
    return lambda: read_tasks(str(folder / "t.jsonl"))


def _pack_and_store(folder: Path, scale: int) -> Callable[[], object]:
    random = np.random.default_rng(0)
    groups = [Group("task", _group(random, 1500, [10_000] * 8, 4)) for _ in range(8 * scale)]

    def work() -> None:
        episodes = [episode for group in groups for episode in group.episodes]
        pack(episodes, [RowBudget(40_960, 40_960)])
        write_groups(folder / "e.parquet", groups)
        read_groups(folder / "e.parquet")

    return work


def _log_and_load(folder: Path, scale: int) -> Callable[[], object]:
    def work() -> None:
        log = MetricsLog(RunFolder(folder), resumed_step=0)
        for step in range(1, 300 * scale + 1):
            log.write("rl", step, {f"metric/{n}": n / step for n in range(60)})
        log.close()
        load_run(folder)

    return work


def _cost(prepare: Callable[[Path, int], Callable[[], object]], scale: int) -> tuple[float, int]:
    """The best time of three, and Python's peak memory in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        work = prepare(Path(folder), scale)
        tracemalloc.start()
        work()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return min(timeit.repeat(work, gc.enable, number=1, repeat=3)), peak


def growth() -> dict[str, Any]:
    """Time and memory at ten times the usual size, as multiples of those at the usual size."""
    jobs = {"tasks": _read_tasks, "episodes": _pack_and_store, "steps": _log_and_load}
    factors = {}
    for name, prepare in jobs.items():
        seconds, memory = _cost(prepare, 1)
        large_seconds, large_memory = _cost(prepare, 10)
        factors[name] = {"time": large_seconds / seconds, "memory": large_memory / memory}
    return factors


if __name__ == "__main__":
    workloads.serve({"sandbox": sandbox, "packing": packing, "padding": padding, "growth": growth})

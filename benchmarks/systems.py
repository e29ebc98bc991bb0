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
    """The repository is the source of Python's standard library and of NumPy."""
    with tempfile.TemporaryDirectory() as name:
        folder, skipped = (
            Path(name),
            ignore_patterns("site-packages", "test", "__pycache__", "*.so", "*.a"),
        )
        copytree(sysconfig.get_path("stdlib"), folder / "source", ignore=skipped)
        copytree(Path(np.__file__).parent, folder / "source" / "numpy", ignore=skipped)
        repo, commit = register_folder(folder / "source", "", folder / "repos", folder / "cache")
        repos = RepoSettings(source=str(folder / "repos"), cache_dir=folder / "cache")
        tasks = [
            Task(str(n), "?", repo, commit, _patch(f"bug = {n}"), use_patch=True) for n in range(4)
        ]
        ours = asyncio.run(_start_episodes(Workspaces(repos, SandboxSettings()), tasks))

        seconds = []
        for task in tasks[1:]:
            start = time.perf_counter()
            for episode in range(8):
                clone = folder / f"clone-{task.instance_id}-{episode}"
                subprocess.run(
                    ["git", "clone", "--quiet", "--no-checkout", folder / "repos" / repo, clone],
                    check=True,
                )
                subprocess.run(["git", "checkout", "--quiet", commit], cwd=clone, check=True)
                subprocess.run(["git", "apply"], input=task.patch, text=True, cwd=clone, check=True)
            seconds.append(time.perf_counter() - start)
        listing = subprocess.run(
            ["bash", "-c", _LISTING], cwd=clone, check=True, capture_output=True, text=True
        )
    return ours | {"clone_seconds": median(seconds), "clone_check": listing.stdout.strip()}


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

    await start_eight(tasks[0])  # warms the mirror
    new, cached = [[await start_eight(task) for task in tasks[1:]] for _ in range(2)]
    async with workspaces.shell(tasks[-1]) as shell:
        commands = []
        for _ in range(200):
            start = time.perf_counter()
            await shell.run("true")
            commands.append(time.perf_counter() - start)
        files, listing = [
            (await shell.run(command)).output.strip()
            for command in ("find -type f | wc -l", _LISTING)
        ]
    times = {
        "new_seconds": median(new),
        "cached_seconds": median(cached),
        "command_seconds": median(commands),
    }
    return times | {"files": int(files), "check": listing}


def _group(
    random: np.random.Generator, prompt: int, lengths: list[int], turns: int
) -> list[Episode]:
    opening, episodes = random.integers(150_000, size=prompt, dtype=np.int32), []
    for length in lengths:
        ids = np.concatenate(
            [opening, random.integers(150_000, size=length - prompt, dtype=np.int32)]
        )
        reply = (length - prompt) // turns // 5
        starts = np.linspace(prompt, length - reply, turns, dtype=int)
        episodes.append(
            Episode("task", [Call.demonstration(ids[:at], ids[at : at + reply]) for at in starts])
        )
    return episodes


def packing() -> dict[str, Any]:
    """64 six-turn episodes of 40,000 tokens."""
    random = np.random.default_rng(0)
    episodes = [episode for _ in range(8) for episode in _group(random, 2000, [40_000] * 8, 6)]
    budgets = row_layout(load_config("codescout_4b").trainer, load_config("codescout_4b").context, FUSED_TILE, 1).budgets
    start = time.perf_counter()
    pack(episodes, budgets, 4)
    return {"seconds": time.perf_counter() - start}


def padding() -> dict[str, Any]:
    """Each recipe's own batch, rows and devices, over 20 updates.

    The recipes' real lengths are not published. These are log-normal, with a median of a quarter of the context.
    """
    shares = {}
    for recipe in ("codescout_1_7b", "codescout_4b", "codescout_14b", "openthoughts_sft_4b"):
        config, random = load_config(recipe), np.random.default_rng(0)
        devices = config.engine.first_gpu if config.steps else 8
        rows = devices // (config.mesh.tensor * config.mesh.sequence)
        budgets = row_layout(config.trainer, config.context, FUSED_TILE, rows).budgets
        rl = config.rollout.groups_per_step, config.rollout.group_size
        groups, size = (config.sft.batch_size, 1) if config.sft else rl
        real = total = 0
        for _ in range(20):
            lengths = random.lognormal(np.log(config.context / 4), 0.6, (groups, size)).clip(
                2500, config.context
            )
            episodes = [
                episode
                for row in lengths.astype(int)
                for episode in _group(random, 1500, row.tolist(), 4)
            ]
            forest, tokens = pack(episodes, budgets, rows)
            real += tokens
            total += computed_places(forest, budgets, rows)
        shares[recipe] = 1 - real / total
    return shares


def _read_tasks(folder: Path, scale: int) -> Callable[[], object]:
    row = {"repo": "a/b", "base_commit": "main", "problem_statement": "It breaks. " * 100}
    (folder / "t.jsonl").write_text(
        "".join(json.dumps(row | {"instance_id": str(n)}) + "\n" for n in range(5000 * scale))
    )
    return lambda: read_tasks(str(folder / "t.jsonl"))


def _pack_and_store(folder: Path, scale: int) -> Callable[[], object]:
    random = np.random.default_rng(0)
    groups = [Group("task", _group(random, 1500, [10_000] * 8, 4)) for _ in range(8 * scale)]

    def work() -> None:
        pack(
            [episode for group in groups for episode in group.episodes], [RowBudget(40_960, 40_960)]
        )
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


def growth() -> dict[str, Any]:
    """The best time of three, and Python's peak memory, at ten times the usual size over the same at the usual size."""
    factors = {}
    for name, prepare in {
        "tasks": _read_tasks,
        "episodes": _pack_and_store,
        "steps": _log_and_load,
    }.items():
        costs = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                work = prepare(Path(folder), scale)
                tracemalloc.start()
                work()
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                costs.append((min(timeit.repeat(work, gc.enable, number=1, repeat=3)), peak))
        factors[name] = {"time": costs[1][0] / costs[0][0], "memory": costs[1][1] / costs[0][1]}
    return factors


if __name__ == "__main__":
    workloads.serve({"sandbox": sandbox, "packing": packing, "padding": padding, "growth": growth})

"""Train `cpu_real_issues` and a control, and score them on real issues beside the search alone."""

import asyncio
import json
from pathlib import Path
from typing import Any

import click

from benchmarks.learning import codescout, publish
from codescout_jax.analysis import Run, load_run
from codescout_jax.config.data import RepoSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.localization.answers import score_levels, to_levels
from codescout_jax.envs.localization.search import Indexes, location_of
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.evaluation.intervals import bootstrap
from codescout_jax.evaluation.results import compare
from codescout_jax.search.ranking import Ranker
from codescout_jax.tasks.read import read_tasks
from codescout_jax.tasks.rows import write_rows
from codescout_jax.tasks.task import Task

RECIPE = "cpu_real_issues"
PROJECTS = ("sympy", "sphinx", "pytest", "xarray", "pylint", "requests", "seaborn", "flask")
F1S = ("f1/file", "f1/module", "f1/function")
SHOWN = (*F1S, "reward/mean", "answer/first_hit", "tools/searches")


def train(run_dir: Path, *overrides: str) -> Run:
    """A finished run is not trained again."""
    if not (run_dir / "export/final").exists():
        codescout("train", "--config", RECIPE, f"run_dir={run_dir}", *overrides)
    return load_run(run_dir)


def export(run: Run, step: int) -> Path:
    """In float32, so that it plays as its checkpoint does."""
    folder = run.path / f"export/step-{step}"
    if not folder.exists():
        codescout("export", str(run.path), f"--step={step}", f"--out={folder}", "--dtype=float32")
    return folder


def evaluate(model: Path | str, folder: Path, *overrides: str) -> Path:
    """The folder of the result."""
    settings = [f"model.path={model}", f"run_dir={folder}", "engine.max_batch=48"]
    codescout("eval", "--config", RECIPE, *settings, *overrides)
    (result,) = folder.glob("eval/*/result.json")
    return result.parent


def train_control(run: Run, warm_start: Path, seed: int, *overrides: str) -> Run:
    """More SFT from the warm start, for as many updates as fit into GRPO's time."""
    assert run.config and run.config.sft
    updates = round(seconds(run, "rl") / run.curve("time/update", "sft").iloc[1:].mean())
    settings = [
        f"model.path={warm_start}",
        f"seed={seed + 1000}",  # Another draw of tasks than the warm start's.
        f"sft.scripted_tasks={updates * run.config.sft.batch_size}",
        "steps=0",
        "data.validation=null",
    ]
    return train(run.path.with_name(f"control-{seed}"), *overrides, *settings)


def seconds(run: Run, stage: str) -> float:
    """Spent on episodes and updates, without validation and saving."""
    parts = ("time/wait", "time/update", "time/sync")
    return float(sum(run.curve(part, stage).sum() for part in parts))


async def first_hits(tasks: list[Task], repos: str) -> dict[str, Any]:
    """The scores of the search tool's first hit, when the query is the whole issue."""
    workspaces = Workspaces(RepoSettings(source=repos), SandboxSettings())
    indexes = Indexes(workspaces.cache_root)
    scores: dict[str, list[float]] = {name: [] for name in F1S}
    for task in tasks:
        assert task.gold is not None
        async with workspaces.snapshot(task) as tree:
            index = await indexes.of_snapshot(tree)
        hits = Ranker(index, task.problem_statement).search(task.problem_statement, 1)
        found = to_levels([location_of(hit) for hit in hits])
        for level, score in score_levels(found, task.gold).items():
            scores[f"f1/{level}"].append(score.f1)
    return {name: bootstrap(values) for name, values in scores.items()}


def shown(result: dict[str, Any]) -> dict[str, Any]:
    return {name: result["metrics"][name] for name in SHOWN}


@click.command(help=__doc__)
@click.option("--tasks", "source", required=True, help="SWE-bench Lite, with `file_changes`.")
@click.option("--repos", default=RepoSettings().source, help="As repos.source.")
@click.option("--seed", default=0)
@click.option("--runs", type=Path, default="runs/real_issues", help="Where the runs go.")
def main(source: str, repos: str, seed: int, runs: Path) -> None:
    tasks = [task for task in read_tasks(source) if task.repo.partition("/")[2] in PROJECTS]
    task_file = runs / f"tasks-{seed}.jsonl"
    write_rows((task.row for task in tasks), task_file)

    run = train(runs / f"seed-{seed}", f"repos.source={repos}", f"seed={seed}")
    warm_start = export(run, len(run.curve("train/loss", "sft")))
    control = train_control(run, warm_start, seed, f"repos.source={repos}")
    models: dict[str, Path | str] = {
        "bm25": "bm25",
        "warm_start": warm_start,
        "grpo": export(run, run.checkpoints[-1]),
        "control": export(control, control.checkpoints[-1]),
    }
    overrides = [f"repos.source={repos}", f"data.validation={task_file}"]
    folders = {
        name: evaluate(model, runs / f"{name}-{seed}-scores", *overrides)
        for name, model in models.items()
    }

    scores = {
        name: shown(json.loads((folder / "result.json").read_text()))
        for name, folder in folders.items()
    }
    others = ("warm_start", "control", "bm25")
    results = {
        "tasks": len(tasks),
        "scores": scores | {"first_hit": asyncio.run(first_hits(tasks, repos))},
        "grpo_minus": {name: shown(compare(folders[name], folders["grpo"])) for name in others},
        "seconds": {"grpo": seconds(run, "rl"), "control": seconds(control, "sft")},
    }
    publish(f"real_issues_{seed}", results)


if __name__ == "__main__":
    main()

"""What refill and the efficiency reward do to `cpu_real_issues`, from one warm start."""

import json
from pathlib import Path
from typing import Any

import click

from benchmarks.learning import publish
from benchmarks.real_issues import PROJECTS, evaluate, export, seconds, shown, train
from codescout_jax.analysis import Run
from codescout_jax.config.data import RepoSettings
from codescout_jax.evaluation.results import compare
from codescout_jax.tasks.read import read_tasks
from codescout_jax.tasks.rows import write_rows

ARMS = {
    "grpo": (),
    "refill": ("rollout.refill=2",),
    "efficiency": ("rewards=[multilevel_localization_f1_reward, efficient_f1_reward]",),
}


def train_arm(runs: Path, name: str, *overrides: str) -> Run:
    """The warm start is trained first, if it is not there."""
    start = train(runs / "warm_start", "steps=0", *overrides)
    return train(runs / name, "--from", str(start.path), *overrides, *ARMS[name])


def training_figures(run: Run) -> dict[str, Any]:
    """Over the whole RL stage."""
    summed = ("groups/count", "groups/no_advantage", "groups/refilled", "tokens/sampled")
    figures = {name: float(run.curve(name).sum()) for name in summed}
    figures["tools/novelty"] = float(run.curve("tools/novelty").mean())
    figures["validation f1/file"] = run.curve("f1/file", "eval").tolist()
    return figures | {"seconds": seconds(run, "rl")}


@click.command(help=__doc__)
@click.option("--tasks", "source", required=True, help="SWE-bench Lite, with `file_changes`.")
@click.option("--repos", default=RepoSettings().source, help="As repos.source.")
@click.option("--runs", type=Path, default="runs/controls", help="Where the runs go.")
def main(source: str, repos: str, runs: Path) -> None:
    tasks = [task for task in read_tasks(source) if task.repo.partition("/")[2] in PROJECTS]
    task_file = runs / "tasks.jsonl"
    write_rows((task.row for task in tasks), task_file)
    held_out = (f"repos.source={repos}", f"data.validation={task_file}")

    results = {}
    folders = {}
    for name in ARMS:
        run = train_arm(runs, name, f"repos.source={repos}")
        model = export(run, run.checkpoints[-1])
        folders[name] = evaluate(model, runs / f"{name}-scores", *held_out)
        results[name] = {
            "training": training_figures(run),
            "scores": shown(json.loads((folders[name] / "result.json").read_text())),
            "minus_grpo": shown(compare(folders["grpo"], folders[name])),
        }
    publish("controls", results)


if __name__ == "__main__":
    main()

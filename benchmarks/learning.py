"""Compare GRPO with more SFT, task by task.

Train `cpu_learning`, then a control that spends GRPO's time on more SFT.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

import click
import matplotlib.pyplot as plt
import pandas as pd

from codescout_jax.analysis import Run, load_run
from codescout_jax.config.load import load_config
from codescout_jax.evaluation.intervals import bootstrap

OUT = Path(__file__).parent / "out"
MEASURES = ["reward", "f1/file", "f1/module", "f1/function", "valid"]


def codescout(*arguments: str) -> None:
    """Run a command, with its output on standard error so that ours is only the results."""
    command = [sys.executable, "-m", "codescout_jax", *arguments]
    subprocess.run(command, check=True, stdout=sys.stderr)


def publish(name: str, results: dict[str, Any]) -> None:
    """Write NAME.json to benchmarks/out, and print it."""
    text = json.dumps(results, indent=2)
    OUT.mkdir(exist_ok=True)
    (OUT / f"{name}.json").write_text(text)
    click.echo(text)


def train(run_dir: Path, *overrides: str) -> Run:
    """A finished run is not trained again."""
    codescout("train", "--config", "cpu_learning", f"run_dir={run_dir}", *overrides)
    return load_run(run_dir)


def held_out(run: Run, step: int) -> pd.DataFrame:
    """The measures of the evaluation at `step`, with a row for each task.

    An episode is valid if every tool call was well formed and it ended with an answer that keeps
    the rules.
    """
    episodes = run.episodes().query("stage == 'eval' and step == @step")
    episodes = episodes.set_index("task_id").sort_index()
    well_formed = episodes["tools/invalid"] == 0
    answered = episodes["answer/given"] > episodes["answer/void"]
    episodes["valid"] = well_formed & answered
    return episodes[MEASURES].astype(float)


def gain(before: pd.DataFrame, after: pd.DataFrame) -> dict[str, Any]:
    """The mean change of reward with its interval, split by whether both episodes were valid."""
    change = after["reward"] - before["reward"]
    both_valid = (before["valid"] * after["valid"]) > 0
    return bootstrap(change.tolist()) | {
        "from_valid_calls": change[~both_valid].sum() / len(change),
        "from_better_search": change[both_valid].sum() / len(change),
    }


def plot(steps: pd.DataFrame, scores: dict[str, pd.DataFrame], start: int) -> None:
    """Write learning.png: the training reward, and held-out rewards with their intervals."""
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    reward = steps["reward/mean"]
    smoothed = reward.rolling(8, min_periods=1).mean()
    axes.plot(steps["step"], reward, color="C0", alpha=0.25, label="training, each step")
    axes.plot(steps["step"], smoothed, color="C0", label="mean of 8 steps")
    last = steps["step"].max()
    points = [("sft", start, "oC1"), ("grpo", last, "oC2"), ("control", last, "sC7")]
    for name, step, style in points:
        interval = bootstrap(scores[name]["reward"].tolist())
        mean = interval["mean"] or 0
        below = mean - (interval["low"] or 0)
        above = (interval["high"] or 0) - mean
        label = f"held out: {name}"
        axes.errorbar(step, mean, [[below], [above]], fmt=style, capsize=3, label=label)
    axes.set(xlabel="step", ylabel="reward", ylim=(0, 3.1))
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(OUT / "learning.png", dpi=110)


@click.command(help=__doc__)
@click.option("--runs", type=Path, default="runs", help="Where the two runs go.")
def main(runs: Path) -> None:
    """Write learning.json and learning.png to benchmarks/out, and print the first."""
    sft = load_config("cpu_learning").sft
    assert sft is not None
    run = train(runs / "cpu_learning")
    warm_start = run.metrics.query("stage == 'sft'")
    steps = run.metrics.query("stage == 'rl'")
    seconds = steps[["time/wait", "time/update", "time/sync"]].to_numpy().sum()

    start = len(warm_start)
    exported = runs / "cpu_learning_sft"
    if not exported.exists():
        options = (f"--step={start}", f"--out={exported}", "--dtype=float32")
        codescout("export", str(run.path), *options)
    # As many tasks as GRPO had, for the number of passes that comes nearest to its time.
    tasks = int(steps["groups/count"].sum())
    epoch_seconds = median(warm_start["time/update"]) * tasks / sft.batch_size
    more = [
        f"sft.epochs={round(seconds / epoch_seconds)}",
        f"sft.scripted_tasks={tasks}",
        "checkpoint.every=10000",
    ]
    control = train(runs / "cpu_learning_control", f"model.path={exported}", "steps=0", *more)
    more_sft = control.metrics.query("stage == 'sft'")

    scores = {
        "untrained": held_out(run, 0),
        "sft": held_out(run, start),
        "grpo": held_out(run, start + len(steps)),
        "control": held_out(control, len(more_sft)),
    }
    results = {
        "tasks": len(scores["sft"]),
        "scores": {name: frame.mean().to_dict() for name, frame in scores.items()},
        "grpo": {
            "updates": len(steps),
            "seconds": seconds,
            "gain": gain(scores["sft"], scores["grpo"]),
        },
        "control": {
            "updates": len(more_sft),
            "seconds": more_sft["time/update"].sum(),
            "gain": gain(scores["sft"], scores["control"]),
        },
        "grpo_over_control": gain(scores["control"], scores["grpo"]),
    }
    OUT.mkdir(exist_ok=True)
    plot(steps, scores, start)
    publish("learning", results)


if __name__ == "__main__":
    main()

"""Count the episodes that distillation and GRPO need to lift the same student's held-out reward.

Each seed's student is `cpu_learning`'s short warm start. The teacher is seed 0's GRPO, which
therefore runs longer.
"""

from pathlib import Path

import click

from benchmarks.learning import codescout, publish
from codescout_jax.analysis import Run, load_run

SEEDS = (0, 1)
SHARED = ("--config", "cpu_learning", "data.validation.count=60")


def train_grpo(runs: Path, seed: int) -> Run:
    """A finished run is not trained again."""
    folder = runs / f"grpo-{seed}"
    steps = 32 if seed == 0 else 12
    settings = (f"run_dir={folder}", f"seed={seed}", f"steps={steps}", "validation.every=4")
    codescout("train", *SHARED, *settings)
    return load_run(folder)


def train_student(runs: Path, seed: int) -> Run:
    """From the checkpoint at which this seed's GRPO began, with no task reward."""
    grpo = load_run(runs / f"grpo-{seed}")
    teacher = runs / "grpo-0/export/final"
    folder = runs / f"distill-{seed}"
    settings = (f"run_dir={folder}", f"seed={seed}", "steps=12", "validation.every=4")
    distill = (f"distill.teacher={teacher}", "distill.reward_weight=0", "loss.average=tokens")
    codescout("train", *SHARED, "--from", f"{grpo.path}:{rl_start(grpo)}", *settings, *distill)
    return load_run(folder)


def rl_start(run: Run) -> int:
    """The last step of SFT."""
    return len(run.curve("train/loss", "sft"))


def reward_by_episodes(run: Run) -> dict[int, float]:
    """The held-out reward, by the number of training episodes played until then."""
    assert run.config is not None
    episodes_per_step = run.config.rollout.group_size * run.config.rollout.groups_per_step
    start = rl_start(run)
    return {
        (step - start) * episodes_per_step: round(reward, 3)
        for step, reward in run.curve("reward/mean", "eval").items()
        if step >= start
    }


@click.command(help=__doc__)
@click.option("--runs", type=Path, default="runs/distillation", help="Where the runs go.")
def main(runs: Path) -> None:
    trained = [train_grpo(runs, seed) for seed in SEEDS]
    trained += [train_student(runs, seed) for seed in SEEDS]
    publish("distillation", {run.name: reward_by_episodes(run) for run in trained})


if __name__ == "__main__":
    main()

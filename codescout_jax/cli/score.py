"""`codescout score`: score predictions made anywhere."""

import json
from typing import Any

import click

from codescout_jax.cli.grading import IMAGES, grading_options, make_grader
from codescout_jax.console import format_table, printable

_UNPAIRED = {
    "missing": "task(s) have no prediction and score 0",
    "unknown": "prediction(s) match no task and are ignored",
    "unlabelled": "task(s) have no `file_changes` and are left out",
    "ungraded": "task(s) can't be graded and are left out",
    "repeated": "id(s) have several predictions, of which the first counts",
}


@click.command()
@click.option(
    "--tasks", required=True, help="A task file, folder or hub data set, with labels or tests."
)
@click.option(
    "--predictions",
    required=True,
    help="JSON Lines: instance_id, and locations, LocAgent's found_* lists, or model_patch.",
)
@click.option(
    "--repos", help="A URL pattern or a folder of repositories. Locations are scored without it."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@IMAGES
@grading_options
def command(tasks: str, predictions: str, repos: str | None, as_json: bool, **grading: Any) -> None:
    """Score locations by precision, recall and F1, or patches by their tests. Each is the mean
    over all the tasks.
    """
    import asyncio

    from codescout_jax.envs.localization.predictions import read_predictions
    from codescout_jax.evaluation.patches import holds_patches, score_patches
    from codescout_jax.evaluation.scoring import score_predictions
    from codescout_jax.tasks.read import read_tasks

    known = read_tasks(tasks, need_issue=False)
    if holds_patches(predictions):
        result = asyncio.run(score_patches(known, predictions, make_grader(repos, **grading)))
    else:
        result = score_predictions(known, read_predictions(predictions))
    _warn_of_unpaired(result)
    if as_json:
        click.echo(json.dumps(result))
    elif "resolved" in result:
        click.echo(_describe_patches(result))
    else:
        click.echo(_describe_locations(result))


def _warn_of_unpaired(result: dict[str, Any]) -> None:
    for key, meaning in _UNPAIRED.items():
        ids = result.get(key)
        if ids:
            examples = ", ".join(list(ids)[:5]) + (", …" if len(ids) > 5 else "")
            click.echo(f"{len(ids)} {meaning}: {printable(examples)}", err=True)


def _describe_patches(result: dict[str, Any]) -> str:
    reward = sum(result["rewards"].values()) / result["tasks"]
    return f"{result['tasks']} tasks: {result['resolved']:.1%} resolved, mean reward {reward:.4f}"


def _describe_locations(result: dict[str, Any]) -> str:
    from codescout_jax.envs.localization.answers import LEVELS

    rows = [[f"{result['tasks']} tasks", "precision", "recall", "F1"]]
    for level in LEVELS:
        rows.append([level, *(f"{value:.6f}" for value in result[level].values())])
    return format_table(rows, align_right=True)

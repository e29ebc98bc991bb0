"""`codescout score`: score predictions made anywhere."""

import json

import click

_UNPAIRED = {
    "missing": "task(s) have no prediction and score 0",
    "unknown": "prediction(s) match no task and are ignored",
    "repeated": "id(s) have several predictions, of which the first counts",
}


@click.command()
@click.option("--tasks", required=True, help="A task file, folder or hub data set, with labels.")
@click.option(
    "--predictions", required=True, help="JSON Lines: instance_id, and locations or LocAgent's found_* lists."
)
@click.option("--repos", help="A URL pattern or a folder of repositories. Locations are scored without it.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(tasks: str, predictions: str, repos: str | None, as_json: bool) -> None:
    """Score predictions: precision, recall and F1, each the mean over all the tasks."""
    from codescout_jax.envs.localization.answers import LEVELS
    from codescout_jax.evaluation.predictions import read_predictions
    from codescout_jax.evaluation.scoring import score_predictions
    from codescout_jax.tasks.read import read_tasks

    result = score_predictions(read_tasks(tasks, need_issue=False), read_predictions(predictions))
    for key, meaning in _UNPAIRED.items():
        if ids := result[key]:
            click.echo(f"{len(ids)} {meaning}: {', '.join(ids[:5])}{', …' if ids[5:] else ''}", err=True)
    if as_json:
        click.echo(json.dumps(result))
        return
    click.echo(f"{result['tasks']} tasks".ljust(12) + f"{'precision':>11}{'recall':>11}{'F1':>11}")
    for level in LEVELS:
        click.echo(f"{level:12}" + "".join(f"{value:11.6f}" for value in result[level].values()))

"""`codescout eval`."""

import json
import sys

import click


@click.command()
@click.option(
    "--config",
    "name",
    metavar="NAME_OR_FILE",
    help="A YAML file, a recipe's name, or a run's config.yaml.",
)
@click.option(
    "--compare",
    nargs=2,
    metavar="FIRST SECOND",
    help="Compare two finished evaluations, task by task.",
)
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print one JSON object; with eval.checkpoint=all, a list.",
)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(
    name: str | None, compare: tuple[str, str] | None, as_json: bool, overrides: tuple[str, ...]
) -> None:
    """Run a model on tasks and score it. The same command resumes."""
    if compare and not (name or overrides):
        _compare(*compare, as_json)
    elif name and not compare:
        _evaluate(name, overrides, as_json)
    else:
        raise click.UsageError("Give either --config, with any overrides, or --compare.")


def _evaluate(name: str, overrides: tuple[str, ...], as_json: bool) -> None:
    from codescout_jax.config.load import load_config
    from codescout_jax.errors import StoppedError
    from codescout_jax.evaluation.evaluate import evaluate
    from codescout_jax.evaluation.subjects import find_subjects, prepare_jax
    from codescout_jax.evaluation.tables import describe_result, describe_steps
    from codescout_jax.runtime.signals import StopRequest

    config = load_config(name, overrides)
    prepare_jax(config.model, config.engine, config.eval)
    config, subjects, run = find_subjects(config)
    results = []
    try:
        with StopRequest() as stop:
            for result in evaluate(config, subjects, run, stop):
                results.append(result)
                if not as_json:
                    click.echo(describe_result(result) + "\n")
    except StoppedError:
        click.echo("Stopped. The same command plays the episodes that are left.", err=True)
        sys.exit(128 + (stop.signal or 0))
    if as_json:
        click.echo(json.dumps(results if config.eval.checkpoint == "all" else results[0]))
    elif len(results) > 1:
        click.echo(describe_steps(results))


def _compare(first: str, second: str, as_json: bool) -> None:
    from codescout_jax.evaluation.results import compare
    from codescout_jax.evaluation.tables import describe_comparison

    comparison = compare(first, second)
    click.echo(json.dumps(comparison) if as_json else describe_comparison(comparison))

"""`codescout bench`."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from codescout_jax.errors import CodeScoutError

FORMAT_VERSION = 1


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the JSON to this file, again after each case.",
)
@click.option("--only", default="", metavar="TEXT", help="Run the cases whose names hold this.")
def command(as_json: bool, out: Path | None, only: str) -> None:
    """Check the fused kernels on the first device, and time updates and sampling there.

    It needs no network and no weights. A CPU gets toy sizes.
    """
    from codescout_jax.plan.bench.runner import Worker, run_cases

    with closing(Worker()) as worker:
        machine = worker.call("describe")
        every_name = machine.pop("names")
        names = [name for name in every_name if only in name]
        if not names:
            raise CodeScoutError(f"No case holds '{only}'. They are: {', '.join(every_name)}.")
        cases: list[dict[str, Any]] = []
        results = {"version": FORMAT_VERSION, **machine, "cases": cases}
        _save(results, out)

        width = max(map(len, every_name))
        click.echo("{device}, in {dtype}, on JAX {jax}".format(**machine), err=as_json)
        if machine["device"] == "cpu":
            click.echo("These are toy sizes. If there is a GPU, see `codescout doctor`.", err=True)
        for name, reason in machine["skipped"].items():
            click.echo(f"{name:{width}}  skipped. {reason}", err=as_json)
        for case in run_cases(worker, names):
            cases.append(case)
            _save(results, out)
            click.echo(f"{case['name']:{width}}  {describe(case)}", err=as_json)
    if as_json:
        click.echo(json.dumps(results))
    failed = [case["name"] for case in cases if not case["ok"]]
    if failed:
        raise CodeScoutError(f"These cases failed: {', '.join(failed)}.")


def describe(case: dict[str, Any]) -> str:
    """One case's result, on a line."""
    if not case["ok"]:
        return f"FAILED. {' '.join(case['error'].split())}"
    parts = [f"{case['tokens_per_second']:>11,.0f} tokens/s"]
    if case["share_of_peak"] is not None:
        parts.append(f"{case['share_of_peak']:.1%} of peak")
    if case["published_tokens_per_second"]:
        parts.append(f"prime-rl publishes {case['published_tokens_per_second']:,.0f} on an H100")
    if "kernels" in case:
        parts.append(f"{case['kernels']} kernels")
    if "kernel_error" in case:
        parts.append(f"within {case['kernel_error']:.1g} of the reference")
    if "prompt_tokens_per_second" in case:
        parts.append(f"prompts at {case['prompt_tokens_per_second']:,.0f}")
    return ", ".join(parts)


def _save(results: dict[str, Any], out: Path | None) -> None:
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(results, indent=2) + "\n")

"""`codescout plan`."""

import json
import math
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from codescout_jax.console import format_table

if TYPE_CHECKING:
    from codescout_jax.plan.duration import Span
    from codescout_jax.plan.planner import Phase, Plan


def _finite(_: click.Context, __: click.Parameter, price: float | None) -> float | None:
    if price is not None and not math.isfinite(price):
        raise click.BadParameter("it must be a number, such as 2.50")
    return price


@click.command()
@click.option(
    "--config",
    "name",
    required=True,
    metavar="NAME_OR_FILE",
    help="A YAML file, or a recipe's name.",
)
@click.option(
    "--price",
    type=click.FloatRange(min=0),
    callback=_finite,
    metavar="NUMBER",
    help="What one GPU or TPU chip costs for an hour.",
)
@click.option(
    "--episode-tokens",
    type=click.IntRange(min=1),
    metavar="N",
    help="The mean length of an episode or an SFT row, if you know it.",
)
@click.option(
    "--sft-rows", type=click.IntRange(1, 10**9), metavar="N", help="How many rows SFT has."
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(
    name: str,
    price: float | None,
    episode_tokens: int | None,
    sft_rows: int | None,
    as_json: bool,
    overrides: tuple[str, ...],
) -> None:
    """Compile the train step for the config's hardware, with none attached. Say whether it fits,
    how long the run takes, and what that costs.
    """
    from codescout_jax.config.load import load_config
    from codescout_jax.plan.hardware import detached_devices, trainer_devices_a_host

    config = load_config(name, overrides)
    with detached_devices(config.hardware, trainer_devices_a_host(config)) as devices:
        from codescout_jax.plan.duration import Known
        from codescout_jax.plan.planner import make_plan

        plan = make_plan(config, devices, Known(episode_tokens, sft_rows), price)
    click.echo(json.dumps(asdict(plan)) if as_json else "\n".join(describe(plan)))


def describe(plan: "Plan") -> Iterator[str]:
    """The plan as paragraphs of text, ending with the verdict and any advice."""
    axes = [f"{axis} {size}" for axis, size in plan.mesh.items() if size > 1]
    mesh = " × ".join(axes) or "one device"
    yield (
        f"The trainer has {plan.devices} × {plan.device} ({mesh}). "
        f"The context is {plan.context:,} tokens."
    )
    fused = "is" if plan.fused_kernel else "is not"
    yield f"Kernels: {plan.kernels}, in {plan.dtype}. Fused attention {fused} in the programs."
    if plan.kernels == "cudnn":
        yield "cuDNN compiles only beside a GPU, so its own workspace (about 0.1 GiB) is left out."
    yield "\n" + _memory_table(plan.phases)

    for phase in plan.phases:
        if phase.collectives:
            yield f"\nCollectives in {_title(phase)} (a loop's are counted once):"
            yield textwrap.indent(_collectives_table(phase), "  ")

    room = plan.server_cache_tokens
    if room is not None:
        yield f"\nBeside its weights, each SGLang server has room for about {room:,} tokens."
        if room < plan.context:
            yield (
                "That is less than one context. "
                "Raise engine.tensor_parallel, and lower engine.servers to match."
            )

    if plan.engine_cache_tokens:
        yield f"\nThe built-in engine's KV cache holds {plan.engine_cache_tokens:,} tokens."

    yield f"\nThe run takes about {_span(plan.hours)} hours. That is an estimate, from these:"
    for assumption in plan.assumptions:
        yield f"  {assumption}"
    if plan.cost:
        yield f"At that price, it costs {_span(plan.cost)}."

    share = plan.peak_bytes / plan.capacity_bytes
    peak = f"{_gib(plan.peak_bytes)} of {_gib(plan.capacity_bytes)} GiB ({share:.0%})"
    verdict = "It fits" if plan.fits else "It does not fit"
    yield f"\n{verdict}: the peak is {peak}, and the limit is {_gib(plan.limit_bytes)} GiB."
    if plan.advice:
        yield "Plan again with one or more of these:"
    for advice in plan.advice:
        yield f"  {shlex.join(advice.overrides)}\n      {advice.reason}"


def _memory_table(phases: Sequence["Phase"]) -> str:
    rows = [["GiB a device", *map(_title, phases)]]
    for part in phases[0].memory:
        rows.append([part.replace("_", " "), *(_gib(phase.memory[part]) for phase in phases)])
    rows.append(["total", *(_gib(sum(phase.memory.values())) for phase in phases)])
    return format_table(rows, align_right=True)


def _collectives_table(phase: "Phase") -> str:
    rows = []
    for collective in phase.collectives:
        largest = f"the largest {collective.largest}, {collective.largest_bytes / 1024**2:,.1f} MiB"
        rows.append([str(collective.count), collective.kind, largest])
    return format_table(rows)


def _span(span: "Span") -> str:
    """To two figures, which is more than is known."""
    return " to ".join(f"{float(f'{end:.2g}'):,.10g}" for end in (span.low, span.high))


def _title(phase: "Phase") -> str:
    return f"{phase.stage} {phase.name}"


def _gib(size: int) -> str:
    return f"{size / 1024**3:.1f}"

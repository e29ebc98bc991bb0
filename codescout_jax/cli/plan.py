"""`codescout plan`."""

import json
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from codescout_jax.console import format_table

if TYPE_CHECKING:
    from codescout_jax.plan.planner import Phase, Plan


@click.command()
@click.option(
    "--config",
    "name",
    required=True,
    metavar="NAME_OR_FILE",
    help="A YAML file, or a recipe's name.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def command(name: str, as_json: bool, overrides: tuple[str, ...]) -> None:
    """Compile the train step for the config's hardware, with none attached, and say whether it
    fits.
    """
    from codescout_jax.config.load import load_config
    from codescout_jax.plan.hardware import detached_devices, trainer_device_count

    config = load_config(name, overrides)
    with detached_devices(config.hardware, trainer_device_count(config)) as devices:
        from codescout_jax.plan.planner import make_plan

        plan = make_plan(config, devices)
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
    yield f"Kernels: {plan.kernels}. Fused attention {fused} in the compiled programs."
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


def _title(phase: "Phase") -> str:
    return f"{phase.stage} {phase.name}"


def _gib(size: int) -> str:
    return f"{size / 1024**3:.1f}"

"""`codescout plan`."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from codescout_jax.plan.planner import Plan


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
    """Compile the train step for the config's hardware, with none attached, and say whether it fits."""
    from codescout_jax.config.load import load_config
    from codescout_jax.plan.hardware import detached_devices, trainer_device_count

    config = load_config(name, overrides)
    with detached_devices(config.hardware, trainer_device_count(config)) as devices:
        from codescout_jax.plan.planner import make_plan

        plan = make_plan(config, devices)
    click.echo(json.dumps(asdict(plan)) if as_json else "\n".join(describe(plan)))


def describe(plan: "Plan") -> Iterator[str]:
    mesh = (
        " × ".join(f"{axis} {size}" for axis, size in plan.mesh.items() if size > 1) or "one device"
    )
    yield f"The trainer has {plan.devices} × {plan.device} ({mesh}). The context is {plan.context:,} tokens."
    yield f"Kernels: {plan.kernels}. Fused attention is {'' if plan.fused_kernel else 'not '}in the compiled programs."

    titles = [f"{phase.stage} {phase.name}" for phase in plan.phases]
    table = {
        part.replace("_", " "): [phase.memory[part] for phase in plan.phases]
        for part in plan.phases[0].memory
    }
    table["total"] = [sum(phase.memory.values()) for phase in plan.phases]
    yield f"\n{'GiB a device':<16}" + "".join(f"  {title}" for title in titles)
    for part, sizes in table.items():
        yield f"{part:<16}" + "".join(
            f"  {_gib(size):>{len(title)}}" for title, size in zip(titles, sizes, strict=True)
        )

    for title, phase in zip(titles, plan.phases, strict=True):
        if phase.collectives:
            yield f"\nCollectives in {title} (a loop's are counted once):"
        for own in phase.collectives:
            yield f"  {own.count:>3} {own.kind:<19} the largest {own.largest}, {own.largest_bytes / 1024**2:,.1f} MiB"

    if plan.server_cache_tokens is not None:
        yield f"\nBeside its weights, each SGLang server has room for about {plan.server_cache_tokens:,} tokens."
        if plan.server_cache_tokens < plan.context:
            yield "That is less than one context. Raise engine.tensor_parallel, and lower engine.servers to match."

    share = f"{_gib(plan.peak_bytes)} of {_gib(plan.capacity_bytes)} GiB ({plan.peak_bytes / plan.capacity_bytes:.0%})"
    verdict = "It fits" if plan.fits else "It does not fit"
    yield f"\n{verdict}: the peak is {share}, and the limit is {_gib(plan.limit_bytes)} GiB."
    if plan.advice:
        yield "Plan again with one or more of these:"
    for advice in plan.advice:
        yield f"  {shlex.join(advice.overrides)}\n      {advice.reason}"


def _gib(size: int) -> str:
    return f"{size / 1024**3:.1f}"

"""Two cases of `codescout bench`, under the flags and in the format of release 0.1.0.

python benchmarks/gpu.py            needs the `cuda` extra
python benchmarks/gpu.py --tiny     a toy, on any device
"""

import json
from typing import Any

import click
import jax

from codescout_jax.config.model import ModelSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.kernels.check import attention_errors
from codescout_jax.models.kernels.choose import kernel_routes
from codescout_jax.models.load import compute_dtype
from codescout_jax.plan.bench import models
from codescout_jax.plan.bench.cases import Case, full_size_cases
from codescout_jax.plan.bench.updates import UpdateCase
from codescout_jax.runtime.accelerators import peak_flops

_NAMES = {
    "Qwen3-0.6B, full": "update/Qwen3-0.6B/rl-chains",
    "Qwen3-4B, LoRA": "update/Qwen3-4B-lora/rl-chains",
}


def measure(name: str, case: Case) -> dict[str, Any]:
    """The kernels' error against the reference, and the median speed of an RL update."""
    assert isinstance(case.measure, UpdateCase)
    config = case.measure.config
    device = jax.local_devices()[0]
    dtype = compute_dtype(ModelSettings(path="random"), device)
    measured = case.measure()
    routes = {route.name: route for route in kernel_routes("auto", device, dtype, config)}
    route = routes[str(measured.details["kernels"])]
    peak = peak_flops(device.device_kind)
    return {
        "name": name,
        "device": device.device_kind,
        "kernels": route.name,
        "kernel_error": max(attention_errors(route, config, dtype).values()),
        "tokens": measured.tokens,
        "tokens_per_second": measured.tokens / measured.seconds,
        "utilisation": measured.flops / measured.seconds / peak if peak else None,
        "published_tokens_per_second": case.published,
    }


@click.command()
@click.option("--tiny", is_flag=True, help="Toy sizes on any device, to test this script.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as one JSON list.")
def main(tiny: bool, as_json: bool) -> None:
    """Time whole RL updates at 16,384 tokens a row. `codescout bench` does this and more."""
    if not tiny and jax.default_backend() != "gpu":
        raise click.ClickException("JAX sees no GPU. Install the `cuda` extra, or use --tiny.")
    by_name = {case.name: case for case in full_size_cases()}
    cases = {name: by_name[own] for name, own in _NAMES.items()}
    if tiny:
        cases = {"toy, LoRA": Case("toy", UpdateCase(models.TOY, 128, lora=True))}
    try:
        results = [measure(name, case) for name, case in cases.items()]
    except CodeScoutError as error:
        raise click.ClickException(str(error)) from error
    line = "{name} on {device}: {tokens_per_second:,.0f} tokens/s, with the {kernels} kernels"
    click.echo(json.dumps(results) if as_json else "\n".join(line.format(**own) for own in results))


if __name__ == "__main__":
    main()

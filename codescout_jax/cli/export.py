"""`codescout export`."""

import os
from pathlib import Path

import click

from codescout_jax.errors import CodeScoutError


@click.command()
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    help="A new folder, or an export to replace.",
)
@click.option(
    "--step", type=click.IntRange(min=1), help="The checkpoint to export. By default, the latest."
)
@click.option(
    "--adapter/--merged",
    default=None,
    help="For a LoRA run. By default, as its export.adapter says.",
)
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float32"]),
    help="By default, the run's export.dtype.",
)
def command(
    run_dir: Path, out: Path, step: int | None, adapter: bool | None, dtype: str | None
) -> None:
    """Write a checkpoint as a Hugging Face model folder or a PEFT adapter."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # The run may still hold the accelerators.

    import jax

    from codescout_jax.config.model import MeshSettings
    from codescout_jax.models.sharding import make_mesh
    from codescout_jax.runs.exporter import Exporter
    from codescout_jax.runs.folder import RunFolder
    from codescout_jax.runs.restore import load_checkpoint, run_config, saved_step

    folder = RunFolder(run_dir)
    step = saved_step(folder, step)
    config = run_config(folder)
    if adapter and not config.model.lora:
        raise CodeScoutError(
            f"{run_dir} trained the whole model, so it has no adapter. Leave out --adapter."
        )
    flags = {"adapter": adapter, "dtype": dtype}
    given = {key: value for key, value in flags.items() if value is not None}
    settings = config.export.model_copy(update=given)
    mesh = make_mesh(MeshSettings(), jax.devices()[:1])
    source, model = load_checkpoint(folder, step, mesh)
    Exporter(settings, source, config.agent_settings()).write(model, step, out)

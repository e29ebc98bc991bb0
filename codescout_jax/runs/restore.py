"""A run's model, read from its checkpoints. The run may still be training."""

from contextlib import closing
from pathlib import Path

from jax.sharding import Mesh

from codescout_jax.config.load import load_config, read_yaml
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.load import abstract_model, is_trained, load_model
from codescout_jax.models.source import ModelSource
from codescout_jax.runs.checkpoints import Checkpoints
from codescout_jax.runs.folder import PROVENANCE, RunFolder


def saved_step(folder: RunFolder, step: int | None = None) -> int:
    """That step if the run has a checkpoint of it; by default, its latest."""
    if not folder.config.is_file():
        raise CodeScoutError(
            f"{folder.path} is not a run folder: it has no config.yaml. Give the run's run_dir."
        )
    steps = folder.saved_steps()
    if not steps:
        raise CodeScoutError(
            f"{folder.path} has no checkpoint yet. One is saved every `checkpoint.every` steps."
        )
    if step is not None and step not in steps:
        saved = ", ".join(map(str, steps))
        raise CodeScoutError(f"{folder.path} has no checkpoint of step {step}. It has {saved}.")
    return steps[-1] if step is None else step


def run_config(folder: RunFolder) -> Config:
    """With the base model pinned to the folder, or the hub commit, that the run was trained on."""
    config = load_config(folder.config)
    base = read_yaml(folder.config).get(PROVENANCE, {}).get("model_folder")
    steps = folder.saved_steps()
    pinned = {}
    if base and Path(base).is_dir():
        pinned["path"] = base
    elif steps:
        with closing(Checkpoints(folder.checkpoints, read_only=True)) as checkpoints:
            commit = checkpoints.position(steps[-1]).get("model")
        pinned["revision"] = commit or config.model.revision
    return config.model_copy(update={"model": config.model.model_copy(update=pinned)})


def load_checkpoint(folder: RunFolder, step: int | None, mesh: Mesh) -> tuple[ModelSource, Decoder]:
    """The model at `step` (by default the latest), on any mesh, and the one that it began as."""
    step = saved_step(folder, step)
    settings = run_config(folder).model
    source = ModelSource.open(settings, weights=False)
    model = abstract_model(source, mesh)
    shapes = model.weights()
    trained = {name: shape for name, shape in shapes.items() if is_trained(name, settings)}
    frozen = {}
    has_frozen = len(trained) < len(shapes)
    # Checkpoints hold no frozen weights, and no vision tower or MTP head for an export to copy.
    if has_frozen or source.config.recurrence:
        source = ModelSource.open(settings)
    if has_frozen:
        base = load_model(source, mesh).weights()
        frozen = {name: base.pop(name) for name in shapes if name not in trained}
        del base
    with closing(Checkpoints(folder.checkpoints, read_only=True)) as checkpoints:
        checkpoints.position(step)  # Refuses a newer format.
        return source, model.with_weights(frozen | checkpoints.restore(step, "weights", trained))

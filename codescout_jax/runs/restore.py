"""A run's model, outside the run: for evaluation and export. The run may still be training."""

from contextlib import closing
from pathlib import Path

from jax.sharding import Mesh

from codescout_jax.config.load import PROVENANCE, load_config, read_yaml
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.load import abstract_model, is_trained, load_model
from codescout_jax.models.source import ModelSource
from codescout_jax.runs.checkpoints import Checkpoints


def saved_step(run_dir: Path, step: int | None = None) -> int:
    """That step if the run has a checkpoint of it; by default, its latest."""
    if not (run_dir / "config.yaml").is_file():
        raise CodeScoutError(
            f"{run_dir} is not a run folder: it has no config.yaml. Give the run's run_dir."
        )
    steps = []
    if (run_dir / "checkpoints").is_dir():
        with closing(Checkpoints(run_dir / "checkpoints", read_only=True)) as checkpoints:
            steps = checkpoints.steps
    if not steps:
        raise CodeScoutError(
            f"{run_dir} has no checkpoint yet. One is saved every `checkpoint.every` steps."
        )
    if step is not None and step not in steps:
        raise CodeScoutError(
            f"{run_dir} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}."
        )
    return steps[-1] if step is None else step


def run_config(run_dir: Path) -> Config:
    """With the base model pinned to the folder, or the hub commit, that the run was trained on."""
    path = run_dir / "config.yaml"
    config, pinned = load_config(path), {}
    if (folder := read_yaml(path).get(PROVENANCE, {}).get("model_folder")) and Path(
        folder
    ).is_dir():
        pinned["path"] = folder
    elif (run_dir / "checkpoints").is_dir():
        with closing(Checkpoints(run_dir / "checkpoints", read_only=True)) as checkpoints:
            if checkpoints.steps and (
                commit := checkpoints.position(checkpoints.steps[-1]).get("model")
            ):
                pinned["revision"] = commit
    return config.model_copy(update={"model": config.model.model_copy(update=pinned)})


def load_checkpoint(
    run_dir: Path, step: int | None, mesh: Mesh
) -> tuple[Config, ModelSource, Decoder]:
    """The model at `step` (by default the latest), on any mesh. Base weights are read only if some were frozen."""
    step = saved_step(run_dir, step)
    config = run_config(run_dir)
    source = ModelSource.open(config.model, weights=False)
    model = abstract_model(source, mesh)
    trained = {
        name: like for name, like in model.weights().items() if is_trained(name, config.model)
    }
    frozen = {}
    if len(trained) < len(model.weights()):
        source = ModelSource.open(config.model)
        frozen = {
            name: weight
            for name, weight in load_model(source, mesh).weights().items()
            if name not in trained
        }
    with closing(Checkpoints(run_dir / "checkpoints", read_only=True)) as checkpoints:
        checkpoints.position(step)  # refuses a newer format
        return (
            config,
            source,
            model.with_weights(frozen | checkpoints.restore(step, "weights", trained)),
        )

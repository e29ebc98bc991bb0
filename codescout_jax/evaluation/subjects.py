"""What a config asks to evaluate: an endpoint's model, a model's folder, or a run's checkpoints."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.evaluation import EvalSettings
from codescout_jax.config.model import ModelSettings
from codescout_jax.config.root import Config
from codescout_jax.envs.localization.search import BASELINE
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation.published import released_settings
from codescout_jax.runs.agent_settings import read_agent_settings
from codescout_jax.runs.claim import stored_config
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runtime.devices import trainer_environment

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from codescout_jax.models.decoder import Decoder


@dataclass(frozen=True)
class Subject:
    """One model or checkpoint under evaluation."""

    name: str
    """What results and messages call it."""
    step: int | None = None
    """In its run, if it has one."""
    trained_with: dict[str, Any] = field(default_factory=dict)
    """Its settings in training, in the shape of a config. Empty if unknown."""
    files: tuple[Path, ...] = ()
    """Its weights, if they are on this machine."""
    restore: Callable[["Mesh"], "Decoder"] | None = None
    """Loads a checkpoint, whose weights are not those at `model.path`."""
    label: str | None = None
    """Names the folder of its results. By default, `name` does."""


def is_baseline(model: ModelSettings, evaluation: EvalSettings) -> bool:
    """Whether the model is the keyword search. An endpoint's model may have any name."""
    return model.path == BASELINE and not evaluation.endpoint


def fingerprint(files: Iterable[Path]) -> str:
    """Tells sets of weights apart. It hashes blocks spread over each file, so any size is quick."""
    digest = hashlib.sha256()
    for path in sorted(files):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // 256, 4096)):
                file.seek(start)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def prepare_jax(model: ModelSettings, engine: EngineSettings, evaluation: EvalSettings) -> None:
    """Choose JAX's devices. Call it before JAX starts.

    With SGLang, JAX only reads weights and hands them over, so the servers can have every GPU.
    """
    if evaluation.endpoint or is_baseline(model, evaluation):
        return
    if engine.kind == "jax":
        os.environ.update(trainer_environment(os.environ))
    else:
        import jax

        # Not through the environment, which the servers inherit.
        jax.config.update("jax_platforms", "cpu")


def find_subjects(config: Config) -> tuple[Config, list[Subject], Config | None]:
    """The config with the subjects' model in it, the subjects, and their run's config if any.

    The run is the folder that `model.path` names; or else `run_dir`, if that trained this model or
    a checkpoint is asked for.
    """
    path = config.model.path
    checkpoint = config.eval.checkpoint
    if config.eval.endpoint:
        return config, [_served_subject(path, checkpoint)], None
    if is_baseline(config.model, config.eval):
        return config, [_baseline_subject(config.env.kind, checkpoint)], None

    folder = RunFolder(Path(path).expanduser())
    run = stored_config(folder)
    if run is None:
        folder = RunFolder(config.run_dir)
        run = stored_config(folder)
        if checkpoint is None and (run is None or run.model.path != path):
            return config, [_stored_subject(config.model, config.engine)], None
    if run is None:
        raise CodeScoutError(
            f"eval.checkpoint needs a run, and neither run_dir ({config.run_dir}) "
            f"nor model.path ({path}) holds one."
        )

    _refuse_servers_of_run(config.engine, run.engine, folder)
    steps = _chosen_steps(folder, checkpoint)
    model = _model_of_run(folder, config.model)
    subjects = []
    for step in steps:
        if step:
            files = tuple(folder.saved_weight_files(step))
            restore = partial(_restore, folder, step)
        else:  # Step 0 is the model that the run started from.
            files = _weight_files(_model_folder(model, config.engine))
            restore = None
        name = f"{folder.path} at step {step}"
        label = _step_label(folder, step, config.run_dir)
        subjects.append(Subject(name, step, run.agent_settings(), files, restore, label))
    return config.model_copy(update={"model": model}), subjects, run


def _served_subject(name: str, checkpoint: int | str | None) -> Subject:
    if checkpoint is not None:
        raise CodeScoutError(
            "An endpoint serves its own weights. Set eval.checkpoint or eval.endpoint to null."
        )
    trained_with = read_agent_settings(Path(name).expanduser()) or released_settings(name)
    return Subject(name, trained_with=trained_with)


def _baseline_subject(env_kind: str, checkpoint: int | str | None) -> Subject:
    if env_kind != "localization":
        raise CodeScoutError(f"{BASELINE} only finds code, so it needs env.kind=localization.")
    if checkpoint is not None:
        raise CodeScoutError(
            f"{BASELINE} is a keyword search, and has no checkpoints. Set eval.checkpoint to null."
        )
    return Subject(BASELINE)


def _stored_subject(model: ModelSettings, engine: EngineSettings) -> Subject:
    """A model in a folder, or on the hub."""
    folder = _model_folder(model, engine)
    trained_with = read_agent_settings(folder) or released_settings(model.path)
    return Subject(model.path, trained_with=trained_with, files=_weight_files(folder))


def _refuse_servers_of_run(own: EngineSettings, of_run: EngineSettings, folder: RunFolder) -> None:
    shared = set(own.urls) & set(of_run.urls)
    if shared:
        raise CodeScoutError(
            f"{min(shared)} serves the run in {folder.path}, "
            "and an evaluation would replace its weights. "
            "Name other servers in engine.urls, or start new ones with engine.urls=[]."
        )


def _chosen_steps(folder: RunFolder, checkpoint: int | str | None) -> list[int]:
    from codescout_jax.runs.restore import saved_step

    if checkpoint == 0:
        return [0]
    if checkpoint == "all":
        saved_step(folder)  # It raises if the run has no checkpoint.
        return folder.saved_steps()
    return [saved_step(folder, checkpoint if isinstance(checkpoint, int) else None)]


def _model_of_run(folder: RunFolder, asked: ModelSettings) -> ModelSettings:
    """The run's model, with the precision and template arguments that the user set, if any."""
    from codescout_jax.runs.restore import run_config

    own = asked.model_dump(include={"compute_dtype", "template_args"}, exclude_unset=True)
    return run_config(folder).model.model_copy(update=own)


def _step_label(folder: RunFolder, step: int, run_dir: Path) -> str:
    """Results that go into another run's folder carry the name of their own run."""
    path = folder.path.resolve()
    prefix = "" if path == run_dir.resolve() else f"{path.name}-"
    return f"{prefix}step-{step}"


def _model_folder(model: ModelSettings, engine: EngineSettings) -> Path:
    from codescout_jax.models.source import ModelSource

    return ModelSource.open(model, weights=not engine.urls).folder


def _weight_files(model_folder: Path) -> tuple[Path, ...]:
    return tuple(model_folder.glob("*.safetensors"))


def _restore(folder: RunFolder, step: int, mesh: "Mesh") -> "Decoder":
    from codescout_jax.runs.restore import load_checkpoint

    _, model = load_checkpoint(folder, step, mesh)
    return model

"""What a config asks to evaluate: a model at an endpoint, a model's folder, or a run's checkpoints."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation.published import released_settings
from codescout_jax.evaluation.settings import Subject, is_baseline
from codescout_jax.runs.agent_settings import read_agent_settings
from codescout_jax.runs.claim import stored_config
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runtime.devices import trainer_environment

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from codescout_jax.models.decoder import Decoder


def prepare_jax(config: Config) -> None:
    """Before JAX starts. With SGLang it only reads weights and hands them over, so the servers can have every GPU."""
    if config.eval.endpoint or is_baseline(config):
        return
    if config.engine.kind == "jax":
        os.environ.update(trainer_environment(os.environ))
    else:
        import jax

        jax.config.update(
            "jax_platforms", "cpu"
        )  # not in the environment, which the servers inherit


def find_subjects(config: Config) -> tuple[Config, list[Subject], Config | None]:
    """The config with the subjects' model in it, the subjects, and the config of their run if they have one.

    The run is the folder that `model.path` names; or else `run_dir`, if that trained this model or a checkpoint is
    asked for.
    """
    path, wanted = config.model.path, config.eval.checkpoint
    named = Path(path).expanduser()
    if config.eval.endpoint:
        if wanted is not None:
            raise CodeScoutError(
                "An endpoint serves its own weights. Set eval.checkpoint or eval.endpoint to null."
            )
        return (
            config,
            [Subject(path, trained_with=read_agent_settings(named) or released_settings(path))],
            None,
        )
    if is_baseline(config):
        if config.env.kind != "localization":
            raise CodeScoutError(f"{path} only finds code, so it needs env.kind=localization.")
        if wanted is not None:
            raise CodeScoutError(
                f"{path} is a keyword search, and has no checkpoints. Set eval.checkpoint to null."
            )
        return config, [Subject(path)], None
    if run := stored_config(RunFolder(named)):
        return _of_run(config, named, run)
    run = stored_config(RunFolder(config.run_dir))
    if run and (wanted is not None or run.model.path == path):
        return _of_run(config, config.run_dir, run)
    if wanted is not None:
        raise CodeScoutError(
            f"eval.checkpoint needs a run, and neither run_dir ({config.run_dir}) nor model.path ({path}) holds one."
        )
    folder = _model_folder(config)
    trained_with = read_agent_settings(folder) or released_settings(path)
    return config, [Subject(path, None, trained_with, tuple(folder.glob("*.safetensors")))], None


def _of_run(config: Config, folder: Path, run: Config) -> tuple[Config, list[Subject], Config]:
    from codescout_jax.runs.restore import run_config, saved_step

    if taken := set(config.engine.urls) & set(run.engine.urls):
        raise CodeScoutError(
            f"{min(taken)} serves the run in {folder}, and an evaluation would replace its weights. "
            "Name other servers in engine.urls, or start new ones with engine.urls=[]."
        )
    paths = RunFolder(folder)
    wanted = config.eval.checkpoint
    if wanted == 0:
        steps = [0]
    elif wanted == "all":
        saved_step(paths)
        steps = paths.saved_steps()
    else:
        steps = [saved_step(paths, wanted if isinstance(wanted, int) else None)]

    own = config.model.model_dump(include={"compute_dtype", "template_args"}, exclude_unset=True)
    config = config.model_copy(update={"model": run_config(paths).model.model_copy(update=own)})
    prefix = "" if folder.resolve() == config.run_dir.resolve() else f"{folder.resolve().name}-"
    subjects = []
    for step in steps:
        files = (
            paths.saved_weight_files(step) if step else _model_folder(config).glob("*.safetensors")
        )
        restore = partial(_restore, folder, step) if step else None
        name, label = f"{folder} at step {step}", f"{prefix}step-{step}"
        subjects.append(Subject(name, step, run.agent_settings(), tuple(files), restore, label))
    return config, subjects, run


def _model_folder(config: Config) -> Path:
    from codescout_jax.models.source import ModelSource

    return ModelSource.open(config.model, weights=not config.engine.urls).folder


def _restore(folder: Path, step: int, mesh: "Mesh") -> "Decoder":
    from codescout_jax.runs.restore import load_checkpoint

    return load_checkpoint(RunFolder(folder), step, mesh)[1]

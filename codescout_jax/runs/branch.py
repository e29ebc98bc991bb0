"""Begin a run from a checkpoint of another, which is only read."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from codescout_jax.config.base import MAY_CHANGE, flatten
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.claim import stored_config, write_config
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runs.metric_lines import read_metric_lines
from codescout_jax.runs.origin import stored_origin

# The saved arrays, or the saved place in the data, would mean something else.
_FIXED = (
    "model.path",
    "model.lora",
    "model.freeze_embeddings",
    "sft",
    "data.train",
    "data.holdout",
)
_FIXED_WITHIN_RL = ("optimizer.kind", "loss.updates_per_batch")


def branch(name: str, config: Config) -> None:
    """Fill `config.run_dir`, so that training resumes there. A second call does nothing."""
    parent, step = RunFolder.with_step(name)
    child = RunFolder(config.run_dir)
    if child.path.resolve() == parent.path.resolve():
        raise CodeScoutError("--from starts a new run. Give it a folder of its own: run_dir=NEW.")
    if child.path.exists() and any(child.path.iterdir()):
        _check_is_branch(child, parent, step)
        return
    before = stored_config(parent)
    saved = parent.saved_steps()
    if before is None or not saved:
        raise CodeScoutError(f"--from: {parent.path} is not a run with a checkpoint.")
    step = saved[-1] if step is None else step
    if step not in saved:
        raise CodeScoutError(f"--from: {parent.path} has saved the steps {saved}, but not {step}.")
    origin = stored_origin(parent, before)
    rl_steps_done = step - (origin.sft_steps or 0)
    _check_fits(before, config, rl_steps_done)

    child.path.parent.mkdir(parents=True, exist_ok=True)
    # It appears whole or not at all.
    with tempfile.TemporaryDirectory(dir=child.path.parent, prefix=".branch-") as scratch:
        draft = RunFolder(Path(scratch, "run"))
        shutil.copytree(parent.checkpoints / str(step), draft.checkpoints / str(step))
        lines = (line for line in read_metric_lines(parent.metrics) if line["step"] <= step)
        draft.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
        record = {"format": 1, "run": str(parent.path.resolve()), "step": step}
        draft.parent_record.write_text(json.dumps(record))
        kept = origin if rl_steps_done > 0 else replace(origin, rl_steps=None)
        write_config(config.model_copy(update={"run_dir": draft.path}), kept)
        draft.path.rename(child.path)


def _check_is_branch(child: RunFolder, parent: RunFolder, step: int | None) -> None:
    record = json.loads(child.parent_record.read_text()) if child.parent_record.exists() else {}
    if record.get("run") != str(parent.path.resolve()) or step not in (None, record["step"]):
        raise CodeScoutError(
            f"{child.path} is in use, and was not begun from there. Set another run_dir."
        )


def _check_fits(before: Config, config: Config, rl_steps_done: int) -> None:
    old = flatten(before.model_dump(mode="json"))
    new = flatten(config.model_dump(mode="json"))
    fixed = _FIXED + (_FIXED_WITHIN_RL if rl_steps_done > 0 else ())
    for key in sorted(old.keys() | new.keys()):
        is_fixed = f"{key}.".startswith(tuple(f"{name}." for name in fixed))
        if is_fixed and old.get(key) != new.get(key) and not Config.has_trait(key, MAY_CHANGE):
            raise CodeScoutError(
                f"--from keeps the run's weights, optimizer state and place in the data, so {key} "
                f"must stay {old.get(key)!r}. To change it, set model.path to an export."
            )
    if rl_steps_done > 0 and config.loss.kl and not (before.loss.kl or config.model.lora):
        raise CodeScoutError(
            "loss.kl needs the weights that RL began with, which that checkpoint lacks. "
            "Start from the end of SFT, or from an export."
        )
    if config.steps < rl_steps_done:
        raise CodeScoutError(
            f"`steps` counts the {rl_steps_done} RL steps before that checkpoint too. Raise it."
        )

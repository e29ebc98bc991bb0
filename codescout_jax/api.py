"""The Python API: `codescout_jax.train`, `.evaluate` and `.locate`.

Each works inside a running event loop, as in a notebook, and imports its heavy libraries on use.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codescout_jax import console
from codescout_jax.config.load import ConfigSource, Overrides, load_config
from codescout_jax.errors import StoppedError
from codescout_jax.runtime.signals import Interruption

if TYPE_CHECKING:
    from codescout_jax.analysis import Run
    from codescout_jax.serving.scout import Answer


def train(config: ConfigSource, overrides: Overrides = ()) -> "Run":
    """Train a run, or resume it, and return it as `analysis.load_run` does.

    `config` is a recipe's name, a YAML file, or a dict in the shape of one. `overrides` are such as
    `["steps=4"]` or `{"steps": 4}`. In a dict, a reward, loss, optimizer or environment may be the
    Python object itself. An interrupt saves the run, and then raises KeyboardInterrupt.
    """
    from codescout_jax.analysis import load_run
    from codescout_jax.runtime.devices import start_jax

    settings = load_config(config, overrides)
    start_jax(settings.server_gpus)

    from codescout_jax.training.train import train

    with console.showing_progress(), Interruption() as stop:
        result = train(settings, stop)
    if not result.finished:
        raise KeyboardInterrupt(f"Stopped after step {result.step}. The same call resumes.")
    return load_run(settings.run_dir)


def evaluate(config: ConfigSource, overrides: Overrides = ()) -> Any:
    """Score a model on the config's validation tasks, and return what `eval --json` prints.

    That is a dict, in which `["metrics"]["f1/file"]["mean"]` is a score; with `eval.checkpoint=all`
    it is a list of them. The arguments are those of `train`, and the same call resumes.
    """
    from codescout_jax.evaluation.evaluate import evaluate
    from codescout_jax.evaluation.subjects import find_subjects

    settings = load_config(config, overrides)
    try:
        with console.showing_progress(), Interruption() as stop:
            results = list(evaluate(*find_subjects(settings), stop))
    except StoppedError:
        raise KeyboardInterrupt("Stopped. The same call plays what is left.") from None
    return results if settings.eval.checkpoint == "all" else results[0]


def locate(
    model: str | Path, repo: str | Path, issue: str, overrides: Sequence[str] = ()
) -> "Answer":
    """The code in the folder `repo` that the text `issue` is about, with line numbers.

    `model` is a hub name, a model's folder, a run's, or `bm25` for a keyword search. `overrides`
    are settings, such as `"rollout.max_turns=8"`. The folder is only read. To ask more than once,
    keep a `Scout`.
    """
    from codescout_jax.serving.scout import Scout, check_query

    check_query(issue)
    with Scout(model, repo, overrides, watch=False) as scout:
        return scout.locate(issue)

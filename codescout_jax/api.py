"""What the package offers at its top: `codescout_jax.locate`."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml

from codescout_jax.config.load import load_config
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation.locate import Answer, search
from codescout_jax.evaluation.subjects import find_subjects
from codescout_jax.evaluation.worktree import working_files
from codescout_jax.tasks.read import MAX_ISSUE_CHARS


def locate(
    model: str | Path, repo: str | Path, issue: str, overrides: Sequence[str] = ()
) -> Answer:
    """The code in the folder `repo` that the text `issue` is about, with line numbers. The folder is only read.

    `model` is a hub name, a model's folder, a run's, or `bm25` for a keyword search.
    `overrides` are settings, such as `"rollout.max_turns=8"`.
    """
    return locate_with(model, repo, issue, overrides, lambda config: None)


def locate_with(
    model: str | Path,
    repo: str | Path,
    issue: str,
    overrides: Sequence[str],
    prepare: Callable[[Config], None],
) -> Answer:
    """`prepare` sets up the process, which a command may do and a library may not."""
    if not issue.strip() or len(issue) > MAX_ISSUE_CHARS:
        raise CodeScoutError(
            f"The issue must hold some text, and at most {MAX_ISSUE_CHARS:,} characters."
        )
    folder = Path(repo).expanduser()
    with tempfile.TemporaryDirectory(prefix="codescout-locate-") as name:
        scratch = Path(name)
        one_episode = {"max_batch": 1, "servers": 1, "first_gpu": 0}
        settings = {"run_dir": name, "model": {"path": str(model)}, "env": {"kind": "localization"}}
        (scratch / "locate.yaml").write_text(yaml.safe_dump(settings | {"engine": one_episode}))
        config = load_config(scratch / "locate.yaml", overrides).model_copy(
            update={"run_dir": scratch}
        )
        if config.eval.checkpoint == "all":
            raise CodeScoutError("`locate` uses one model. Set eval.checkpoint to a step.")
        files = working_files(folder, scratch)
        prepare(config)
        config, (subject,), _ = find_subjects(config)
        return search(config, subject, folder, files, issue)

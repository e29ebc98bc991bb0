"""One episode on a folder of the user's, in place of a task's repository."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.env import LocalizationSettings
from codescout_jax.config.evaluation import EvalSettings
from codescout_jax.config.load import load_config
from codescout_jax.config.model import ModelSettings
from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.config.root import Config
from codescout_jax.envs.localization.answers import Location
from codescout_jax.envs.localization.env import LocalizationEnv
from codescout_jax.envs.localization.search import Indexes, baseline_answer
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation.lines import CodeLocation, find_lines
from codescout_jax.evaluation.player import Player
from codescout_jax.evaluation.settings import playing_settings
from codescout_jax.evaluation.subjects import Subject, find_subjects, is_baseline
from codescout_jax.evaluation.worktree import working_files
from codescout_jax.rollout.placement import Placement
from codescout_jax.runs.folder import RunFolder
from codescout_jax.tasks.read import MAX_ISSUE_CHARS
from codescout_jax.tasks.task import Task
from sandboxes.folders import commit_files
from sandboxes.git import GitError
from sandboxes.repositories import cache_root

logger = logging.getLogger(__name__)

_REPO = "working/tree"
_LONGEST_DEFAULT_CONTEXT = 40_960


@dataclass(frozen=True)
class Answer:
    """The code that a model found for an issue, and how its search ended."""

    locations: list[CodeLocation]
    ending: str
    """`finished`, or why there is no answer: `no_tool_call`, `turn_limit` or `context_limit`."""
    turns: int


def locate(
    model: str | Path,
    repo: str | Path,
    issue: str,
    overrides: Sequence[str] = (),
    prepare: Callable[[Config], None] = lambda config: None,
) -> Answer:
    """Search the folder `repo` for the code that `issue` is about.

    `prepare` is called before JAX starts. A command uses it to change the process's settings, which
    a library must leave alone.
    """
    if not issue.strip() or len(issue) > MAX_ISSUE_CHARS:
        raise CodeScoutError(
            f"The issue must hold some text, and at most {MAX_ISSUE_CHARS:,} characters."
        )
    folder = Path(repo).expanduser()
    with tempfile.TemporaryDirectory(prefix="codescout-locate-") as name:
        scratch = Path(name)
        settings = {
            "run_dir": name,
            "model": {"path": str(model)},
            "env": {"kind": "localization"},
            "sandbox": {"isolation": "auto"},
            "engine": {"max_batch": 1, "servers": 1, "first_gpu": 0},
        }
        config = load_config(settings, overrides).model_copy(update={"run_dir": scratch})
        if config.eval.checkpoint == "all":
            raise CodeScoutError("`locate` uses one model. Set eval.checkpoint to a step.")
        files = working_files(folder, scratch)
        prepare(config)
        config, (subject,), _ = find_subjects(config)
        return search(config, subject, folder, files, issue)


def search(config: Config, subject: Subject, folder: Path, files: list[str], issue: str) -> Answer:
    """Let `subject` search a snapshot of `files`.

    All that this writes goes into `config.run_dir`, except for a search index.
    """
    indexes = Indexes(cache_root(config.repos.cache_dir))
    if is_baseline(config.model, config.eval):
        return _keyword_search(indexes, folder, files, issue)

    config, _ = playing_settings(config, subject, _defaults(config.model, config.eval))
    if not isinstance(config.env, LocalizationSettings):
        raise CodeScoutError(f"`locate` needs env.kind=localization, not {config.env.kind}.")
    repos = RepoSettings(source=str(config.run_dir / "repos"), cache_dir=config.run_dir / "cache")
    workspaces = Workspaces(repos, config.sandbox)
    env = LocalizationEnv(config.env, (), workspaces, indexes)
    workspaces.check()
    commit = _snapshot(folder, files, Path(repos.source) / _REPO)
    task = Task("issue", issue, _REPO, commit)

    player = Player(
        Placement(lambda: env),
        model=config.model,
        engine=config.engine,
        rollout=config.rollout,
        sampling=config.validation.sampling,
        evaluation=config.eval,
        log_dir=RunFolder(config.run_dir).server_logs,
    )
    with closing(player):
        player.load(subject)
        group = player.run(player.play(task, (config.seed,)))
    (episode,) = group.episodes
    _check_episode(episode, config.rollout)
    return _answer_of(episode, folder, set(files))


def _keyword_search(indexes: Indexes, folder: Path, files: list[str], issue: str) -> Answer:
    """It runs no command, so it needs no sandbox."""
    index = indexes.of_files(folder, files)
    found = baseline_answer(index, issue)
    if not index.entries:
        logger.warning(
            "%s has no source file outside its tests, so bm25 has nothing to search.", folder
        )
    elif not found:
        logger.warning("No word of the issue is in the code, and bm25 can only match words.")
    locations = [find_lines(location, folder, set(files)) for location in found]
    return Answer(locations, Ending.FINISHED.value, turns=1)


def _snapshot(folder: Path, files: list[str], repository: Path) -> str:
    """Commit the files to a new repository, and return the commit."""
    names = [os.fsencode(name) for name in files]
    try:
        return commit_files(repository, folder.resolve(), names, "")
    except GitError as error:
        raise CodeScoutError(
            f"Can't copy {folder} ({error}). Check that its files are readable."
        ) from error


def _check_episode(episode: Episode, rollout: RolloutSettings) -> None:
    """Raise if the model never got to search, and warn if it did not read the whole issue."""
    if episode.ending == Ending.FAILED:
        raise CodeScoutError(episode.info["error"])
    if episode.ending == Ending.CONTEXT_LIMIT and not episode.stats["turns"]:
        raise CodeScoutError(
            f"The prompt does not fit in the context of {rollout.context} tokens. "
            "Raise rollout.context."
        )
    if episode.stats["issue/shortened"]:
        logger.warning(
            "The issue was shortened to fit: the model read its title, the last frames of its "
            "traceback, its code names and its beginning. To show more, raise rollout.%s.",
            "max_issue_tokens" if rollout.max_issue_tokens else "context",
        )


def _answer_of(episode: Episode, folder: Path, files: set[str]) -> Answer:
    void = episode.info.get("void")
    if void:
        logger.warning("An evaluation would not count this answer: %s.", void["reason"])
    entries = (void or episode.info)["locations"]
    locations = [find_lines(Location(**entry), folder, files) for entry in entries]
    distinct = list(dict.fromkeys(locations))
    return Answer(distinct, episode.ending.value, int(episode.stats["turns"]))


def _defaults(model: ModelSettings, evaluation: EvalSettings) -> dict[str, dict[str, object]]:
    """For a model that does not say how it was trained: the limits of CodeScout's models."""
    context = _LONGEST_DEFAULT_CONTEXT
    if not evaluation.endpoint:
        from codescout_jax.models.source import ModelSource

        context = min(context, ModelSource.open(model, weights=False).config.context)
    return {
        "model": {} if evaluation.endpoint else {"template_args": {"enable_thinking": False}},
        "rollout": {
            "max_turns": 15,
            "last_turn_reminder": True,
            "context": context,
            "max_new_tokens": 8192,
        },
    }

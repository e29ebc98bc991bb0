"""A model that stays loaded, and searches the user's folders as they are at each question."""

import logging
import threading
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from codescout_jax.chat.messages import Message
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
from codescout_jax.errors import CodeScoutError, StoppedError
from codescout_jax.evaluation.lines import CodeLocation, find_lines
from codescout_jax.evaluation.player import Player
from codescout_jax.evaluation.settings import playing_settings
from codescout_jax.evaluation.subjects import Subject, find_subjects, is_baseline, prepare_jax
from codescout_jax.rollout.placement import Placement
from codescout_jax.runs.folder import RunFolder
from codescout_jax.search.index import Index
from codescout_jax.serving.folders import REPOSITORIES, Folder
from codescout_jax.tasks.read import MAX_ISSUE_CHARS
from codescout_jax.tasks.task import Task
from sandboxes.errors import SandboxError
from sandboxes.repositories import cache_root

logger = logging.getLogger(__name__)

_LONGEST_DEFAULT_CONTEXT = 40_960


class QuestionError(CodeScoutError):
    """The question is at fault, and not the scout."""


@dataclass(frozen=True)
class Answer:
    """The code that a model found for an issue, and how its search ended."""

    locations: list[CodeLocation]
    ending: str
    """`finished`, or why there is no answer: `no_tool_call`, `turn_limit` or `context_limit`."""
    turns: int


class Scout:
    """Finds the code that an issue or a plain question is about. Close it, or use it in `with`.

    `model` is a hub name, a model's folder, a run's, or `bm25` for a keyword search. `repo` is a
    folder, or several, which are only read. `overrides` are settings, such as
    `"rollout.max_turns=8"`. Any thread may ask, and questions are answered one at a time.

    With `watch=False` the folders are listed only once, at the start, which suits one question.
    """

    def __init__(
        self,
        model: str | Path,
        repo: str | Path | Sequence[str | Path],
        overrides: Sequence[str] = (),
        *,
        watch: bool = True,
    ) -> None:
        self._watches = watch
        self._one_at_a_time = threading.Lock()
        self._is_closed = False
        with ExitStack() as resources:
            scratch = Path(resources.enter_context(TemporaryDirectory(prefix="codescout-locate-")))
            config = _config(model, overrides, scratch)
            given = [repo] if isinstance(repo, str | Path) else repo
            if not given:
                raise CodeScoutError("Name at least one folder to search.")
            self._folders = [
                Folder(Path(own).expanduser(), scratch, f"working/tree{number}")
                for number, own in enumerate(dict.fromkeys(given))
            ]
            self._prepare(config)
            self._config, (subject,), _ = find_subjects(config)
            self._indexes = Indexes(cache_root(config.repos.cache_dir))
            self._player = None
            if not is_baseline(config.model, config.eval):
                self._player = resources.enter_context(closing(self._new_player(subject)))
                if not watch:  # A listed file could be gone by the time the model has loaded.
                    for folder in self._folders:
                        folder.commit()
                self._player.load(subject)
            self._resources = resources.pop_all()

    def locate(self, query: str, repo: str | Path | None = None) -> Answer:
        """`repo` is one of the folders, by its path or its name. With only one, leave it out."""
        return self._search(query, repo)[0]

    def close(self) -> None:
        """Stop any search, free the model, and remove the copies of the folders."""
        self._is_closed = True
        with self._one_at_a_time:
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, config: Config) -> None:
        """Called before JAX starts. A library leaves the process's settings alone."""

    def _search(self, query: str, repo: str | Path | None) -> tuple[Answer, list[Message]]:
        check_query(query)
        folder = self._folder(repo)
        with self._one_at_a_time:
            if self._is_closed:
                raise CodeScoutError("This scout has been closed.")
            if self._watches:
                folder.refresh()
            if self._player is None:
                return _keyword_search(folder.index(self._indexes), folder, query), []
            task = Task("issue", query, folder.repo, folder.commit())
            (episode,) = self._player.run(self._player.play(task, (self._config.seed,))).episodes
            _check_episode(episode, self._config.rollout)
            return _answer_of(episode, folder.path, folder.files), episode.messages

    def _folder(self, repo: str | Path | None) -> Folder:
        """The name is only compared, so no question can have another folder opened."""
        named = [own for own in self._folders if repo is None or str(Path(repo)) in own.names]
        if len(named) != 1:
            paths = ", ".join(str(own.path) for own in self._folders)
            raise QuestionError(f"Set `repo` to one of the folders that are served: {paths}.")
        return named[0]

    def _new_player(self, subject: Subject) -> Player:
        """All that it writes goes into `run_dir`, except for search indexes."""
        defaults = _defaults(self._config.model, self._config.eval)
        config, _ = playing_settings(self._config, subject, defaults)
        self._config = config
        if not isinstance(config.env, LocalizationSettings):
            raise CodeScoutError(f"`locate` needs env.kind=localization, not {config.env.kind}.")
        repos = RepoSettings(
            source=str(config.run_dir / REPOSITORIES),
            cache_dir=config.run_dir / "cache",
            # Room for a few versions of each folder, however often it is edited.
            cache_gb=0.1 + 4 * sum(folder.bytes for folder in self._folders) / 2**30,
        )
        workspaces = Workspaces(repos, config.sandbox)
        env = LocalizationEnv(config.env, (), workspaces, self._indexes)
        workspaces.check()
        return Player(
            Placement(lambda: env),
            model=config.model,
            engine=config.engine,
            rollout=config.rollout,
            sampling=config.validation.sampling,
            evaluation=config.eval,
            log_dir=RunFolder(config.run_dir).server_logs,
            stop=lambda: self._is_closed,
            repeatable=False,  # The engine keeps its cache and guesses between questions.
        )


class CommandScout(Scout):
    """A command's scout. It has the process to itself, and shows more of its work."""

    @property
    def folders(self) -> list[Path]:
        """Those that it searches."""
        return [folder.path for folder in self._folders]

    def search(self, query: str) -> tuple[Answer, list[Message]]:
        """The answer, and the messages that led to it. The keyword search has none."""
        return self._search(query, None)

    def warm_up(self) -> None:
        """Index or copy each folder, and compile the model, so that a question need not."""
        try:
            for folder in self._folders:
                with self._one_at_a_time:
                    if self._is_closed:
                        return
                    if self._player is None:
                        folder.index(self._indexes)
                    else:
                        folder.commit()
                if self._player and not self._config.eval.endpoint:  # Calls to one may cost money.
                    self.locate("Where is the main function?", folder.path)
        except (CodeScoutError, SandboxError, OSError, StoppedError) as error:
            if not self._is_closed:
                logger.warning("Warming up failed, and questions may too. %s", error)

    def _prepare(self, config: Config) -> None:
        prepare_jax(config.model, config.engine, config.eval)


def check_query(query: str) -> None:
    """Refuse one that is empty or too long."""
    if not query.strip() or len(query) > MAX_ISSUE_CHARS:
        raise QuestionError(
            f"The issue must hold some text, and at most {MAX_ISSUE_CHARS:,} characters."
        )


def _config(model: str | Path, overrides: Sequence[str], scratch: Path) -> Config:
    settings = {
        "run_dir": str(scratch),
        "model": {"path": str(model)},
        "env": {"kind": "localization"},
        "sandbox": {"isolation": "auto"},
        "engine": {"max_batch": 1, "servers": 1, "first_gpu": 0},
    }
    config = load_config(settings, overrides).model_copy(update={"run_dir": scratch})
    if config.eval.checkpoint == "all":
        raise CodeScoutError("`locate` uses one model. Set eval.checkpoint to a step.")
    return config


def _keyword_search(index: Index, folder: Folder, issue: str) -> Answer:
    """It runs no command, so it needs no sandbox."""
    found = baseline_answer(index, issue)
    if not index.entries:
        logger.warning(
            "%s has no source file outside its tests, so bm25 has nothing to search.", folder.path
        )
    elif not found:
        logger.warning("No word of the issue is in the code, and bm25 can only match words.")
    locations = [find_lines(location, folder.path, folder.files) for location in found]
    return Answer(locations, Ending.FINISHED.value, turns=1)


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


def _answer_of(episode: Episode, folder: Path, files: Collection[str]) -> Answer:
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

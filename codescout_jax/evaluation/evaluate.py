"""Evaluate subjects on validation tasks: play what is not on disk yet, then score all that is."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from codescout_jax.config.base import DECIDES_SCORE, flatten
from codescout_jax.config.data import DataSettings, RepoSettings
from codescout_jax.config.env import EnvSettings, LocalizationSettings
from codescout_jax.config.evaluation import EvalSettings
from codescout_jax.config.model import ModelSettings
from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.config.root import Config
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.data.availability import check_repositories
from codescout_jax.data.sources import load_splits, load_tasks, overlaps
from codescout_jax.envs.build import build_env
from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.episodes.store import write_groups
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation.folder import (
    FORMAT_VERSION,
    PREDICTIONS,
    RESULT,
    SERVER_LOGS,
    TASK_COLUMNS,
    claim,
    episode_file,
    read_outcome,
    write_json,
)
from codescout_jax.evaluation.player import Player
from codescout_jax.evaluation.published import published_figures
from codescout_jax.evaluation.results import predictions, score_episodes
from codescout_jax.evaluation.settings import playing_settings
from codescout_jax.evaluation.subjects import Subject, fingerprint, is_baseline
from codescout_jax.rollout.placement import Placement
from codescout_jax.rollout.runner import together
from codescout_jax.runs.folder import RunFolder
from codescout_jax.tasks.digest import all_columns_digest, columns_digest, task_digest, tasks_digest
from codescout_jax.tasks.rows import write_rows
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)

_SEED_TAG = 2  # Keeps an evaluation's random draws apart from those of training and validation.
_PROGRESS_SECONDS = 10.0


class _EpisodeId(NamedTuple):
    place: int
    """Of its task, in the whole set."""
    rollout: int


def evaluate(
    config: Config,
    subjects: Sequence[Subject],
    run: Config | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> Iterator[dict[str, Any]]:
    """A result for each subject, as it is ready. Several subjects are checkpoints of `run`.

    Once `stop` is true, this raises StoppedError, and the same call resumes.
    """
    config, warnings = playing_settings(config, subjects[0])
    rollout, context_warnings = _fit_context(config.rollout, config.model, config.eval)
    config = config.model_copy(update={"rollout": rollout})
    warnings += context_warnings
    make_env = partial(build_env, config.env, config.rewards, config.repos, config.sandbox)
    placement = Placement(make_env, config.rollout.workers)

    train, tasks = _read_tasks(config.data, config.seed, config.repos, config.sandbox)
    if run is not None and run.plays_episodes:
        if (run.data, run.seed) != (config.data, config.seed):
            train = None  # The run trained on other tasks than those just read.
        warnings += _check_overlap(tasks, train, run.data, run.seed, config.repos, config.sandbox)
    chosen, left_out = _choose(tasks, config.env, config.eval.limit)
    placement.check(list(chosen.values()))

    digests = {task.instance_id: task_digest(task) for task in tasks}
    column_digests = {task.instance_id: columns_digest(task) for task in tasks}
    shared_settings = flatten(config.values_with(DECIDES_SCORE)) | {
        "tasks": tasks_digest(tasks),
        TASK_COLUMNS: all_columns_digest(tasks),
        "prompt files": _prompt_fingerprint(config.env),
        "through an endpoint": config.eval.endpoint is not None,
    }
    root = (config.eval.dir or RunFolder(config.run_dir).evaluations).expanduser()
    player = Player(
        placement,
        model=config.model,
        engine=config.engine,
        rollout=config.rollout,
        sampling=config.validation.sampling,
        evaluation=config.eval,
        log_dir=root / SERVER_LOGS,
        stop=stop,
    )
    with closing(player):
        for subject in subjects:
            folder = root / _folder_name(subject)
            weights = fingerprint(subject.files) if subject.files else None
            settings = shared_settings | {"weights": weights}
            with claim(folder, settings):
                episodes = _play(
                    player,
                    subject,
                    chosen,
                    folder,
                    rollouts=config.eval.rollouts,
                    seed=config.seed,
                    max_failure_rate=config.rollout.max_failure_rate,
                    check=partial(check_repositories, env=config.env, repos=config.repos),
                )
                scored = score_episodes(episodes)
                result = {
                    "format": FORMAT_VERSION,
                    "model": subject.name,
                    "step": subject.step,
                    "folder": str(folder),
                    "tasks_given": len(tasks),
                    "left_out": left_out,
                    "rollouts": config.eval.rollouts,
                    "warnings": list(warnings),
                    "published": _published(config.data, config.env),
                    "settings": settings,
                    "sandbox": placement.sandbox,
                    **scored,
                    "digests": {task: digests[task] for task in scored["scores"]},
                    "column_digests": {task: column_digests[task] for task in scored["scores"]},
                }
                answers = list(predictions(episodes, subject.name))
                if answers:
                    write_rows(answers, folder / PREDICTIONS)
                write_json(folder / RESULT, result)
            yield result


def _fit_context(
    rollout: RolloutSettings, model: ModelSettings, evaluation: EvalSettings
) -> tuple[RolloutSettings, list[str]]:
    """`rollout` with a context that the model has positions for, and a warning if that is less."""
    if not evaluation.fit_context or evaluation.endpoint or is_baseline(model, evaluation):
        return rollout, []
    from codescout_jax.models.source import ModelSource

    positions = ModelSource.open(model, weights=False).config.context
    if positions >= rollout.context:
        return rollout, []
    warning = (
        f"The context is {positions} tokens, the model's limit, and not {rollout.context}. "
        "Longer episodes score 0, unless model.yarn stretches the model."
    )
    logger.warning(warning)
    return rollout.model_copy(update={"context": positions}), [warning]


def _read_tasks(
    data: DataSettings, seed: int, repos: RepoSettings, sandbox: SandboxSettings
) -> tuple[list[Task] | None, list[Task]]:
    """The training tasks, if a holdout made it necessary to read them, and those to evaluate."""
    if data.holdout:
        return load_splits(data, repos, seed, warn=False, sandbox=sandbox)
    if data.validation is None:
        raise CodeScoutError("There are no tasks to evaluate. Name them in data.validation.")
    return None, load_tasks(data.validation, repos, seed, sandbox)


def _check_overlap(
    tasks: list[Task],
    train: list[Task] | None,
    run_data: DataSettings,
    run_seed: int,
    repos: RepoSettings,
    sandbox: SandboxSettings,
) -> list[str]:
    """Warn of what `tasks` share with a run's training tasks, which are read if `train` is None."""
    try:
        if train is None:
            only_train = run_data.model_copy(update={"validation": None})
            train, _ = load_splits(only_train, repos, run_seed, warn=False, sandbox=sandbox)
        warnings = overlaps(train, tasks)
    except CodeScoutError as error:
        warnings = [
            "The run's training tasks can't be read, "
            f"so their overlap with these was not checked: {error}"
        ]
    for warning in warnings:
        logger.warning(warning)
    return warnings


def _choose(
    tasks: list[Task], env: EnvSettings, limit: int | None
) -> tuple[dict[int, Task], dict[str, int]]:
    """The tasks to play, by their place in the set, and how many others there are, by reason."""
    places = list(range(len(tasks)))
    if isinstance(env, LocalizationSettings):
        labelled = [place for place in places if tasks[place].gold is not None]
        # If none has labels, all are kept, so that the environment's check names the cure.
        places = labelled or places
    # One fixed order, so that a larger limit holds the tasks of a smaller one, whatever the seed.
    shuffled = np.random.RandomState(0).permutation(places)
    chosen = {place: tasks[place] for place in sorted(shuffled[:limit].tolist())}
    left_out = {"no labels": len(tasks) - len(places), "eval.limit": len(places) - len(chosen)}
    return chosen, {reason: count for reason, count in left_out.items() if count}


def _play(
    player: Player,
    subject: Subject,
    tasks: dict[int, Task],
    folder: Path,
    *,
    rollouts: int,
    seed: int,
    max_failure_rate: float,
    check: Callable[..., None],
) -> list[Episode]:
    """Every episode's outcome. Only those that `folder` lacks, or that failed, are played.

    `check` is given their tasks first, and how many of them may be lost.
    """
    keys = [_EpisodeId(place, rollout) for place in tasks for rollout in range(rollouts)]
    paths = {key: episode_file(folder, key.place, key.rollout) for key in keys}
    stored = {key: read_outcome(path) for key, path in paths.items() if path.exists()}
    done = {key: episode for key, episode in stored.items() if episode.ending != Ending.FAILED}
    untried = [key for key in keys if key not in stored]
    failed_before = [key for key in stored if key not in done]
    # Those that failed before go last, so that they can't keep the others from being tried.
    to_play = untried + failed_before
    logger.info("%s: %d episodes to play, %d done before.", subject.name, len(to_play), len(done))

    errors: list[str] = []
    last_logged = time.monotonic()

    async def play_one(key: _EpisodeId) -> None:
        nonlocal last_logged
        group = await player.play(tasks[key.place], (seed, _SEED_TAG, key.place, key.rollout))
        await asyncio.to_thread(write_groups, paths[key], [group])
        episode = group.episodes[0]
        # Scores need neither of these, and they take most of the memory.
        episode.calls = []
        episode.messages = []
        done[key] = episode
        if episode.ending == Ending.FAILED:
            errors.append(episode.info["error"])
            _check_failure_rate(errors, len(keys), max_failure_rate)
        if time.monotonic() - last_logged > _PROGRESS_SECONDS:
            logger.info("%d of %d episodes, %d lost.", len(done), len(keys), len(errors))
            last_logged = time.monotonic()

    if to_play:
        places = dict.fromkeys(key.place for key in to_play)
        tolerated = min(max_failure_rate * len(tasks), len(tasks) - 1)
        check([tasks[place] for place in places], tolerated=tolerated)
        player.load(subject)
        player.run(together(map(play_one, to_play)))
    if len(errors) == len(keys):
        raise CodeScoutError(
            "Every episode was lost to the infrastructure, so there is no score. "
            f"The first: {errors[0]}"
        )
    return [done[key] for key in keys]


def _check_failure_rate(errors: list[str], episodes: int, max_rate: float) -> None:
    if len(errors) > max_rate * episodes:
        raise CodeScoutError(
            f"{len(errors)} of {episodes} episodes were lost to the infrastructure, more than "
            f"rollout.max_failure_rate ({max_rate:g}) allows. The first: {errors[0]}\n"
            "Mend that, or raise the rate. "
            "The same command keeps what was scored and plays the rest."
        )


def _folder_name(subject: Subject) -> str:
    safe = re.sub(r"[^\w.]+", "-", subject.label or subject.name).strip("-.")
    return safe[-100:] or "model"


def _published(data: DataSettings, env: EnvSettings) -> dict[str, Any] | None:
    if isinstance(data.validation, str) and isinstance(env, LocalizationSettings):
        return published_figures(data.validation)
    return None


def _prompt_fingerprint(env: EnvSettings) -> str | None:
    """Of the user's own prompts and a scout's predictions, which can change under the same name."""
    paths: list[Path] = []
    prompts = getattr(env, "prompts", "full")
    if prompts not in ("full", "brief", "codescout"):
        paths += Path(prompts).expanduser().glob("*.j*")
    scout = getattr(env, "scout", None)
    if scout:
        paths.append(Path(scout).expanduser())
    files = [path for path in paths if path.is_file()]
    return fingerprint(files) if files else None

"""Evaluate subjects on a config's validation tasks: play what is not on disk yet, then score all that is."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from codescout_jax.config.base import DECIDES_SCORE, flatten
from codescout_jax.config.env import LocalizationSettings
from codescout_jax.config.root import Config
from codescout_jax.data.sources import load_splits, load_tasks, overlaps
from codescout_jax.envs.build import build_env
from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.episodes.store import write_groups
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation.folder import (
    FORMAT_VERSION,
    PREDICTIONS,
    RESULT,
    claim,
    episode_file,
    read_outcome,
    write_json,
)
from codescout_jax.evaluation.player import Player
from codescout_jax.evaluation.published import published_figures
from codescout_jax.evaluation.results import predictions, score_episodes
from codescout_jax.evaluation.settings import Subject, fingerprint, is_baseline, playing_settings
from codescout_jax.rollout.runner import together
from codescout_jax.runs.folder import RunFolder
from codescout_jax.tasks.digest import task_digest, tasks_digest
from codescout_jax.tasks.rows import write_rows
from codescout_jax.tasks.task import Task

logger = logging.getLogger(__name__)

_EVALUATION = 2  # keeps its random draws apart from those of training and validation
_PROGRESS_SECONDS = 10.0


def evaluate(
    config: Config,
    subjects: Sequence[Subject],
    run: Config | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> Iterator[dict[str, Any]]:
    """A result for each subject, as it is ready. Several subjects are checkpoints of `run`.

    Once `stop` is true, this raises StoppedError, and the same call resumes.
    """
    config, differences = playing_settings(config, subjects[0])
    config, lowered = _fit_context(config)
    env = build_env(config.env, config.rewards, config.repos, config.sandbox)
    tasks, notes = _read_tasks(config, run)
    chosen, left_out = _choose(config, tasks)
    env.check(list(chosen.values()))
    digests = {task.instance_id: task_digest(task) for task in tasks}
    shared = flatten(config.values_with(DECIDES_SCORE)) | {
        "tasks": tasks_digest(tasks),
        "prompt files": _prompt_files(config),
        "through an endpoint": config.eval.endpoint is not None,
    }
    source = config.data.validation
    has_figures = isinstance(source, str) and isinstance(config.env, LocalizationSettings)
    root = (config.eval.dir or RunFolder(config.run_dir).evaluations).expanduser()

    with closing(Player(config, env, root / "servers", stop)) as player:
        for subject in subjects:
            folder = root / _folder_name(subject)
            settings = shared | {"weights": fingerprint(subject.files) if subject.files else None}
            with claim(folder, settings):
                episodes = _play(player, subject, config, chosen, folder)
                scored = score_episodes(episodes)
                result = {
                    "format": FORMAT_VERSION,
                    "model": subject.name,
                    "step": subject.step,
                    "folder": str(folder),
                    "tasks_given": len(tasks),
                    "left_out": left_out,
                    "rollouts": config.eval.rollouts,
                    "warnings": [*differences, *lowered, *notes],
                    "published": published_figures(str(source)) if has_figures else None,
                    "settings": settings,
                    **scored,
                    "digests": {task: digests[task] for task in scored["scores"]},
                }
                if rows := list(predictions(episodes, subject.name)):
                    write_rows(rows, folder / PREDICTIONS)
                write_json(folder / RESULT, result)
            yield result


def _fit_context(config: Config) -> tuple[Config, list[str]]:
    """The config with a context that the model has positions for, and a warning if that is less."""
    if not config.eval.fit_context or config.eval.endpoint or is_baseline(config):
        return config, []
    from codescout_jax.models.source import ModelSource

    positions = ModelSource.open(config.model, weights=False).config.context
    if positions >= config.rollout.context:
        return config, []
    note = (
        f"The context is {positions} tokens, the model's limit, and not {config.rollout.context}. "
        "Longer episodes score 0, unless model.yarn stretches the model."
    )
    logger.warning(note)
    rollout = config.rollout.model_copy(update={"context": positions})
    return config.model_copy(update={"rollout": rollout}), [note]


def _read_tasks(config: Config, run: Config | None) -> tuple[list[Task], list[str]]:
    """The tasks, and warnings about what they share with the run's training tasks."""
    data, train = config.data, None
    if data.holdout:
        train, tasks = load_splits(
            data, config.repos, config.seed, warn=False, sandbox=config.sandbox
        )
    elif data.validation is not None:
        tasks = load_tasks(data.validation, config.repos, config.seed, config.sandbox)
    else:
        raise CodeScoutError("There are no tasks to evaluate. Name them in data.validation.")
    if run is None or not run.plays_episodes:
        return tasks, []
    try:
        if train is None or (run.data, run.seed) != (data, config.seed):
            only_train = run.data.model_copy(update={"validation": None})
            train, _ = load_splits(
                only_train, config.repos, run.seed, warn=False, sandbox=config.sandbox
            )
        notes = overlaps(train, tasks)
    except CodeScoutError as error:
        notes = [
            f"The run's training tasks can't be read, so their overlap with these was not checked: {error}"
        ]
    for note in notes:
        logger.warning(note)
    return tasks, notes


def _choose(config: Config, tasks: list[Task]) -> tuple[dict[int, Task], dict[str, int]]:
    """The tasks to play, by their place in the set, and how many others there are, by reason."""
    places = list(range(len(tasks)))
    if isinstance(
        config.env, LocalizationSettings
    ):  # With no labels at all, the environment says what to do.
        places = [place for place in places if tasks[place].gold is not None] or places
    # One fixed order, so that a larger limit holds the tasks of a smaller one, whatever the seed.
    sample = sorted(np.random.RandomState(0).permutation(places)[: config.eval.limit].tolist())
    left_out = {"no labels": len(tasks) - len(places), "eval.limit": len(places) - len(sample)}
    return {place: tasks[place] for place in sample}, {
        reason: count for reason, count in left_out.items() if count
    }


def _play(
    player: Player, subject: Subject, config: Config, tasks: dict[int, Task], folder: Path
) -> list[Episode]:
    seats = [(place, rollout) for place in tasks for rollout in range(config.eval.rollouts)]
    paths = {key: episode_file(folder, *key) for key in seats}
    stored = {key: read_outcome(path) for key, path in paths.items() if path.exists()}
    done = {key: episode for key, episode in stored.items() if episode.ending != Ending.FAILED}
    # Those that failed before go last, so that they can't keep the others from being tried.
    wanted = sorted((key for key in seats if key not in done), key=lambda key: key in stored)
    logger.info("%s: %d episodes to play, %d done before.", subject.name, len(wanted), len(done))
    errors, last_told = [], time.monotonic()

    async def play_one(key: tuple[int, int]) -> None:
        nonlocal last_told
        group = await player.play(tasks[key[0]], (config.seed, _EVALUATION, *key))
        await asyncio.to_thread(write_groups, paths[key], [group])
        episode = group.episodes[0]
        episode.calls, episode.messages = [], []
        done[key] = episode
        if episode.ending == Ending.FAILED:
            errors.append(episode.info["error"])
            if len(errors) > config.rollout.max_failure_rate * len(seats):
                raise CodeScoutError(
                    f"{len(errors)} of {len(seats)} episodes were lost to the infrastructure, more than "
                    f"rollout.max_failure_rate ({config.rollout.max_failure_rate:g}) allows. The first: {errors[0]}\n"
                    "Mend that, or raise the rate. The same command keeps what was scored and plays the rest."
                )
        if time.monotonic() - last_told > _PROGRESS_SECONDS:
            logger.info("%d of %d episodes, %d lost.", len(done), len(seats), len(errors))
            last_told = time.monotonic()

    if wanted:
        player.load(subject)
        player.run(together(map(play_one, wanted)))
    if len(errors) == len(seats):
        raise CodeScoutError(
            f"Every episode was lost to the infrastructure, so there is no score. The first: {errors[0]}"
        )
    return [done[key] for key in seats]


def _folder_name(subject: Subject) -> str:
    return re.sub(r"[^\w.]+", "-", subject.label or subject.name).strip("-.")[-100:] or "model"


def _prompt_files(config: Config) -> str | None:
    """The user's own prompts, and a scout's predictions, can change under the same name."""
    choice, scout = getattr(config.env, "prompts", "full"), getattr(config.env, "scout", None)
    paths = (
        []
        if choice in ("full", "brief", "codescout")
        else list(Path(choice).expanduser().glob("*.j*"))
    )
    files = [path for path in [*paths, Path(scout or "").expanduser()] if path.is_file()]
    return fingerprint(files) if files else None

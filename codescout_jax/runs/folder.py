"""Claim a run folder: one process at a time, and only with a config that continues the same run."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import yaml

from codescout_jax.config.load import PROVENANCE, RUN_FORMAT, flatten, load_config, read_yaml
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.files import replacing, sole_writer

_PACKAGES = (
    "codescout-jax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "grain",
    "transformers",
    "numpy",
)

# These say where and how a run is computed, or how long it lasts. Any other setting makes it a different run.
MAY_CHANGE = (
    "run_dir",
    "steps",
    "model.revision",  # the checkpoint checks the commit that it leads to
    "repos",
    "sandbox",
    "engine",
    "proxy",
    "env.grader_timeout_seconds",
    "env.group_by",
    "hardware",
    "mesh",
    "trainer",
    "checkpoint",
    "export",
    "validation",
    "eval",
    "rollout.max_staleness",
    "rollout.episode_timeout_seconds",
    "rollout.attempts",
    "rollout.max_failure_rate",
    "rollout.concurrency",
)


@contextmanager
def claim(config: Config) -> Iterator[None]:
    folder = config.run_dir
    with sole_writer(
        folder, f"Another process is training in {folder}. Stop it, or set another run_dir."
    ):
        _check_same_run(config)
        provenance = {"format": RUN_FORMAT, "python": platform.python_version()}
        provenance |= {name: version(name) for name in _PACKAGES}
        if (base := Path(config.model.path).expanduser()).is_dir():
            provenance["model_folder"] = str(
                base.resolve()
            )  # model.path may be relative to where the run began
        with replacing(folder / "config.yaml") as draft:
            draft.write_text(
                yaml.safe_dump(
                    config.model_dump(mode="json") | {PROVENANCE: provenance}, sort_keys=False
                )
            )
        yield


def episode_file(run_dir: Path, stage: str, step: int) -> Path:
    return run_dir / "episodes" / f"{stage}-{step:06}.parquet"


def forget_episodes_after(run_dir: Path, step: int) -> None:
    for path in (run_dir / "episodes").glob("*-[0-9]*.parquet"):
        if int(path.stem.rpartition("-")[2]) > step:
            path.unlink()


def _check_same_run(config: Config) -> None:
    folder = config.run_dir
    path, metrics = folder / "config.yaml", folder / "metrics.jsonl"
    if not (path.exists() and PROVENANCE in read_yaml(path)):
        if taken := [
            name
            for name in (path.name, metrics.name, "checkpoints", "episodes")
            if (folder / name).exists()
        ]:
            raise CodeScoutError(
                f"{folder} has a {taken[0]} that no run of ours wrote. Set another run_dir."
            )
        return
    before, now = (
        flatten(load_config(path).model_dump(mode="json")),
        flatten(config.model_dump(mode="json")),
    )
    changes = [
        f"\n  {key}: {before.get(key)!r} -> {now.get(key)!r}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
        and not any(f"{key}.".startswith(f"{free}.") for free in MAY_CHANGE)
    ]
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    if (
        changes
        and not any(json.loads(line)["step"] for line in lines)
        and not any(folder.glob("checkpoints/*"))
    ):
        # It never made an update, perhaps because of the setting that has now been mended. It validates again.
        for stale in (
            metrics,
            episode_file(folder, "eval", 0),
            *folder.glob("tensorboard/eval/events.*"),
        ):
            stale.unlink(missing_ok=True)
    elif changes:
        raise CodeScoutError(
            f"{folder} holds a run with other settings:{''.join(changes)}\n"
            "Put them back to resume it, or set another run_dir to start a new run."
        )

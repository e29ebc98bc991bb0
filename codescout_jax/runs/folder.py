"""Where everything in a run's folder is. No other file spells out these names."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

RUN_FORMAT = 1
"""The version of a run folder's layout, its config.yaml and its metrics.jsonl."""
PROVENANCE = "provenance"
"""The key under which a run's config.yaml keeps that number and the package versions."""
VALIDATION = "eval"
"""The stage under which validations are logged and stored."""
STAGES = ("sft", "rl", VALIDATION)
"""In the order in which the lines of one step are written."""


@dataclass(frozen=True)
class RunFolder:
    """The paths of one run. None of them need exist. docs/metrics.md says what each holds."""

    path: Path

    @classmethod
    def with_step(cls, name: str) -> tuple["RunFolder", int | None]:
        """From `RUN` or `RUN:STEP`."""
        path, _, step = name.rpartition(":")
        has_step = step.isdecimal() and bool(path) and not Path(name).is_dir()
        return cls(Path(path if has_step else name).expanduser()), int(step) if has_step else None

    @property
    def config(self) -> Path:
        """Every setting, and the provenance."""
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        """One JSON line for each stage and step."""
        return self.path / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        """A folder of event files for each stage, and the profiler's traces."""
        return self.path / "tensorboard"

    @property
    def episodes(self) -> Path:
        """The folder of all the episode files."""
        return self.path / "episodes"

    @property
    def checkpoints(self) -> Path:
        """Orbax's folder."""
        return self.path / "checkpoints"

    @property
    def server_logs(self) -> Path:
        """Of the SGLang servers that the run started."""
        return self.path / "servers"

    @property
    def proxy_store(self) -> Path:
        """An outside agent's calls and reports."""
        return self.path / "proxy" / "calls.sqlite"

    @property
    def evaluations(self) -> Path:
        """Where `eval` writes by default."""
        return self.path / "eval"

    @property
    def report(self) -> Path:
        """Where `report` writes by default."""
        return self.path / "report.html"

    @property
    def parent_record(self) -> Path:
        """The run and step that `train --from` began this one with."""
        return self.path / "from.json"

    @property
    def tracker_id(self) -> Path:
        """What the trackers know this run by."""
        return self.path / "tracker-id"

    def next_abandoned(self) -> "RunFolder":
        """A new place for metrics and episodes that a resume takes out of the run."""
        places = (self.path / "abandoned" / str(number) for number in count(1))
        return RunFolder(next(place for place in places if not place.exists()))

    def export(self, step: int | None = None) -> Path:
        """The Hugging Face folder of a step; by default, of the finished run."""
        return self.path / "export" / ("final" if step is None else f"step-{step}")

    def episode_file(self, stage: str, step: int) -> Path:
        """The episodes of one step."""
        return self.episodes / f"{stage}-{step:06}.parquet"

    def episode_files(self) -> dict[tuple[str, int], Path]:
        """Those that exist, by stage and step. A step's validation follows its training."""
        files = {}
        for path in self.episodes.glob("[!.]*-*.parquet"):
            stage, _, step = path.stem.rpartition("-")
            if step.isdecimal():
                files[stage, int(step)] = path
        order = sorted(files, key=lambda key: (key[1], key[0] == VALIDATION))
        return {key: files[key] for key in order}

    def saved_steps(self) -> list[int]:
        """Of whole checkpoints: one that is still being written has a suffix on its number."""
        names = (folder.name for folder in self.checkpoints.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def saved_position(self, step: int) -> Path:
        """The JSON file that a checkpoint keeps beside its arrays."""
        return self.checkpoints / str(step) / "position" / "metadata"

    def saved_weight_files(self, step: int) -> list[Path]:
        """The files that hold a checkpoint's weights."""
        stored = (self.checkpoints / str(step) / "weights").rglob("*")
        return [path for path in stored if path.is_file()]

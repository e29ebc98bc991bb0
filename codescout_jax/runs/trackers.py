"""Copies of a run's metrics in W&B or Trackio. Nothing that they do can stop or slow the run."""

import importlib
import importlib.util
import logging
import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

from codescout_jax.errors import CodeScoutError
from codescout_jax.files import replacing
from codescout_jax.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 60
_Line = tuple[str, int, dict[str, float], str | None]
_Log = Callable[[dict[str, Any], int, str, str | None], None]


def check_trackers(names: Sequence[str]) -> None:
    """A missing package is the user's to mend, unlike a service that is down."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise CodeScoutError(
                f"trackers: {name} is missing. Run `pip install '.[{name}]'` in the checkout."
            )


class Tracker:
    """One tracker, on a thread of its own."""

    def __init__(self, name: str, folder: RunFolder, settings: dict[str, Any]) -> None:
        self._name = name
        self._lines: queue.SimpleQueue[_Line | None] = queue.SimpleQueue()
        self._unsent = 0
        arguments = (folder, _run_id(folder), settings)
        self._thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
        self._thread.start()

    def write(self, stage: str, step: int, metrics: dict[str, float], sample: str | None) -> None:
        """Returns at once."""
        self._lines.put((stage, step, metrics, sample))

    def close(self) -> None:
        """Waits a limited time for what is left to send."""
        self._lines.put(None)
        self._thread.join(_CLOSE_SECONDS)
        unsent = self._unsent + max(0, self._lines.qsize() - 1)
        if unsent or self._thread.is_alive():
            logger.warning("%s lacks %d or more lines of metrics.jsonl.", self._name, unsent)

    def _serve(self, folder: RunFolder, run_id: str, settings: dict[str, Any]) -> None:
        opened = None
        for stage, step, metrics, sample in iter(self._lines.get, None):
            try:
                opened = opened or _OPEN[self._name](folder, run_id, settings)
                named = {f"{stage}/{name}": value for name, value in metrics.items()}
                opened[0](named, step, f"{stage}/episode", sample)
            except Exception as error:  # noqa: BLE001 - Each tracker has errors of its own.
                if not self._unsent:
                    logger.warning("%s fails, and training goes on: %r", self._name, error)
                self._unsent += 1
        try:
            if opened:
                opened[1]()
        except Exception as error:  # noqa: BLE001
            logger.warning("%s could not finish its run: %r", self._name, error)


def _run_id(folder: RunFolder) -> str:
    """Kept in the folder, so that a resume goes on in the same tracker run."""
    if not folder.tracker_id.exists():
        with replacing(folder.tracker_id) as draft:
            draft.write_text(secrets.token_hex(4))
    return folder.tracker_id.read_text().strip()


def _wandb(folder: RunFolder, run_id: str, settings: dict[str, Any]) -> tuple[_Log, Any]:
    wandb = importlib.import_module("wandb")
    run = wandb.init(
        project=wandb.env.get_project() or "codescout",
        name=folder.path.name,
        id=run_id,
        resume="allow",
        dir=folder.path,
        config=settings,
        reinit="create_new",
        settings=wandb.Settings(console="off", silent=True),
    )
    # W&B drops a step of its own that goes back, as ours do after a crash.
    run.define_metric("*", step_metric="step")

    def log(metrics: dict[str, Any], step: int, name: str, sample: str | None) -> None:
        shown = {name: wandb.Table(columns=["episode"], data=[[sample]])} if sample else {}
        run.log(metrics | shown | {"step": step})

    return log, run.finish


def _trackio(folder: RunFolder, run_id: str, settings: dict[str, Any]) -> tuple[_Log, Any]:
    trackio = importlib.import_module("trackio")
    name = f"{folder.path.name}-{run_id}"
    quiet = {"embed": False, "capture_console": False}
    run = trackio.init(project="codescout", name=name, resume="allow", config=settings, **quiet)

    def log(metrics: dict[str, Any], step: int, name: str, sample: str | None) -> None:
        run.log(metrics | ({name: trackio.Markdown(sample)} if sample else {}), step=step)

    return log, run.finish


_OPEN = {"wandb": _wandb, "trackio": _trackio}

"""Orbax checkpoints: the weights, the optimizer's state, the KL reference and the data's position.

There is no generator state to keep: every draw is made from the seed and a position.
"""

import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from codescout_jax.errors import CodeScoutError

FORMAT_VERSION = 1

# Orbax warns whenever a folder is opened read-only. Evaluation and export do that on purpose.
logging.getLogger("absl").addFilter(
    lambda record: "read only" not in str(record.msg).replace("_", " ")
)
# It also logs a failed write with its traceback. `Checkpoints` reports that in one message.
logging.getLogger("absl").addFilter(
    lambda record: not (record.levelno >= logging.ERROR and "orbax" in record.pathname)
)
_report_unraisable = sys.unraisablehook


def _unless_after_failed_write(event: "sys.UnraisableHookArgs") -> None:
    """Once one array's write has failed, each of the others calls back into a loop that is gone."""
    if event.object is not None or str(event.exc_value) != "Event loop is closed":
        _report_unraisable(event)


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    """Orbax raises the first write that fails. asyncio logs the others as never retrieved."""
    frames = traceback.walk_tb(record.exc_info[2]) if record.exc_info else ()
    return not any(frame.f_globals.get("__name__", "").startswith("orbax.") for frame, _ in frames)


sys.unraisablehook = _unless_after_failed_write
logging.getLogger("asyncio").addFilter(_is_not_from_orbax)


@dataclass
class _Retention:
    """An Orbax preservation policy: the latest few, and those that are protected."""

    latest: int | None
    protected: set[int] = field(default_factory=set)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = self.protected.union(steps[-self.latest :] if self.latest else steps)
        return [step in kept for step in steps]


class Checkpoints:
    """A run's saved steps. `keep` is how many of the latest stay; None keeps all."""

    def __init__(self, folder: Path, keep: int | None = None, *, read_only: bool = False) -> None:
        self._folder = folder
        self._retention = _Retention(keep)
        self._failure: Exception | None = None
        self._has_given_up = False
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._retention,
            create=not read_only,
            read_only=read_only,
            cleanup_tmp_directories=not read_only,
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    @property
    def steps(self) -> list[int]:
        """In order, with any that is still being written."""
        return sorted(self._manager.all_steps())

    def protect(self, steps: set[int]) -> None:
        """Keep these steps too, in place of any named before. Every host must name the same."""
        self._retention.protected = steps

    def save(self, step: int, arrays: dict[str, Any], position: dict[str, Any]) -> None:
        """Returns once the arrays are on the host. The files appear later, and whole."""
        if self._has_given_up:
            return
        items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
        described = {"format": FORMAT_VERSION, "items": sorted(arrays), **position}
        args = ocp.args.Composite(position=ocp.args.JsonSave(described), **items)
        with self._noting_failure():
            self._manager.save(step, args=args, force=True)
        if self._failure:
            raise self.give_up()

    def has_failed(self) -> bool:
        """Whether the last save has ended in an error. This does not wait for it."""
        if not self._failure and not self._manager.is_saving_in_progress():
            with self._noting_failure():
                self._manager.wait_until_finished()
        return self._failure is not None

    def give_up(self) -> CodeScoutError:
        """The error for a failed save. No other is tried, so that it is reported once."""
        self._has_given_up = True
        cause = _cause(self._failure) if self._failure else "it failed on another host"
        error = CodeScoutError(
            f"A checkpoint could not be written to {self._folder}: {cause}. Free some space there, "
            "or mend the disk. The same command then resumes from the last whole checkpoint."
        )
        error.__cause__ = self._failure
        return error

    def position(self, step: int) -> dict[str, Any]:
        """What was saved beside the arrays. Refuses a newer format."""
        position = self._restore(step, position=ocp.args.JsonRestore())["position"]
        if position["format"] > FORMAT_VERSION:
            raise CodeScoutError(
                f"Checkpoint {step} has format {position['format']}. "
                "Upgrade codescout-jax to read it."
            )
        return position

    def restore(self, step: int, name: str, like: Any) -> Any:
        """One item, in the types and shardings of `like`, whatever mesh saved it."""
        return self._restore(step, **{name: ocp.args.StandardRestore(like)})[name]

    def close(self) -> None:
        """Waits for the last save to reach the disk."""
        with self._noting_failure():
            self._manager.close()
        if self._failure and not self._has_given_up:
            raise self.give_up()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            self._failure = self._failure or error

    def _restore(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax raises a bare Exception for an array that is damaged.
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            raise CodeScoutError(
                f"Checkpoint {self._folder / str(step)} can't be read: {_cause(error)}. "
                "If it is damaged, move it away to use the one before."
            ) from error


def _cause(error: Exception) -> str:
    """TensorStore's messages run to pages, with the system's error code near the end."""
    code = re.search(r"os_error_code='(\d+)'", str(error))
    if code:
        return os.strerror(int(code[1]))
    return str(error).strip().partition("\n")[0].partition(" [source locations")[0][:400]

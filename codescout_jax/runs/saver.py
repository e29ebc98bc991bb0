"""Save a run as it trains, and go on from where it was saved."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from codescout_jax.errors import CodeScoutError
from codescout_jax.models.source import ModelSource
from codescout_jax.runs.checkpoints import Checkpoints
from codescout_jax.runtime import hosts


@dataclass(frozen=True)
class Fingerprint:
    """It changes with the training data. A position in other data would mean nothing."""

    digest: str
    is_older_form: Callable[[str], bool]
    """Whether a digest is what an earlier release saved for the same data. It may be slow."""

    def matches(self, saved: str) -> bool:
        """Whether a checkpoint that holds this digest was trained on the same data."""
        return saved == self.digest or self.is_older_form(saved)


class Saver:
    """A run's checkpoints, with what they are valid for: its training data and its base model."""

    def __init__(self, checkpoints: Checkpoints, data: Fingerprint, base: ModelSource) -> None:
        self._checkpoints = checkpoints
        self._fingerprint = data.digest
        self._commit = base.commit
        self.resumed_step = max(checkpoints.steps, default=0)
        self.position: dict[str, Any] | None = None
        """Where the run stands in its tasks: at first, as it was saved."""
        if not self.resumed_step:
            return
        saved = checkpoints.position(self.resumed_step)
        if not data.matches(saved["data"]):
            raise CodeScoutError(
                "The training data has changed since the last checkpoint, so the run's position "
                "in it means nothing. Put the data back, or set another run_dir."
            )
        self.position = saved["tasks"]

    def save(self, step: int, arrays: dict[str, Any]) -> None:
        """Unless nothing has been trained, or the step is saved already."""
        if step and step not in self._checkpoints.steps:
            position = {"data": self._fingerprint, "tasks": self.position, "model": self._commit}
            self._checkpoints.save(step, arrays, position)

    def check(self) -> None:
        """Stop every host if a save has failed in the background on any."""
        has_failed = self._checkpoints.has_failed()
        if hosts.on_any_host(has_failed):
            raise self._checkpoints.give_up()

    def restore(self, step: int, name: str, arrays: Any) -> Any:
        """The saved item `name`. It deletes `arrays`, whose place it takes, to make room."""
        return self._checkpoints.restore(step, name, jax.tree.map(_delete, arrays))


def _delete(array: jax.Array) -> jax.ShapeDtypeStruct:
    shape = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    array.delete()
    return shape

"""Orbax checkpoints: the weights, the optimizer's state, the KL reference and the data's position.

There is no generator state to keep: every draw is made from the seed and a position.
"""

import logging
from collections.abc import Sequence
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
        items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
        described = {"format": FORMAT_VERSION, "items": sorted(arrays), **position}
        self._manager.save(
            step,
            args=ocp.args.Composite(position=ocp.args.JsonSave(described), **items),
            force=True,
        )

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
        self._manager.close()

    def _restore(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except (OSError, ValueError, KeyError) as error:
            raise CodeScoutError(
                f"Checkpoint {self._folder / str(step)} can't be read: {error!s:.300} "
                "If it is damaged, move it away to use the one before."
            ) from error

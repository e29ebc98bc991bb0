"""What a run fixed as it began. A resume would otherwise work these out again, and differently."""

import json
from dataclasses import dataclass, replace

from codescout_jax.config.load import read_yaml
from codescout_jax.config.model import ModelSettings
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.source import ModelSource
from codescout_jax.runs.folder import PROVENANCE, RunFolder
from codescout_jax.runs.metric_lines import read_metric_lines

ORIGIN = "origin"
"""The key under which the provenance keeps it."""


@dataclass(frozen=True)
class Origin:
    """Each is None until the run has stored something that depends on it."""

    revision: str | None = None
    """`model.revision`, as it was written."""
    commit: str | None = None
    """The hub commit that it led to."""
    sft_steps: int | None = None
    """The length of the SFT stage, and so the step after which RL begins."""
    rl_steps: int | None = None
    """The `steps` of which RL's warm-up is a share."""

    def open_base(self, settings: ModelSettings) -> ModelSource:
        """The model that the run began on, wherever its branch has moved since. No weights."""
        if self.commit and settings.revision == self.revision:
            settings = settings.model_copy(update={"revision": self.commit})
        base = ModelSource.open(settings, weights=False)
        if self.commit and base.commit != self.commit:
            raise CodeScoutError(
                f"{settings.path} at model.revision={settings.revision} is commit {base.commit}, "
                f"and this run began on another. Set model.revision={self.commit} to go on."
            )
        if not base.commit:
            return base
        # The branch may also move while the run is loading.
        return replace(base, settings=settings.model_copy(update={"revision": base.commit}))


def stored_origin(folder: RunFolder, stored: Config) -> Origin:
    """As much of the origin as the run's checkpoints and recorded calls depend on."""
    step = max(folder.saved_steps(), default=0)
    if not step and not folder.proxy_store.exists():
        return Origin()
    written = read_yaml(folder.config)[PROVENANCE].get(ORIGIN)
    origin = Origin(**written) if written else _of_first_release(folder, stored, step)
    if not step:
        return Origin(origin.revision, origin.commit)
    has_begun_rl = origin.sft_steps is not None and step > origin.sft_steps
    return origin if has_begun_rl else replace(origin, rl_steps=None)


def _of_first_release(folder: RunFolder, stored: Config, step: int) -> Origin:
    """Release 0.1.0 wrote no origin. Its checkpoints and metrics tell it."""
    if not step:
        return Origin(stored.model.revision)
    position = folder.saved_position(step)  # Not through Orbax, which would wait for every host.
    try:
        commit = json.loads(position.read_bytes())["model"]
    except (OSError, ValueError) as error:
        raise CodeScoutError(
            f"{position} can't be read: {error}. Move that checkpoint away to use the one before."
        ) from error
    lines = read_metric_lines(folder.metrics, quiet=True)
    first_rl = next((line["step"] for line in lines if line["stage"] == "rl"), None)
    sft_steps = None if first_rl is None else first_rl - 1
    return Origin(stored.model.revision, commit, sft_steps if stored.sft else 0, stored.steps)

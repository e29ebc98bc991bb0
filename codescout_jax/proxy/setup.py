"""The settings that the proxy's parts share."""

from dataclasses import dataclass
from typing import Any, Self

from codescout_jax.config.base import SHAPES_CALLS, flatten
from codescout_jax.config.data import RepoSettings
from codescout_jax.config.env import ExternalSettings
from codescout_jax.config.proxy import ProxySettings
from codescout_jax.config.rollout import Batching, RolloutSettings, Sampling
from codescout_jax.config.root import Config
from codescout_jax.runs.folder import RunFolder


@dataclass(frozen=True)
class ProxySetup:
    """All that the proxy knows of its run."""

    env: ExternalSettings
    proxy: ProxySettings
    rollout: RolloutSettings
    repos: RepoSettings
    batching: Batching
    validation_sampling: Sampling
    model_name: str
    folder: RunFolder
    identity: dict[str, Any]
    """The settings under which calls are recorded. A store refuses others."""

    @classmethod
    def of(cls, config: Config, env: ExternalSettings) -> Self:
        """`env` is the config's own."""
        return cls(
            env=env,
            proxy=config.proxy,
            rollout=config.rollout,
            repos=config.repos,
            batching=config.batching,
            validation_sampling=config.validation.sampling,
            model_name=config.model.path,
            folder=RunFolder(config.run_dir),
            identity=flatten(config.values_with(SHAPES_CALLS)),
        )

"""A whole run."""

from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeInt, field_validator, model_validator

from codescout_jax.config.base import Settings
from codescout_jax.config.data import DataSettings, RepoSettings
from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.env import EnvSettings, LocalizationSettings, RewardSettings
from codescout_jax.config.evaluation import EvalSettings
from codescout_jax.config.hardware import HardwareSettings
from codescout_jax.config.model import MeshSettings, ModelSettings
from codescout_jax.config.proxy import ProxySettings
from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.config.saving import ExportSettings
from codescout_jax.config.sft import SftSettings
from codescout_jax.config.training import (
    CheckpointSettings,
    LossSettings,
    OptimizerSettings,
    TrainerSettings,
    ValidationSettings,
)


class Config(Settings):
    run_dir: Path
    """Where everything that the run writes goes. The same command on the same folder resumes."""
    seed: NonNegativeInt = 0
    """Fixes the order of the data, new adapters, and the built-in engine's draws."""
    steps: NonNegativeInt = 0
    """RL updates. They follow the SFT stage, if there is one."""
    model: ModelSettings
    data: DataSettings = DataSettings()
    repos: RepoSettings = RepoSettings()
    sandbox: SandboxSettings = SandboxSettings()
    env: EnvSettings = LocalizationSettings()
    rewards: tuple[RewardSettings, ...] = ()
    """By default, the environment's own."""
    engine: EngineSettings = EngineSettings()
    rollout: RolloutSettings = RolloutSettings()
    proxy: ProxySettings = ProxySettings()
    sft: SftSettings | None = None
    """A supervised stage."""
    loss: LossSettings = LossSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    """For RL."""
    hardware: HardwareSettings = HardwareSettings()
    mesh: MeshSettings = MeshSettings()
    trainer: TrainerSettings = TrainerSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    export: ExportSettings = ExportSettings()
    validation: ValidationSettings = ValidationSettings()
    eval: EvalSettings = EvalSettings()

    @property
    def plays_episodes(self) -> bool:
        return self.sft is None or self.sft.source != "conversations"

    @property
    def context(self) -> int:
        """The longest sequence that any stage trains on."""
        return max(self.sft_tokens, self.rollout.context if self.plays_episodes else 0)

    @property
    def sft_tokens(self) -> int:
        return (self.sft.max_tokens or self.rollout.context) if self.sft else 0

    @field_validator("run_dir", mode="before")
    @classmethod
    def _local_folder(cls, value: Any) -> Any:
        if "://" in str(value):
            raise ValueError(
                "must be a folder, not a URL; mount the bucket and name a folder in it"
            )
        return Path(value).expanduser() if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.steps and not self.plays_episodes:
            raise ValueError(
                "data.train can't be both conversations and tasks. Set steps=0, then start RL from this run's export"
            )
        if self.export.adapter and not self.model.lora:
            raise ValueError("export.adapter needs model.lora")
        if self.steps % self.loss.updates_per_batch:
            raise ValueError("steps must be a multiple of loss.updates_per_batch")
        if (self.trainer.row_tokens or self.context) < self.context:
            raise ValueError(
                f"trainer.row_tokens must hold the longest sequence, {self.context} tokens"
            )
        return self

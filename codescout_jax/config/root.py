"""A whole run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import NonNegativeInt, field_validator, model_validator

from codescout_jax.config.base import DECIDES_SCORE, FOLLOWS_MODEL, MAY_CHANGE, Settings
from codescout_jax.config.data import DataSettings, RepoSettings
from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.env import EnvSettings, LocalizationSettings, RewardSettings
from codescout_jax.config.evaluation import EvalSettings
from codescout_jax.config.hardware import HardwareSettings
from codescout_jax.config.model import MeshSettings, ModelSettings
from codescout_jax.config.proxy import ProxySettings
from codescout_jax.config.rollout import Batching, RolloutSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.config.saving import CheckpointSettings, ExportSettings
from codescout_jax.config.sft import SftSettings
from codescout_jax.config.training import (
    DistillSettings,
    LossSettings,
    OptimizerSettings,
    TrainerSettings,
    ValidationSettings,
)


class Config(Settings):
    """Every setting of a run or an evaluation."""

    run_dir: Annotated[Path, MAY_CHANGE]
    """Where everything that the run writes goes. The same command on the same folder resumes."""
    seed: Annotated[NonNegativeInt, DECIDES_SCORE] = 0
    """Fixes the order of the data, new adapters, and the built-in engine's draws."""
    steps: Annotated[NonNegativeInt, MAY_CHANGE] = 0
    """RL updates. They follow the SFT stage, if there is one."""
    model: ModelSettings
    data: DataSettings = DataSettings()
    repos: Annotated[RepoSettings, MAY_CHANGE] = RepoSettings()
    sandbox: Annotated[SandboxSettings, MAY_CHANGE] = SandboxSettings()
    env: Annotated[EnvSettings, DECIDES_SCORE] = LocalizationSettings()
    rewards: Annotated[tuple[RewardSettings, ...], DECIDES_SCORE] = ()
    """By default, the environment's own."""
    engine: Annotated[EngineSettings, MAY_CHANGE] = EngineSettings()
    rollout: RolloutSettings = RolloutSettings()
    proxy: Annotated[ProxySettings, MAY_CHANGE] = ProxySettings()
    sft: SftSettings | None = None
    """A supervised stage."""
    loss: LossSettings = LossSettings()
    distill: DistillSettings | None = None
    """On-policy distillation, in the RL stage."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """For RL."""
    hardware: Annotated[HardwareSettings, MAY_CHANGE] = HardwareSettings()
    mesh: Annotated[MeshSettings, MAY_CHANGE] = MeshSettings()
    trainer: Annotated[TrainerSettings, MAY_CHANGE] = TrainerSettings()
    checkpoint: Annotated[CheckpointSettings, MAY_CHANGE] = CheckpointSettings()
    export: Annotated[ExportSettings, MAY_CHANGE] = ExportSettings()
    validation: Annotated[ValidationSettings, MAY_CHANGE] = ValidationSettings()
    trackers: Annotated[tuple[Literal["wandb", "trackio"], ...], MAY_CHANGE] = ()
    """Where the metrics and a sample episode go, beside TensorBoard."""
    eval: Annotated[EvalSettings, MAY_CHANGE] = EvalSettings()

    @property
    def plays_episodes(self) -> bool:
        """False only for SFT on conversations, which needs no environment and no engine."""
        return self.sft is None or self.sft.source != "conversations"

    @property
    def context(self) -> int:
        """The longest sequence that any stage trains on."""
        return max(self.sft_tokens, self.rollout.context if self.plays_episodes else 0)

    @property
    def sft_tokens(self) -> int:
        """Where SFT's rows are cut. 0 without that stage."""
        return (self.sft.max_tokens or self.rollout.context) if self.sft else 0

    @property
    def batching(self) -> Batching:
        """RL's steps, as batches."""
        steps = self.loss.updates_per_batch
        return Batching(self.steps // steps, steps, self.rollout.groups_per_step * steps)

    @property
    def effective_loss(self) -> LossSettings:
        """A frozen control marks every episode as untrained, and a KL term would still train it."""
        is_frozen = getattr(self.env, "frozen", False)
        return self.loss.model_copy(update={"kl": 0.0}) if is_frozen else self.loss

    @property
    def server_gpus(self) -> tuple[int, ...]:
        """Those that the run's own SGLang servers take."""
        return self.engine.server_gpus if self.plays_episodes else ()

    def agent_settings(self) -> dict[str, Any]:
        """What an export records of how its model was trained, in the shape of a config."""
        values = self.values_with(FOLLOWS_MODEL)
        if not self.plays_episodes:
            return {"model": values["model"]}
        return values | {"env": self.env.model_dump(mode="json")}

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
                "data.train can't be both conversations and tasks. "
                "Set steps=0, then start RL from this run's export"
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

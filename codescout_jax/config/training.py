"""The update, and what surrounds it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from codescout_jax.config.base import DECIDES_SCORE, SHAPES_CALLS, Settings
from codescout_jax.config.rollout import Sampling

KernelSetting = Literal["auto", "fused", "cudnn", "mosaic", "xla"]


class OptimizerSettings(Settings):
    """Each stage starts with a fresh state."""

    kind: str = "adamw"
    """`adamw`, `muon`, or `your.module:function`, which is called as `optax:lion` is."""
    args: dict[str, Any] = Field(default_factory=dict)
    """For your own `kind`: its keyword arguments, beside `learning_rate`."""
    lr: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    schedule: Literal["constant", "cosine"] = "constant"
    """What follows the warm-up. `cosine` reaches 0 after the stage's last update."""
    warmup: float = Field(0.0, ge=0, lt=1)
    """The share of the stage's updates, rounded up, over which the rate rises from 0. It keeps its
    length if `steps` changes on a resume."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """Decay of the first moment, which is Muon's momentum too."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """Decay of the second moment."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled decay: in AdamW of everything but the norms, in Muon of the layers' matrices."""
    clip_norm: PositiveFloat | None = 1.0
    """The gradient is scaled down to this global norm."""

    @model_validator(mode="after")
    def _refuse_unused(self) -> Self:
        if ":" not in self.kind:
            if self.args:
                raise ValueError(f"`args` is for your own optimizer; {self.kind} takes none")
            return self
        for key in ("beta1", "beta2", "eps", "weight_decay"):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"`{key}` is for adamw and muon; put your optimizer's in `args`")
        return self


class LossSettings(Settings):
    """From a group's rewards to RL's loss."""

    kind: str = "gspo"
    """`gspo`, `grpo`, `dr_grpo`, `cispo`, `dppo`, or `your.module:function`."""
    clip_low: NonNegativeFloat | None = None
    """The ratio is clipped at 1 minus this. By default 3e-4 for GSPO, 1 for CISPO and 0.2 for the
    others. With `updates_per_batch: 1` the ratio is exactly 1, and neither clip acts. In DPPO the
    two bound the change of a token's probability from the sampler's."""
    clip_high: NonNegativeFloat | None = None
    """The ratio is clipped at 1 plus this. By default 4e-4 for GSPO and 0.2 for the others."""
    average: Literal["episodes", "tokens", "constant"] | None = None
    """Mean of episode means (GSPO, GRPO), of all tokens (CISPO), or sum over episodes ×
    `max_new_tokens` (Dr.GRPO)."""
    advantage: str = "centered"
    """`centered` (minus the group's mean), `standardized` (over its spread too), `entropic`,
    `turn_returns`, or your own function."""
    max_advantage: PositiveFloat = 20.0
    """Advantages are clipped to this size; `advantage/clipped` counts how often."""
    kl: NonNegativeFloat = 0.0
    """The weight of the KL penalty to the weights that RL started from, or with LoRA to the base
    model."""
    importance_cap: float | None = Field(None, ge=1)
    """Weigh each token by trainer over sampler probability, up to this. It corrects for stale or
    inexact samplers."""
    importance_range: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """Weigh each token in the same way, but by 0 outside this range. IcePop's is `[0.5, 5]`."""
    sequence_range: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """Mask an episode if the geometric mean of that ratio leaves this range, such as
    `[0.99, 1.01]`. It takes a pass without gradients."""
    updates_per_batch: Annotated[PositiveInt, SHAPES_CALLS] = 1
    """Sample the groups of this many steps from the same weights. Each group is still trained
    once."""

    @model_validator(mode="after")
    def _check_corrections(self) -> Self:
        for low, high in filter(None, (self.importance_range, self.sequence_range)):
            if not low <= 1 <= high:
                raise ValueError(f"the range [{low}, {high}] must hold 1, the ratio on policy")
        if sum(map(bool, (self.importance_cap, self.importance_range, self.kind == "dppo"))) > 1:
            raise ValueError(
                "`importance_cap`, `importance_range` and dppo each correct for the sampler; "
                "choose one"
            )
        return self


class DistillSettings(Settings):
    """A teacher that scores the student's own tokens. Each token's advantage gains
    `weight` × (the teacher's log-probability − the student's)."""

    teacher: str
    """A model's hub name or folder, or the URL of an SGLang server. It must have the student's
    vocabulary."""
    weight: PositiveFloat = 1.0
    """Of the teacher's signal."""
    reward_weight: NonNegativeFloat = 0.0
    """Of the advantage from rewards. At 0 they are logged, but teach nothing."""


class TrainerSettings(Settings):
    """How an update is computed. Nothing here changes its result beyond rounding."""

    row_tokens: PositiveInt | None = None
    """Distinct tokens in a row, rounded up to whole attention tiles. By default, the context."""
    targets_per_token: PositiveInt = 1
    """Room for targets in a row. Raise it when the episodes of a group sample nearly the same
    tokens."""
    row_widths: PositiveInt = 1
    """Compile this many evenly spaced row widths at the start. Each micro-batch takes the narrowest
    it fits."""
    rows_per_device: PositiveInt = 1
    """Rows that each data or FSDP shard takes at once. The rest of an update is accumulated."""
    remat: Literal["full", "keep_attention", "keep_matmuls"] = "full"
    """What the backward pass computes again. Each choice computes less than the last, and needs
    more memory."""
    kernels: KernelSetting = "auto"
    """How attention and experts are computed. `auto` takes the fastest fused route that the device
    has, or else XLA's."""
    profile_steps: tuple[PositiveInt, ...] = ()
    """Write a profiler trace of these updates to the run's TensorBoard folder."""
    max_logprob_gap: PositiveFloat = 0.5
    """Stop when `policy/logprob_gap` passes this: the sampler is not running the trained model."""
    stop_on_collapse: bool = False
    """Save and stop when the reward is diagnosed as having collapsed."""


class ValidationSettings(Settings):
    """When and how the held-out data is scored."""

    every: PositiveInt | None = None
    """Steps between validations. They also run at step 0 and at the end of each stage."""
    sampling: Annotated[Sampling, DECIDES_SCORE] = Sampling(temperature=0)
    """How validation episodes are sampled."""
    max_turns: PositiveInt | None = None
    """By default, `rollout.max_turns`."""
    last_turn_reminder: bool | None = None
    """By default, `rollout.last_turn_reminder`."""

    def own_limits(self) -> dict[str, Any]:
        """The keys of `rollout` that this section sets otherwise."""
        return self.model_dump(include={"max_turns", "last_turn_reminder"}, exclude_none=True)

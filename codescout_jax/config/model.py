"""The model and the devices that hold it."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from codescout_jax.config.base import (
    DECIDES_SCORE,
    FOLLOWS_MODEL,
    MAY_CHANGE,
    SHAPES_CALLS,
    Settings,
)

Projection = Literal[
    "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj",
    "in_proj_qkv", "in_proj_z", "out_proj",
]  # fmt: skip
RECURRENT_PROJECTIONS: tuple[Projection, ...] = ("in_proj_qkv", "in_proj_z", "out_proj")


class YarnSettings(Settings):
    """YaRN (Peng et al., 2023) stretches the position encoding."""

    factor: float = Field(gt=1)
    """How many times longer the context becomes."""
    original_context: PositiveInt
    """The context that the model was trained with."""


class LoraSettings(Settings):
    """Low-rank adapters (Hu et al., 2021)."""

    rank: PositiveInt = 32
    """The inner width of each adapter."""
    alpha: PositiveFloat = 32.0
    """Adapters are scaled by alpha / rank."""
    targets: tuple[Projection, ...] = Field(("q_proj", "k_proj", "v_proj", "o_proj"), min_length=1)
    """The projections that get an adapter. The last three are those of Qwen3.5's delta nets."""


class ModelSettings(Settings):
    """The model that a run starts from, and which of its weights are trained."""

    path: Annotated[str, DECIDES_SCORE, SHAPES_CALLS]
    """A hub name, a Hugging Face folder, `tiny-random` or `tiny-random-hybrid` (a small Qwen3 or
    Qwen3.5, no download), or in `eval` `bm25`."""
    revision: Annotated[str | None, MAY_CHANGE, DECIDES_SCORE] = None
    """A hub branch, tag or commit. A run keeps the commit that it began on, and another revision
    must lead there."""
    compute_dtype: Annotated[Literal["auto", "float32", "bfloat16"], DECIDES_SCORE] = "auto"
    """`auto` is bfloat16, or float32 on a device without it: a CPU, a T4 or a V100. Trained weights
    are always kept in float32."""
    yarn: Annotated[YarnSettings | None, DECIDES_SCORE] = None
    """Stretch the context with YaRN, in the trainer, the servers and the export alike."""
    lora: LoraSettings | None = None
    """Train adapters and freeze everything else."""
    freeze_embeddings: bool = False
    """Leave the token embeddings and the output head untrained."""
    template_args: Annotated[dict[str, Any], DECIDES_SCORE, FOLLOWS_MODEL] = Field(
        default_factory=dict
    )
    """Extra variables for the chat template, such as `enable_thinking: false`."""


class MeshSettings(Settings):
    """The sizes multiply to the number of the trainer's devices."""

    data: PositiveInt = 1
    """Copies of the model, each with its own rows."""
    fsdp: PositiveInt | None = None
    """Shards of the weights, each with its own rows. By default, all the devices that the other
    axes leave."""
    tensor: PositiveInt = 1
    """Devices that share one row, each with some of the heads and MLP columns."""
    sequence: PositiveInt = 1
    """Devices that share one row, each with some of its tokens. They shard the weights too."""

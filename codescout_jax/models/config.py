"""A decoder's shape, read from a config.json in the spelling of transformers 4 or 5."""

from dataclasses import dataclass
from typing import Any

from codescout_jax.errors import CodeScoutError
from codescout_jax.models.rope import Rope

HYBRID = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
SUPPORTED = ("qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "llama")

# Options that the decoder does not implement, with the values that leave them off.
_MUST_BE = {
    "hidden_act": ("silu", None),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "use_sliding_window": (False, None),
    "quantization_config": (None,),
    "mlp_only_layers": ([], None),
    "decoder_sparse_step": (1, None),
    "attn_output_gate": (True, None),
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "num_experts",
    "num_local_experts",
    "num_experts_per_tok",
    "full_attention_interval",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)
_CURE = "Correct it, or download it again."


@dataclass(frozen=True)
class Experts:
    """How a mixture of experts routes its tokens."""

    count: int
    per_token: int
    normalize: bool
    """Whether the shares of a token's experts are scaled to add up to 1."""
    shared_width: int = 0
    """Of the expert that every token uses, if there is one."""


@dataclass(frozen=True)
class Recurrence:
    """The gated delta nets (Yang et al., 2024) that take attention's place in most layers."""

    period: int
    """The layers in a block. All but its last are recurrent."""
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """Of the convolution."""

    @classmethod
    def from_hf(cls, hf: dict[str, Any]) -> "Recurrence":
        """From the text model's part of config.json."""
        layers = hf["num_hidden_layers"]
        kinds = hf.get("layer_types")
        period = hf.get("full_attention_interval", 4)
        if isinstance(kinds, list) and "full_attention" in kinds:
            period = kinds.index("full_attention") + 1
        block = ["linear_attention"] * (period - 1) + ["full_attention"]
        if period < 2 or layers % period or kinds not in (None, block * (layers // period)):
            raise CodeScoutError(
                f"The model's {layers} layers are not supported: layer_types must repeat one block "
                "of linear_attention layers that ends with a full_attention layer."
            )
        if hf["linear_num_value_heads"] % hf["linear_num_key_heads"]:
            raise CodeScoutError(
                f"The model's linear_num_key_heads must divide linear_num_value_heads. {_CURE}"
            )
        return cls(
            period,
            key_heads=hf["linear_num_key_heads"],
            value_heads=hf["linear_num_value_heads"],
            key_dim=hf["linear_key_head_dim"],
            value_dim=hf["linear_value_head_dim"],
            taps=hf["linear_conv_kernel_dim"],
        )

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class DecoderConfig:
    """The sizes and options that tell one supported model from another."""

    vocab_size: int
    width: int
    mlp_width: int
    """Of one expert, where there are experts."""
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    qk_norm: bool
    tied_head: bool
    max_positions: int
    rope: Rope
    experts: Experts | None = None
    qkv_bias: bool = False
    gated_attention: bool = False
    """Whether the query projection also gives a gate for attention's output."""
    centred_norms: bool = False
    """Whether a norm's stored weight is its scale minus 1."""
    recurrence: Recurrence | None = None

    @classmethod
    def from_hf(cls, hf: dict[str, Any]) -> "DecoderConfig":
        """From the contents of config.json. Refuses a model that the decoder can't run."""
        family = hf.get("model_type")
        if family not in SUPPORTED + HYBRID:
            name = ", ".join(hf.get("architectures") or []) or family
            raise CodeScoutError(
                f"The architecture {name} (model_type '{family}') is not supported. "
                f"Use a model of type {', '.join(SUPPORTED)}."
            )
        hf = text_config(hf)
        for key, allowed in _MUST_BE.items():
            if hf.get(key) not in allowed:
                raise CodeScoutError(
                    f"This {family} model sets {key}={hf[key]!r}, which is not supported."
                )
        given = {key: value for key, value in hf.items() if value is not None}
        _check_types(given)
        try:
            return cls._read(given, family)
        except KeyError as error:
            raise CodeScoutError(f"The model's config.json lacks {error}. {_CURE}") from error

    @classmethod
    def _read(cls, hf: dict[str, Any], family: str) -> "DecoderConfig":
        is_hybrid = family in HYBRID
        experts = None
        if "moe" in family:
            experts = Experts(
                count=hf.get("num_local_experts") or hf["num_experts"],
                per_token=hf["num_experts_per_tok"],
                normalize=is_hybrid or hf.get("norm_topk_prob", False),
                shared_width=hf["shared_expert_intermediate_size"] if is_hybrid else 0,
            )
        heads = hf["num_attention_heads"]
        default_head_dim = 128 if family == "qwen3" else hf["hidden_size"] // heads
        if is_hybrid:
            default_head_dim = 256
        return cls(
            vocab_size=hf["vocab_size"],
            width=hf["hidden_size"],
            mlp_width=hf["moe_intermediate_size" if experts else "intermediate_size"],
            layers=hf["num_hidden_layers"],
            heads=heads,
            kv_heads=hf.get("num_key_value_heads") or heads,
            head_dim=hf.get("head_dim") or default_head_dim,
            norm_eps=hf.get("rms_norm_eps", 1e-6),
            qk_norm=family not in ("llama", "qwen2"),
            tied_head=hf.get("tie_word_embeddings", False),
            max_positions=hf["max_position_embeddings"],
            rope=Rope.from_hf(hf, partial=is_hybrid),
            experts=experts,
            qkv_bias=family == "qwen2",
            gated_attention=is_hybrid,
            centred_norms=is_hybrid,
            recurrence=Recurrence.from_hf(hf) if is_hybrid else None,
        )

    @property
    def context(self) -> int:
        """The longest sequence that the position encoding was made for."""
        if self.rope.kind != "yarn":
            return self.max_positions
        return max(self.max_positions, int(self.rope.factor * self.rope.original_context))

    @property
    def period(self) -> int:
        """The layers in a block, of which the last has attention."""
        return self.recurrence.period if self.recurrence else 1

    @property
    def attention_layers(self) -> int:
        """One for each block."""
        return self.layers // self.period

    @property
    def recurrent_layers(self) -> int:
        """All the others."""
        return self.layers - self.attention_layers

    @property
    def matmul_weights_per_token(self) -> int:
        """Weights that each token multiplies in the layers; the output head is not among them."""
        heads = (3 if self.gated_attention else 2) * self.heads + 2 * self.kv_heads
        units = self.mlp_width
        if self.experts:
            units = self.mlp_width * self.experts.per_token + self.experts.shared_width
        columns = self.attention_layers * heads * self.head_dim + self.layers * 3 * units
        if self.recurrence:
            gate_and_output = 2 * self.recurrence.value_heads * self.recurrence.value_dim
            columns += self.recurrent_layers * (self.recurrence.channels + gate_and_output)
        return self.width * columns

    def check_context(self, tokens: int) -> None:
        """Refuse sequences that are longer than the position encoding was made for."""
        if tokens > self.context:
            raise CodeScoutError(
                f"The context is {tokens} tokens, but the model has {self.context} positions. "
                "Lower rollout.context (in SFT, sft.max_tokens), or stretch it with model.yarn."
            )


def text_config(hf: dict[str, Any]) -> dict[str, Any]:
    """The language model's settings. A model with a vision tower keeps them one level down."""
    inner = hf.get("text_config")
    if not isinstance(inner, dict):
        return hf
    return inner | {
        key: hf[key] for key in ("tie_word_embeddings", "quantization_config") if key in hf
    }


def _check_types(hf: dict[str, Any]) -> None:
    for key, value in hf.items():
        if key in _SIZES and not (type(value) is int and value > 0):
            wanted = "a whole number above 0"
        elif key == "shared_expert_intermediate_size" and not (type(value) is int and value >= 0):
            wanted = "a whole number"
        elif key in ("tie_word_embeddings", "norm_topk_prob") and value not in (True, False):
            wanted = "true or false"
        elif key == "rms_norm_eps" and not (type(value) in (int, float) and value >= 0):
            wanted = "a number"
        else:
            continue
        raise CodeScoutError(
            f"The model's config.json sets {key} to {value!r:.80}, which is not {wanted}. {_CURE}"
        )

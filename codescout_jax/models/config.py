"""A decoder's shape, read from a config.json in the spelling of transformers 4 or 5."""

from dataclasses import dataclass
from typing import Any

from codescout_jax.errors import CodeScoutError
from codescout_jax.models.rope import Rope

SUPPORTED = ("qwen3", "qwen3_moe", "llama")

# Options that the decoder does not implement, with the values that leave them off.
_MUST_BE = {
    "hidden_act": ("silu", None),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "use_sliding_window": (False, None),
    "quantization_config": (None,),
    "mlp_only_layers": ([], None),
    "decoder_sparse_step": (1, None),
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
)
_CURE = "Correct it, or download it again."


@dataclass(frozen=True)
class Experts:
    """How a mixture of experts routes its tokens."""

    count: int
    per_token: int
    normalize: bool
    """Whether the shares of a token's experts are scaled to add up to 1."""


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

    @classmethod
    def from_hf(cls, hf: dict[str, Any]) -> "DecoderConfig":
        """From the contents of config.json. Refuses a model that the decoder can't run."""
        family = hf.get("model_type")
        if family not in SUPPORTED:
            name = ", ".join(hf.get("architectures") or []) or family
            raise CodeScoutError(
                f"The architecture {name} (model_type '{family}') is not supported. "
                f"Use a model of type {', '.join(SUPPORTED)}."
            )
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
        experts = None
        if family == "qwen3_moe":
            count = hf.get("num_local_experts") or hf["num_experts"]
            experts = Experts(count, hf["num_experts_per_tok"], hf.get("norm_topk_prob", False))
        heads = hf["num_attention_heads"]
        default_head_dim = 128 if family == "qwen3" else hf["hidden_size"] // heads
        return cls(
            vocab_size=hf["vocab_size"],
            width=hf["hidden_size"],
            mlp_width=hf["moe_intermediate_size" if experts else "intermediate_size"],
            layers=hf["num_hidden_layers"],
            heads=heads,
            kv_heads=hf.get("num_key_value_heads") or heads,
            head_dim=hf.get("head_dim") or default_head_dim,
            norm_eps=hf.get("rms_norm_eps", 1e-6),
            qk_norm=family != "llama",
            tied_head=hf.get("tie_word_embeddings", False),
            max_positions=hf["max_position_embeddings"],
            rope=Rope.from_hf(hf),
            experts=experts,
        )

    @property
    def context(self) -> int:
        """The longest sequence that the position encoding was made for."""
        if self.rope.kind != "yarn":
            return self.max_positions
        return max(self.max_positions, int(self.rope.factor * self.rope.original_context))

    @property
    def matmul_weights_per_token(self) -> int:
        """Weights that each token multiplies in the layers; the output head is not among them."""
        attention = 2 * self.width * self.head_dim * (self.heads + self.kv_heads)
        mlp = 3 * self.width * self.mlp_width * (self.experts.per_token if self.experts else 1)
        return self.layers * (attention + mlp)

    def check_context(self, tokens: int) -> None:
        """Refuse sequences that are longer than the position encoding was made for."""
        if tokens > self.context:
            raise CodeScoutError(
                f"The context is {tokens} tokens, but the model has {self.context} positions. "
                "Lower rollout.context (in SFT, sft.max_tokens), or stretch it with model.yarn."
            )


def _check_types(hf: dict[str, Any]) -> None:
    for key, value in hf.items():
        if key in _SIZES and not (type(value) is int and value > 0):
            wanted = "a whole number above 0"
        elif key in ("tie_word_embeddings", "norm_topk_prob") and value not in (True, False):
            wanted = "true or false"
        elif key == "rms_norm_eps" and not (type(value) in (int, float) and value >= 0):
            wanted = "a number"
        else:
            continue
        raise CodeScoutError(
            f"The model's config.json sets {key} to {value!r:.80}, which is not {wanted}. {_CURE}"
        )

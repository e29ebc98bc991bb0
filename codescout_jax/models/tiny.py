"""Small random models with a byte tokenizer, made locally for smoke runs and tests.

`tiny-random` is a Qwen3 of two layers, and `tiny-random-hybrid` a Qwen3.5 of one block of four.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from codescout_jax.models.config import Recurrence

NAME = "tiny-random"
HYBRID = "tiny-random-hybrid"
NAMES = (NAME, HYBRID)

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONFIG: dict[str, Any] = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "eos_token_id": 258,
    "torch_dtype": "float32",
}
_HYBRID_CONFIG = _CONFIG | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "partial_rotary_factor": 0.25,
}


def cached_folder(name: str = NAME) -> Path:
    """The model's folder in the user's cache. The first call writes it."""
    folder = platformdirs.user_cache_path("codescout-jax", ensure_exists=True) / f"{name}-1"
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            config = _HYBRID_CONFIG if name == HYBRID else _CONFIG
            weights = _hybrid_weights() if name == HYBRID else _random_weights()
            (draft / "config.json").write_text(json.dumps(config, indent=2))
            _write_tokenizer(draft)
            save_file(weights, draft / "model.safetensors", metadata={"format": "pt"})
            draft.rename(folder)
    return folder


def _write_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: index for index, symbol in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _layer_shapes() -> dict[str, tuple[int, ...]]:
    width = _CONFIG["hidden_size"]
    inner = _CONFIG["intermediate_size"]
    head = _CONFIG["head_dim"]
    queries = _CONFIG["num_attention_heads"] * head
    keys = _CONFIG["num_key_value_heads"] * head
    return {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
        "self_attn.q_proj.weight": (queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
    }


def _shapes(layers: list[dict[str, tuple[int, ...]]]) -> dict[str, tuple[int, ...]]:
    width = _CONFIG["hidden_size"]
    return {
        "model.embed_tokens.weight": (_CONFIG["vocab_size"], width),
        "model.norm.weight": (width,),
        **{
            f"model.layers.{number}.{name}": shape
            for number, layer in enumerate(layers)
            for name, shape in layer.items()
        },
    }


def _random_weights() -> dict[str, np.ndarray]:
    random = np.random.RandomState(0)  # the legacy generator: its stream never changes
    weights = {}
    for name, shape in _shapes([_layer_shapes()] * _CONFIG["num_hidden_layers"]).items():
        values = random.normal(0, 0.05, shape) if len(shape) > 1 else np.ones(shape)
        weights[name] = values.astype(np.float32)
    return weights


def _hybrid_weights() -> dict[str, np.ndarray]:
    sizes = Recurrence.from_hf(_HYBRID_CONFIG)
    width = _CONFIG["hidden_size"]
    values = sizes.value_heads * sizes.value_dim
    attention = _layer_shapes()
    queries, _ = attention["self_attn.q_proj.weight"]
    attention["self_attn.q_proj.weight"] = (2 * queries, width)  # With the gate.
    recurrent = {name: shape for name, shape in attention.items() if "self_attn" not in name} | {
        "linear_attn.in_proj_qkv.weight": (sizes.channels, width),
        "linear_attn.in_proj_z.weight": (values, width),
        "linear_attn.in_proj_a.weight": (sizes.value_heads, width),
        "linear_attn.in_proj_b.weight": (sizes.value_heads, width),
        "linear_attn.conv1d.weight": (sizes.channels, 1, sizes.taps),
        "linear_attn.A_log": (sizes.value_heads,),
        "linear_attn.dt_bias": (sizes.value_heads,),
        "linear_attn.norm.weight": (sizes.value_dim,),
        "linear_attn.out_proj.weight": (width, values),
    }
    random = np.random.RandomState(0)
    weights = {}
    for name, shape in sorted(_shapes([recurrent] * 3 + [attention]).items()):
        mean = 1.0 if name.endswith("linear_attn.norm.weight") else 0.0
        if name.endswith("A_log"):
            mean = -2.0  # A state then lasts for some tens of tokens.
        weights[name] = random.normal(mean, 0.05, shape).astype(np.float32)
    return weights

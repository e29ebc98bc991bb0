"""LoRA adapters in the form that SGLang loads.

They are never added to the weights: in bfloat16, most of a young adapter would round away.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from codescout_jax.config.model import LoraSettings

Adapter = Mapping[str, np.ndarray]
"""Its tensors, under PEFT's names."""

_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def served_targets(lora: LoraSettings) -> list[str]:
    """SGLang fuses some projections into one, and wants an adapter for all of them or none."""
    siblings = (name for group in _FUSED if set(group) & set(lora.targets) for name in group)
    return sorted({*lora.targets, *siblings})


def lora_flags(lora: LoraSettings) -> list[str]:
    """What a server must be started with to take these adapters."""
    return [
        "--enable-lora",
        f"--max-lora-rank={lora.rank}",
        "--lora-target-modules",
        *served_targets(lora),
        "--lora-strict-loading",
    ]


def zero_adapter(lora: LoraSettings, manifest: Mapping[str, tuple[int, ...]]) -> Adapter:
    """Every tensor that a server wants, for the model whose tensors `manifest` lists."""
    tensors = {}
    for name, shape in manifest.items():
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in served_targets(lora):
            outputs, inputs = shape
            prefix = f"base_model.model.{module}"
            tensors[f"{prefix}.lora_A.weight"] = np.zeros((lora.rank, inputs), np.float32)
            tensors[f"{prefix}.lora_B.weight"] = np.zeros((outputs, lora.rank), np.float32)
    return tensors


def write_adapter(adapter: Adapter, lora: LoraSettings, folder: Path) -> None:
    """A PEFT folder with just what SGLang reads."""
    config = {
        "peft_type": "LORA",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": served_targets(lora),
    }
    save_file(dict(adapter), folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config))

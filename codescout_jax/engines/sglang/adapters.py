"""LoRA adapters in the form that SGLang loads.

They are never added to the weights: in bfloat16, most of a young adapter would round away.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from codescout_jax.config.model import RECURRENT_PROJECTIONS, LoraSettings

Adapter = Mapping[str, np.ndarray]
"""Its tensors, under PEFT's names."""

_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("in_proj_qkv", "in_proj_z"))


def served_targets(lora: LoraSettings) -> list[str]:
    """SGLang fuses some projections into one, and wants an adapter for all of them or none."""
    siblings = (name for group in _FUSED if set(group) & set(lora.targets) for name in group)
    return sorted({*lora.targets, *siblings})


def _target_modules(lora: LoraSettings) -> list[str]:
    """It knows a delta net's input projections only by their fused name."""
    return sorted({"in_proj_qkvz" if "in_proj" in own else own for own in served_targets(lora)})


def lora_flags(lora: LoraSettings) -> list[str]:
    """What a server must be started with to take these adapters."""
    # The flag takes no name of a delta net's, but finds them itself for `all`.
    adapts_delta_nets = set(lora.targets) & set(RECURRENT_PROJECTIONS)
    return [
        "--enable-lora",
        f"--max-lora-rank={lora.rank}",
        "--lora-target-modules",
        *(["all"] if adapts_delta_nets else served_targets(lora)),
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
        "target_modules": _target_modules(lora),
    }
    save_file(
        _split_for_delta_nets(adapter),
        folder / "adapter_model.safetensors",
        metadata={"format": "pt"},
    )
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _split_for_delta_nets(adapter: Adapter) -> dict[str, np.ndarray]:
    """SGLang takes an adapter each for a delta net's queries, keys and values."""
    tensors = {}
    for name, tensor in adapter.items():
        if ".in_proj_qkv." not in name:
            tensors[name] = tensor
            continue
        parts = [tensor] * 3
        if ".lora_B." in name:
            values = len(adapter[name.replace("in_proj_qkv", "in_proj_z")])
            keys = (len(tensor) - values) // 2
            parts = np.split(tensor, [keys, 2 * keys])
        for letter, part in zip("qkv", parts, strict=True):
            tensors[name.replace("in_proj_qkv", f"in_proj_{letter}")] = part
    return tensors

"""The files of a Hugging Face model folder or of a PEFT adapter."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from codescout_jax.models import tiny
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.names import hf_names
from codescout_jax.models.published import as_published
from codescout_jax.models.save import to_host, write_weights
from codescout_jax.models.source import PROCESSOR_FILES, TOKENIZER_FILES, ModelSource
from codescout_jax.models.stored import passenger_tensors

logger = logging.getLogger(__name__)

Tensors = Iterable[tuple[str, np.ndarray]]

_SPELLED_AS = "4.51.0"  # The first release with Qwen3, whose config.json is spelled as ours is.


def write_model(folder: Path, source: ModelSource, tensors: Tensors, dtype: str) -> None:
    """Write what transformers loads: the weights, config.json and the tokenizer."""
    base = json.loads((source.folder / "config.json").read_text(encoding="utf-8-sig"))
    if source.config.recurrence:
        own = as_published(tensors, source.config, has_tower="text_config" in base)
        tensors = chain(own, passenger_tensors(source))
    write_weights(tensors, folder)
    # Without a version, transformers 4.57 warns that the tokenizer is a faulty one of Mistral's.
    version = base.get("transformers_version") or _SPELLED_AS
    config = source.hf_config(dtype) | {"transformers_version": version}
    config.pop("transformers_weights", None)  # It names a file of the base model's.
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    _copy_base_files(source, folder)


def adapter_tensors(model: Decoder) -> Iterator[tuple[str, np.ndarray]]:
    """Under PEFT's names. With several hosts this is a collective."""
    for name, parameter in model.parameters().items():
        if ".lora_" in name:
            stack = to_host(parameter.get_value())
            for index, hf_name in hf_names(model.config, name).items():
                yield f"base_model.model.{hf_name}.weight", np.ascontiguousarray(stack[index])


def write_adapter(folder: Path, source: ModelSource, tensors: Tensors) -> None:
    """Write what PEFT loads, with the name of the base model and its tokenizer."""
    settings = source.settings
    assert settings.lora is not None
    is_local = settings.path in tiny.NAMES or Path(settings.path).expanduser().is_dir()
    alpha = settings.lora.alpha
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(source.folder) if is_local else settings.path,
        "revision": source.commit,
        "r": settings.lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(set(settings.lora.targets)),
        "inference_mode": True,
    }
    save_file(dict(tensors), folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    _copy_base_files(source, folder)
    if source.config.recurrence:
        logger.warning(
            "This adapter names the layers as AutoModelForCausalLM does, and a model with a vision "
            "tower would pass it over. For that, or for a server, export with --merged."
        )
    if settings.yarn:
        logger.warning(
            "An adapter can't carry model.yarn. "
            "Give the base model the same RoPE scaling when you load it."
        )


def _copy_base_files(source: ModelSource, folder: Path) -> None:
    """Copied, never saved again: what transformers 5 saves, 4 can't always read."""
    for name in (*TOKENIZER_FILES, *PROCESSOR_FILES, "generation_config.json"):
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)

"""Find a model's files, on the hub or in a folder. This reads no weights and imports no JAX."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import disable_progress_bars

from codescout_jax.config.model import ModelSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.models import tiny
from codescout_jax.models.config import HYBRID, DecoderConfig, text_config
from codescout_jax.models.rope import hf_rope_parameters

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# Servers ask for these if the model has a vision tower, even for text alone.
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "codescout.yaml",
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
)
_BESIDE_YARN = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class ModelSource:
    """A model's settings, and the local folder that holds its files."""

    settings: ModelSettings
    folder: Path

    @classmethod
    def open(cls, settings: ModelSettings, *, weights: bool = True) -> "ModelSource":
        """Download what is missing. The architecture is checked before any weights are fetched."""
        with disable_progress_bars():  # a bar is worth showing only for the weights
            source = cls(settings, _locate(settings, _SMALL_FILES))
        _ = source.config
        return cls(settings, _locate(settings, _SMALL_FILES + _WEIGHT_FILES)) if weights else source

    @property
    def commit(self) -> str | None:
        """The revision of a model in the hub's cache. None for any other folder."""
        return self.folder.name if self.folder.parent.name == "snapshots" else None

    @cached_property
    def config(self) -> DecoderConfig:
        """The decoder's shape, with this run's RoPE."""
        return DecoderConfig.from_hf(self.hf_config("float32"))

    def hf_config(self, dtype: str) -> dict[str, Any]:
        """config.json with this run's RoPE.

        It is spelled as in transformers 4, which 5 reads too, unless only 5 has the model.
        """
        path = self.folder / "config.json"
        try:
            hf = json.loads(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError as error:
            raise CodeScoutError(
                f"{self.settings.path} has no config.json, so it is not a model folder."
            ) from error
        except ValueError as error:
            raise CodeScoutError(f"{path} is not valid JSON: {error}") from error
        if isinstance(hf, dict) and hf.get("model_type") in HYBRID:
            return self._hybrid_config(hf, dtype)
        scaling = self._rope(hf)
        theta = scaling.pop("rope_theta")
        if "num_local_experts" in hf:
            hf["num_experts"] = hf.pop("num_local_experts")
        for key in ("rope_parameters", "dtype", "transformers_version"):
            hf.pop(key, None)
        plain = scaling == {"rope_type": "default"}
        return hf | {
            "rope_theta": theta,
            "rope_scaling": None if plain else scaling,
            "torch_dtype": dtype,
        }

    def _hybrid_config(self, hf: dict[str, Any], dtype: str) -> dict[str, Any]:
        text = hf if text_config(hf) is hf else hf["text_config"]
        text["rope_parameters"] = self._rope(text)
        text.pop("rope_scaling", None)
        # Transformers saves only layer_types, and SGLang reads only this.
        text["full_attention_interval"] = DecoderConfig.from_hf(hf).period
        for part in (hf, text):
            part.pop("torch_dtype", None)
            part["dtype"] = dtype
        return hf

    def _rope(self, hf: dict[str, Any]) -> dict[str, Any]:
        """This run's RoPE settings. With YaRN, it also sets the positions in `hf`."""
        rope = hf_rope_parameters(hf)
        yarn = self.settings.yarn
        if not yarn:
            return rope
        if rope["rope_type"] not in ("default", "yarn"):
            raise CodeScoutError(
                f"model.yarn can't be added to this model's own {rope['rope_type']} RoPE."
            )
        # Some readers take the factor from the ratio of the two lengths, so they must agree.
        hf["max_position_embeddings"] = int(yarn.factor * yarn.original_context)
        return {key: rope[key] for key in _BESIDE_YARN if key in rope} | {
            "rope_type": "yarn",
            "factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_context,
        }


def _locate(settings: ModelSettings, patterns: tuple[str, ...]) -> Path:
    if settings.path in tiny.NAMES:
        return tiny.cached_folder(settings.path)
    folder = Path(settings.path).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if settings.path.startswith(("/", ".", "~")) or settings.path.count("/") > 1 or folder.exists():
        raise CodeScoutError(
            f"model.path '{settings.path}' is not a folder. Give a model's folder or its hub name."
        )
    try:
        snapshot = huggingface_hub.snapshot_download(
            settings.path, revision=settings.revision, allow_patterns=list(patterns)
        )
    except (OSError, HfHubHTTPError, HFValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise CodeScoutError(
            f"model.path '{settings.path}' is no folder here, and the hub did not give it: "
            f"{reason} Check the name, model.revision and the network; "
            "a private model needs `hf auth login`."
        ) from error
    return Path(snapshot)

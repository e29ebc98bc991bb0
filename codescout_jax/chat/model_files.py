"""What a conversation needs from a model's folder: its tokenizer, and the ids that end a reply."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from codescout_jax.errors import CodeScoutError

logger = logging.getLogger(__name__)

_TOKENIZER_JSON = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)
_CURE = "Download it again, or copy it from the base model."


def load_tokenizer(folder: Path) -> Any:
    """The folder's tokenizer, as transformers loads it."""
    # Otherwise transformers warns that torch is absent.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # AutoTokenizer would import torch, where that is installed.
    from transformers import PreTrainedTokenizerFast

    if not (folder / "tokenizer.json").is_file():
        raise CodeScoutError(
            f"{folder} has no tokenizer.json. Copy the base model's tokenizer files there."
        )
    try:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # The tokenizers library has no class of its own, and names no file.
        for name in _TOKENIZER_JSON:
            if (folder / name).is_file():
                _read_object(folder / name)
        raise CodeScoutError(
            f"{folder / 'tokenizer.json'} or a tokenizer file beside it can't be loaded "
            f"({error!r:.200}). {_CURE}"
        ) from error


def declared_stop_ids(folder: Path, tokenizer: Any) -> list[int]:
    """`eos_token_id` of generation_config.json or, as in transformers, else of config.json."""
    paths = [folder / name for name in ("generation_config.json", "config.json")]
    path = next((path for path in paths if path.is_file()), None)
    settings = _read_object(path) if path else {}
    declared = settings.get("eos_token_id", (settings.get("text_config") or {}).get("eos_token_id"))
    if declared is None:
        return []
    ids = declared if isinstance(declared, list) else [declared]
    if not all(type(id_) is int for id_ in ids):
        raise CodeScoutError(
            f"{path} sets eos_token_id to {declared!r:.80}. Make it a token id, or a list of them."
        )
    size = len(tokenizer)
    unknown = [id_ for id_ in ids if not 0 <= id_ < size]
    if unknown:
        logger.warning("%s stops at %s, which the tokenizer lacks. That is ignored.", path, unknown)
    return [id_ for id_ in ids if id_ not in unknown]


def _read_object(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise CodeScoutError(f"{path} is not valid JSON ({error}). {_CURE}") from error
    if not isinstance(contents, dict):
        raise CodeScoutError(f"{path} holds no JSON object. {_CURE}")
    return contents

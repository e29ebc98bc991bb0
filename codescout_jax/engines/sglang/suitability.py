"""Whether a server can do the run's work, judged by what it says of itself."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from codescout_jax.config.model import LoraSettings
from codescout_jax.engines.sglang.adapters import lora_flags
from codescout_jax.engines.sglang.process import CONTEXT_MARGIN
from codescout_jax.engines.sglang.proof import DISGUISE
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig, text_config

logger = logging.getLogger(__name__)


def check_server(
    url: str,
    description: dict[str, Any],
    *,
    config: dict[str, Any],
    context: int,
    training: bool,
    routes: bool = False,
) -> None:
    """Raise, with the cure, if the server does not suit the run.

    `config` is the run's config.json, and `description` is what `Client.describe` gives.
    """
    where = f"The server at {url}"
    model = description["model"]
    if training and "weight_version" not in model:
        raise CodeScoutError(
            f"{where} is sglang-jax, which can't take new weights over HTTP. "
            "It can only evaluate the model that it was started with. "
            "To train on a TPU, or to evaluate a checkpoint there, set engine.kind=jax."
        )
    if training and model.get("preferred_sampling_params"):
        raise CodeScoutError(
            f"{where} changes how tokens are drawn, which would bias the gradient. "
            "Start it without --preferred-sampling-params."
        )
    if not training and str(model.get("weight_version")).endswith(DISGUISE):
        raise CodeScoutError(
            f"{where} holds test weights, from a training run that stopped as it began. Restart it."
        )
    if routes and not description.get("enable_return_routed_experts"):
        raise CodeScoutError(
            f"{where} does not report its routing, which engine.replay_routing needs. "
            "Start it with --enable-return-routed-experts."
        )
    limit = description["max_req_input_len"]
    if limit < context - CONTEXT_MARGIN:
        raise CodeScoutError(
            f"{where} takes {limit} tokens, and rollout.context is {context}. "
            "Lower that, or give the server a longer --context-length and enough memory for it "
            "(--mem-fraction-static, --max-total-tokens)."
        )
    theirs = _started_with(description)
    if theirs is None:
        logger.warning(
            "%s runs '%s', whose config.json can't be read from here. "
            "Its size and RoPE settings were not checked.",
            where,
            description.get("model_path"),
        )
        theirs = config | {"model_type": model.get("model_type") or config["model_type"]}
    _compare(where, theirs, config)


def takes_adapters(url: str, description: dict[str, Any], lora: LoraSettings) -> bool:
    """Whether the server was started for them. If not, a warning says what that costs."""
    if description.get("enable_lora") and (description.get("max_lora_rank") or 0) >= lora.rank:
        return True
    logger.warning(
        "The server at %s takes no adapters of rank %d, so they will be merged into its weights. "
        "In bfloat16 that loses most of a small update, and the server lags behind the trainer. "
        "Start it with: %s",
        url,
        lora.rank,
        " ".join(lora_flags(lora)),
    )
    return False


def _started_with(description: dict[str, Any]) -> dict[str, Any] | None:
    """The server's config.json with its command line's overrides, if this machine has the file."""
    from huggingface_hub import try_to_load_from_cache

    name = str(description.get("model_path"))
    try:
        path = Path(name) / "config.json"
        if not path.is_absolute():  # A hub name, or a path from a folder that we can't know.
            revision = description.get("revision")
            path = Path(str(try_to_load_from_cache(name, "config.json", revision=revision)))
        overrides = json.loads(description.get("json_model_override_args") or "{}")
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        if "text_config" in overrides:
            overrides["text_config"] = config.get("text_config", {}) | overrides["text_config"]
        return config | overrides
    except (OSError, ValueError):
        return None


def _compare(where: str, their_config: dict[str, Any], config: dict[str, Any]) -> None:
    family = their_config.get("model_type")
    if str(family).removesuffix("_text") != config["model_type"].removesuffix("_text"):
        raise CodeScoutError(
            f"{where} runs a {family} model, and model.path is a {config['model_type']}. "
            "Make them agree."
        )
    # Quantized weights have the same shapes. The proof at the start of training judges them.
    theirs = DecoderConfig.from_hf(their_config | {"quantization_config": None})
    ours = DecoderConfig.from_hf(config)
    for field in dataclasses.fields(ours):
        if field.name in ("max_positions", "rope"):
            continue
        their_value = getattr(theirs, field.name)
        our_value = getattr(ours, field.name)
        if their_value != our_value:
            raise CodeScoutError(
                f"{where} runs another model than model.path: its {field.name} is {their_value}, "
                f"not {our_value}. Make them agree."
            )
    if theirs.rope != ours.rope:
        keys = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")
        text = text_config(config)
        rope = {key: text[key] for key in keys if key in text}
        overrides = json.dumps({"text_config": rope} if "text_config" in their_config else rope)
        raise CodeScoutError(
            f"{where} has other RoPE settings than this run, "
            "and new weights would not change them. "
            f"Change model.yarn, or start it with --json-model-override-args '{overrides}'."
        )

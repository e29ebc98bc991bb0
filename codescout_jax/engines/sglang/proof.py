"""Proof that the weights which are sent are the weights which a server uses.

SGLang skips a tensor whose name it does not know, and reports success. At the start of a run that
would go unseen, since the server already holds the same values. So it first gets a *disguise*: the
same model with its signs flipped in ways that cancel out, and with every token id moved up by one.
If all of that arrives, it scores the moved ids just as the true weights score the true ids. If any
tensor keeps its old value, the signs no longer cancel. Flipping a sign rounds nothing, so this
holds in bfloat16 too.

Some of Qwen3.5's small tensors have no sign that cancels. And a new adapter changes nothing, so it
too could be passed over unseen. The server first gets a large change to each kind of those, and
each must move its scores.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from codescout_jax.engines.sglang.adapters import Adapter
from codescout_jax.engines.sglang.server import Server
from codescout_jax.engines.sglang.weights import Manifest, Snapshot, Tensors
from codescout_jax.errors import CodeScoutError

DISGUISE = "disguise"
_EMBEDDING = "model.embed_tokens.weight"
_PROBE_TOKENS = 64
_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}
_LEAST_MOVE = 1e-3
_WITHOUT_SIGN = ("norm.weight", "conv1d.weight", "A_log", "dt_bias")


def disguise(tensors: Tensors, manifest: Manifest) -> Iterator[tuple[str, np.ndarray]]:
    """The same model in other numbers.

    Every tensor changes but the final norm of a model with a tied head, which nothing could cancel,
    and those that `loud_tensors` is for.
    """
    width = manifest[_EMBEDDING][1]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], width)  # One for each residual channel.
    factors = _hybrid_factors(signs) if _is_hybrid(manifest) else _factors(signs, manifest)
    for name, given in tensors:
        tensor = np.asarray(given)
        part = name.removesuffix(".weight").rpartition(".")[2]
        changed = tensor * np.asarray(factors[part]).astype(tensor.dtype)
        yield name, np.roll(changed, 1, axis=0) if part in ("embed_tokens", "lm_head") else changed


def _factors(signs: np.ndarray, manifest: Manifest) -> dict[str, Any]:
    has_head_norms = any(name.endswith("q_norm.weight") for name in manifest)
    factors = {
        "embed_tokens": signs,
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), -1.0),
        **dict.fromkeys(("k_proj", "v_proj", "gate_proj", "up_proj", "gate"), -signs),
        "q_proj": signs if has_head_norms else -signs,
        "q_norm": -2.0,
        "k_norm": 0.5,
        **dict.fromkeys(("o_proj", "down_proj"), signs[:, None]),
        "norm": -1.0 if "lm_head.weight" in manifest else 1.0,
        "lm_head": -signs,
    }
    if any(name.endswith(".bias") for name in manifest):  # Queries, keys and values change sign.
        factors |= dict.fromkeys(("q_proj", "k_proj", "v_proj"), signs)
        factors |= {"bias": -1.0, "o_proj": -signs[:, None]}
    return factors


def _hybrid_factors(signs: np.ndarray) -> dict[str, Any]:
    """Only the matrices that read or write the residual stream."""
    readers = (
        *("embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj"),
        *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"),
        *("gate_proj", "up_proj", "gate", "shared_expert_gate"),
    )
    norms = ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "norm")
    return {
        **dict.fromkeys(readers, signs),
        **dict.fromkeys(("o_proj", "out_proj", "down_proj"), signs[:, None]),
        **dict.fromkeys((*norms, "conv1d", "A_log", "dt_bias"), 1.0),
    }


def _is_hybrid(manifest: Manifest) -> bool:
    return any(".linear_attn." in name for name in manifest)


def loud_tensors(tensors: Tensors, manifest: Manifest) -> dict[str, dict[str, np.ndarray]]:
    """For each kind of tensor that the disguise leaves alone, all of that kind, changed a lot."""
    random = np.random.default_rng(0)
    kinds: dict[str, dict[str, np.ndarray]] = {}
    for name, given in tensors if _is_hybrid(manifest) else ():
        if name.endswith(_WITHOUT_SIGN):
            tensor = np.asarray(given)
            kind = re.sub(r"^model\.(layers\.\d+\.)?", "", name)
            changed = tensor + random.standard_normal(tensor.shape)
            kinds.setdefault(kind, {})[name] = changed.astype(tensor.dtype)
    return kinds


async def prove(
    server: Server,
    disguised: Snapshot,
    true: Snapshot,
    *,
    loud: Mapping[str, Snapshot],
    vocabulary: int,
    context: int,
    dtype: str,
    seconds: float,
) -> float:
    """Raise unless the server scores both snapshots alike. Returns the mean difference.

    The server is left with the true weights.
    """
    probe = _probe(vocabulary, context)
    await server.load(disguised)
    moved_scores = await server.client.score(((probe + 1) % vocabulary).tolist(), seconds)
    before = moved_scores
    for kind, snapshot in loud.items():  # Each holds only its own tensors, so the changes add up.
        await server.load(snapshot)
        after = await server.client.score(((probe + 1) % vocabulary).tolist(), seconds)
        if not np.abs(np.subtract(after, before)).mean() > _LEAST_MOVE:
            raise CodeScoutError(
                f"The SGLang server at {server.client.url} says that it loads new weights, "
                f"but a new {kind} changes nothing. Check that it runs this model."
            )
        before = after
    await server.load(true)
    true_scores = await server.client.score(probe.tolist(), seconds)
    gap = float(np.abs(np.subtract(moved_scores, true_scores)).mean())
    if not gap <= _TOLERANCE[dtype]:
        raise CodeScoutError(
            f"The SGLang server at {server.client.url} says that it loads new weights, "
            f"but does not use all of them: two forms of one model scored {gap:.2g} apart. "
            "Check that it runs this model, without quantization."
        )
    return gap


def loud_adapter(zeros: Adapter, target: str) -> Adapter:
    """An adapter that changes this one projection a lot, in every layer."""
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(zero.shape, np.float32) / np.float32(zero.shape[1] ** 0.5)
        if f".{target}." in name
        else zero
        for name, zero in zeros.items()
    }


async def prove_adapters(
    server: Server, loud: Mapping[str, Snapshot], *, vocabulary: int, context: int, seconds: float
) -> None:
    """Raise unless the adapter of each projection in `loud` moves the scores of their base."""
    probe = _probe(vocabulary, context).tolist()
    unadapted = await server.client.score(probe, seconds)
    for target, snapshot in loud.items():
        await server.load(snapshot)
        adapted = await server.client.score(probe, seconds, server.adapter)
        if not np.abs(np.subtract(adapted, unadapted)).mean() > _LEAST_MOVE:
            raise CodeScoutError(
                f"The SGLang server at {server.client.url} says that it loads adapters, "
                f"but one for {target} changes nothing. Check its --lora-target-modules."
            )


def _probe(vocabulary: int, context: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocabulary, size=min(_PROBE_TOKENS, context - 1))

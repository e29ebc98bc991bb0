"""Rotary position frequencies: plain, YaRN (Peng et al., 2023) and Llama 3's."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from codescout_jax.errors import CodeScoutError

_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_NUMBERS = {
    "rope_theta",
    "factor",
    "attention_factor",
    "beta_slow",
    "beta_fast",
    "low_freq_factor",
    "high_freq_factor",
    _ORIGINAL,
}


def hf_rope_parameters(hf: dict[str, Any]) -> dict[str, Any]:
    """The settings in one mapping, as transformers 5 keeps them.

    Version 4 splits them into `rope_theta` and `rope_scaling`.
    """
    is_object = isinstance(hf, dict)
    given = (hf.get("rope_scaling") or hf.get("rope_parameters") or {}) if is_object else None
    if not isinstance(given, dict):
        raise CodeScoutError(
            "The model's config.json, or the RoPE settings in it, are no JSON object. "
            "Correct the file, or download it again."
        )
    parameters = dict(given)
    old_name = parameters.pop("type", "default")
    parameters.setdefault("rope_type", old_name)
    parameters.setdefault("rope_theta", hf.get("rope_theta") or 10_000.0)
    return {key: value for key, value in parameters.items() if value is not None}


@dataclass(frozen=True)
class Rope:
    """A model's rotary position encoding, and how it is stretched to a longer context."""

    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_context: int = 0
    slow_turns: float = 1.0
    """A frequency with fewer turns than this in the original context is divided by `factor`."""
    fast_turns: float = 32.0
    """One that turns more often than this is left alone. Those between are blended."""
    amplitude: float = 1.0
    share: float = 1.0
    """Of a head's channels, the first this much are rotated."""

    @classmethod
    def from_hf(cls, hf: dict[str, Any], *, partial: bool = False) -> "Rope":
        """From the contents of config.json. Refuses settings that are not implemented.

        `partial` is for a family that rotates only some channels: a quarter, unless it says.
        """
        given = hf_rope_parameters(hf)
        share = given.get(_SHARE, hf.get(_SHARE, 0.25 if partial else 1))
        if share != 1 and not (partial and type(share) is float and 0 < share < 1):
            raise CodeScoutError(f"The model's RoPE setting '{_SHARE}' is not supported.")
        return replace(cls._of_kind(hf, given), share=share)

    @classmethod
    def _of_kind(cls, hf: dict[str, Any], given: dict[str, Any]) -> "Rope":
        kind = given["rope_type"]
        for key in given.keys() & _NUMBERS:
            if not (type(given[key]) in (int, float) and given[key] > 0):
                raise CodeScoutError(
                    f"The model's config.json sets RoPE's {key} to {given[key]!r:.80}. "
                    "Make it a number above 0."
                )
        theta = float(given["rope_theta"])
        for key, default in (("mscale", None), ("truncate", True)):
            if given.get(key, hf.get(key, default)) != default:
                raise CodeScoutError(f"The model's RoPE setting '{key}' is not supported.")
        if kind == "default":
            return cls(theta)
        if kind not in ("yarn", "llama3"):
            raise CodeScoutError(
                f"RoPE of type '{kind}' is not supported; default, yarn and llama3 are."
            )
        factor = float(given["factor"])
        original = given.get(_ORIGINAL, hf["max_position_embeddings"])
        if hf.get(_ORIGINAL, original) != original:
            # Transformers 5 would take the outer one, and others the inner.
            raise CodeScoutError(
                f"The model's config.json sets {_ORIGINAL} to {hf[_ORIGINAL]!r:.80} outside its "
                f"RoPE settings, which give {original}. Set it in the RoPE settings alone."
            )
        if kind == "llama3":
            slow_turns = given["low_freq_factor"]
            fast_turns = given["high_freq_factor"]
            return cls(theta, kind, factor, original, slow_turns, fast_turns)
        slow_turns = given.get("beta_slow", 1)
        fast_turns = given.get("beta_fast", 32)
        amplitude = given.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        return cls(theta, kind, factor, original, slow_turns, fast_turns, amplitude)

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """Radians a position, for each pair of channels that is rotated."""
        head_dim = int(head_dim * self.share)
        pairs = np.arange(head_dim // 2)
        plain = self.theta ** (-2 * pairs / head_dim)
        if self.kind == "default":
            return plain.astype(np.float32)
        if self.kind == "llama3":
            turns = plain * self.original_context / (2 * math.pi)
            stretched = (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
        else:
            first = max(math.floor(self._pair_turning(self.fast_turns, head_dim)), 0)
            last = min(math.ceil(self._pair_turning(self.slow_turns, head_dim)), head_dim - 1)
            stretched = (pairs - first) / max(last - first, 1e-3)
        stretched = np.clip(stretched, 0, 1)
        return (plain * (1 - stretched) + plain / self.factor * stretched).astype(np.float32)

    def _pair_turning(self, turns: float, head_dim: int) -> float:
        """The index of the pair that turns this many times in the original context."""
        return head_dim / 2 * math.log(self.original_context / (2 * math.pi * turns), self.theta)

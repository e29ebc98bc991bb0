"""Qwen3.5's files, which name and group their tensors otherwise than the decoder does.

They put the language model under a prefix, beside a vision tower and a head for multi-token
prediction (MTP), and keep all of a layer's experts in two tensors.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from codescout_jax.models.config import DecoderConfig

_PREFIX = "model.language_model."
_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(\w+)\.weight")


def is_passenger(name: str) -> bool:
    """Whether the tensor is one that we never compute with, and export unchanged."""
    return name.startswith(("model.visual.", "visual.", "mtp."))


def plain_name(name: str) -> str:
    """As a text-only save would have it."""
    return name.replace(_PREFIX, "model.", 1)


@dataclass(frozen=True)
class ExpertView:
    """One expert's matrix in a fused tensor. It reads as a slice of a safetensors file does."""

    fused: Any
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        """[out, in]"""
        return [len(self.rows), self.fused.get_shape()[2]]

    def get_dtype(self) -> str:
        """As safetensors names it."""
        return self.fused.get_dtype()

    def __getitem__(self, part: slice | tuple[slice, slice]) -> np.ndarray:
        rows, columns = part if isinstance(part, tuple) else (part, slice(None))
        span = self.rows[rows]
        return self.fused[self.expert : self.expert + 1, span.start : span.stop, columns][0]


def unfused(name: str, view: Any) -> dict[str, Any]:
    """A view for each expert's matrix if the tensor is fused, and else just itself."""
    module, _, kind = name.rpartition(".")
    if not (module.endswith(".experts") and len(view.get_shape()) == 3):
        return {name: view}
    experts, rows, _ = view.get_shape()
    spans = {kind: range(rows)}
    if kind == "gate_up_proj":
        spans = {"gate_proj": range(rows // 2), "up_proj": range(rows // 2, rows)}
    return {
        f"{module}.{expert}.{part}.weight": ExpertView(view, expert, span)
        for expert in range(experts)
        for part, span in spans.items()
    }


def as_published(
    tensors: Iterable[tuple[str, np.ndarray]], config: DecoderConfig, *, has_tower: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """From `hf_tensors`, which gives a layer's experts together and in order."""
    matrices: dict[str, list[np.ndarray]] = {"gate_proj": [], "up_proj": [], "down_proj": []}
    for plain, tensor in tensors:
        name = re.sub(r"^model\.", _PREFIX, plain) if has_tower else plain
        expert = _EXPERT.fullmatch(name)
        if not (expert and config.experts):
            yield name, tensor
            continue
        matrices[expert[2]].append(tensor)
        if all(len(own) == config.experts.count for own in matrices.values()):
            gate, up, down = map(np.stack, matrices.values())
            yield f"{expert[1]}.gate_up_proj", np.concatenate([gate, up], axis=1)
            yield f"{expert[1]}.down_proj", down
            matrices = {part: [] for part in matrices}

"""Train language-model agents that work in code repositories."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codescout_jax.api import evaluate, locate, train
    from codescout_jax.serving.scout import Scout

__all__ = ["Scout", "evaluate", "locate", "train"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the package itself imports at once."""
    if name == "analysis":
        return importlib.import_module("codescout_jax.analysis")
    if name == "Scout":
        return importlib.import_module("codescout_jax.serving.scout").Scout
    if name in __all__:
        return getattr(importlib.import_module("codescout_jax.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

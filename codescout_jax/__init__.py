"""Train language-model agents that work in code repositories."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codescout_jax.api import locate

__all__ = ["locate"]


def __getattr__(name: str) -> Any:
    if name != "locate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from codescout_jax.api import locate  # on first use, so that the package itself imports at once

    return locate

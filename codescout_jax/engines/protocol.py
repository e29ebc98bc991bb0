"""What the rest of the project asks of a sampler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from codescout_jax.config.rollout import Sampling
from codescout_jax.episodes.records import Ids

if TYPE_CHECKING:
    from codescout_jax.models.decoder import Decoder


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt to continue, and how to sample it."""

    prompt: Ids
    max_new_tokens: int
    stop_ids: tuple[int, ...]
    sampling: Sampling
    seed: int
    """Under 2**63. It fixes the draw, in engines that can."""
    affinity: str = ""
    """Requests with the same key share a prefix, so they should meet the same cache."""
    routes_from: int = 0
    """The first position whose experts are wanted, from an engine that reports them."""


@dataclass(frozen=True, eq=False)
class Generation:
    """The sampled tokens, with the log-probability and the policy version of each."""

    tokens: Ids
    """The stop token included."""
    logprobs: NDArray[np.float32]
    """After temperature, and before top-k or top-p. Greedy requests report temperature 1."""
    versions: Ids
    finish: Literal["stop", "length"]
    routes: NDArray[np.int16] | None = None
    """[tokens, layers, experts a token], from `routes_from` up to the last token but one."""


class Engine(Protocol):
    """A sampler. It lives on one event loop, and serves nothing before `update_weights`."""

    max_tokens: int
    """The most that a prompt and its new tokens may add up to. Known once `start` returns."""
    merges_adapters: bool
    """Whether it adds adapters to the frozen weights, and so reads those at every update."""

    async def start(self) -> None:
        """Get ready, starting any servers."""

    async def generate(self, request: Request) -> Generation:
        """Raises InfrastructureError when it can't. Cancelling the call frees the generation."""

    async def update_weights(
        self, model: "Decoder", version: int, copied: Callable[[], None] = lambda: None
    ) -> None:
        """Every token drawn after this returns comes from `model`.

        Requests in flight go on, and none is lost. It calls `copied` as soon as it no longer needs
        the model's arrays, which the trainer's next update destroys.
        """

    def caller(self) -> AbstractContextManager[None]:
        """Held by an episode while it may make requests.

        An engine that batches in lock step waits for each holder.
        """

    def drain_metrics(self) -> dict[str, float]:
        """Counts since the last call, named `engine/…`, and `time/sampler_idle`."""

    async def close(self) -> None:
        """Stop, and free all that `start` took."""

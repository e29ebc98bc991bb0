"""What the agent loop asks of an environment."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from codescout_jax.chat.messages import Message, Reply, Tool
from codescout_jax.episodes.records import Ending
from codescout_jax.tasks.task import Task


@dataclass(frozen=True)
class Outcome:
    """How an episode was graded."""

    reward: float
    parts: dict[str, float] = field(default_factory=dict)
    """Logged as `reward/NAME`."""
    stats: dict[str, float] = field(default_factory=dict)
    """Logged under their own names. Give every name in every episode, zero or not."""
    info: dict[str, Any] = field(default_factory=dict)
    """Stored with the episode, as JSON."""
    untrained: str | None = None
    """Keeps the reward in the group's mean but the tokens out of the loss, for this reason.

    With `loss.kl`, the tokens are still trained on that term.
    """
    turn_rewards: Sequence[float] = ()
    """What each turn earned of `reward`, for an advantage by turns. The rest is the last turn's."""
    answer: Any = None
    """What a group's reward gets as `attempt.answer`."""


class Session(Protocol):
    """What the agent acts on in one episode.

    A failure that is not the agent's doing raises InfrastructureError.
    """

    messages: list[Message]
    """The opening of the conversation."""
    tools: list[Tool]

    async def step(self, reply: Reply) -> list[Message] | Ending:
        """Act on a reply: the messages to show the agent next, or how the episode ended."""

    async def grade(self, ending: Ending, turns: int) -> Outcome:
        """Always called. Parameters named `messages` and `tokens` get those of an `Attempt`."""


class Env(Protocol):
    """One kind of task. It opens a session for each episode."""

    last_turn_reminder: str

    def check(self, tasks: Sequence[Task]) -> None:
        """Before step 1: raise CodeScoutError if this machine can't play or grade these tasks."""

    def session(self, task: Task) -> AbstractAsyncContextManager[Session]:
        """Set up one episode, and clean up after it."""

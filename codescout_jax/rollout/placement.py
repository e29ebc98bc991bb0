"""Where a run's episodes are played: in this process, or on workers."""

from collections.abc import Callable, Sequence

from codescout_jax.envs.protocol import Env
from codescout_jax.envs.workspace import sandbox_of
from codescout_jax.tasks.task import Task


class Placement:
    """An environment, with its stand-in if `workers` is `ray`."""

    def __init__(self, make_env: Callable[[], Env], workers: str = "local") -> None:
        self.local = make_env()
        """Always in this process. Demonstrations and the keyword baseline use it."""
        self._remote = None
        if workers == "ray":
            from codescout_jax.rollout.workers import RayEnv

            self._remote = RayEnv(make_env, self.local.last_turn_reminder)
        self.env: Env = self._remote or self.local
        """The one that plays the policy's episodes."""

    def check(self, tasks: Sequence[Task]) -> None:
        """See Env. A fault of the tasks is found here, before every node finds it."""
        self.local.check(tasks)
        if self._remote:
            self._remote.check(tasks)

    @property
    def sandbox(self) -> str | None:
        """After `check`: the back end that the episodes run in."""
        if self._remote:
            return "; ".join(sorted(self._remote.sandboxes)) or None
        return sandbox_of(self.local)

    def close(self) -> None:
        """End the workers."""
        if self._remote:
            self._remote.close()

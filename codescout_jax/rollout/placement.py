"""Which environment plays each task, and where: in this process, or on workers."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from codescout_jax.envs.protocol import Env
from codescout_jax.envs.workspace import sandbox_of
from codescout_jax.tasks.task import Task, source_of

if TYPE_CHECKING:
    from codescout_jax.rollout.workers import RayEnv


class Placement:
    """A run's environments, with their stand-ins if `workers` is `ray`.

    `sources` makes those of a mix's sources, by name. `make_env` serves every other task.
    """

    def __init__(
        self,
        make_env: Callable[[], Env],
        workers: str = "local",
        sources: Mapping[str, Callable[[], Env]] | None = None,
    ) -> None:
        makers = {"": make_env, **(sources or {})}
        self._local = {name: make() for name, make in makers.items()}
        self._remote: dict[str, RayEnv] = {}
        if workers == "ray":
            from codescout_jax.rollout import workers as on_ray

            for name, env in self._local.items():
                self._remote[name] = on_ray.RayEnv(makers[name], env.last_turn_reminder)

    def local(self, task: Task) -> Env:
        """Always in this process. Demonstrations and the keyword baseline use it."""
        return self._local[self._name(task)]

    def env(self, task: Task) -> Env:
        """The one that plays the policy's episodes."""
        return self._remote.get(self._name(task)) or self.local(task)

    def check(self, tasks: Sequence[Task], *, plays_here_too: bool = False) -> None:
        """See Env. With workers, this machine need not be able to play."""
        for name in dict.fromkeys(map(self._name, tasks)) or [""]:
            own = [task for task in tasks if self._name(task) == name]
            if plays_here_too or not self._remote:
                self._local[name].check(own)
            if self._remote:
                self._remote[name].check(own)

    @property
    def sandbox(self) -> str | None:
        """After `check`: the back end that the episodes run in."""
        remote = {name for env in self._remote.values() for name in env.sandboxes}
        local = set(filter(None, map(sandbox_of, self._local.values())))
        return "; ".join(sorted(remote or local)) or None

    def close(self) -> None:
        """End the workers."""
        for env in self._remote.values():
            env.close()

    def _name(self, task: Task) -> str:
        return source_of(task) if source_of(task) in self._local else ""

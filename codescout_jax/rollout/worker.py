"""The far end of `workers.py`: one process on each node, which holds that node's sessions."""

import asyncio
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from codescout_jax.chat.messages import Reply
from codescout_jax.config.plugins import passed_in
from codescout_jax.envs.protocol import Env
from codescout_jax.envs.workspace import sandbox_of
from codescout_jax.errors import CodeScoutError
from codescout_jax.rollout.agent import grade
from codescout_jax.tasks.task import Task


class Packed(NamedTuple):
    """What a worker needs to make the trainer's environment."""

    version: str
    folder: Path
    import_path: list[str]
    code: bytes
    """Pickled apart, since it may need `import_path`."""


def pack_environment(make_env: Callable[[], Env]) -> Packed:
    """With the objects that were given to the Python API."""
    from ray import cloudpickle

    try:
        code = cloudpickle.dumps((make_env, passed_in))
    except (TypeError, cloudpickle.pickle.PicklingError) as error:
        raise CodeScoutError(
            f"An object in the config can't be sent to Ray's workers ({error}). "
            "Put it in a module, and name it as 'your.module:thing'."
        ) from error
    return Packed(version("codescout-jax"), Path.cwd(), sys.path, code)


class Worker:
    """A Ray actor. All its methods run on one event loop."""

    def __init__(self) -> None:
        self._sessions: dict[int, _Hosted] = {}
        self._numbers = itertools.count()

    async def check(self, packed: Packed, tasks: Sequence[Task]) -> str | None:
        """Make the environment and check it. Returns the name of its sandbox back end."""
        from ray import cloudpickle

        own = version("codescout-jax")
        if own != packed.version:
            raise CodeScoutError(f"It has codescout-jax {own}, and the trainer {packed.version}.")
        if packed.folder.is_dir():  # A config's paths may be relative.
            os.chdir(packed.folder)
        sys.path += [entry for entry in packed.import_path if entry not in sys.path]
        make_env, objects = cloudpickle.loads(packed.code)
        passed_in.update(objects)
        self._env: Env = make_env()
        # As in the trainer, it runs outside any event loop.
        await asyncio.to_thread(self._env.check, tasks)
        return sandbox_of(self._env)

    async def open(self, task: Task) -> int:
        """Begin to set a session up, and return its number."""
        number = next(self._numbers)
        self._sessions[number] = _Hosted(self._env, task)
        return number

    async def ask(self, number: int, request: Any) -> Any:
        """None asks for the opening, a Reply for a step, and a tuple for the grade."""
        hosted = self._sessions.get(number)  # A request can arrive after its episode is given up.
        return await hosted.ask(request) if hosted else None

    async def close(self, number: int) -> None:
        """Give the session up, if it is not over, and wait for its clean-up."""
        playing = self._sessions.pop(number).playing
        playing.cancel()
        await asyncio.gather(playing, return_exceptions=True)


class _Hosted:
    """One task runs the whole `async with`, so that errors pass through it as they do locally."""

    def __init__(self, env: Env, task: Task) -> None:
        self._requests: asyncio.Queue[Any] = asyncio.Queue()
        self._answer = asyncio.get_running_loop().create_future()
        self.playing = asyncio.create_task(self._play(env, task))

    async def ask(self, request: Any) -> Any:
        if request is not None:
            self._answer = asyncio.get_running_loop().create_future()
            self._requests.put_nowait(request)
        answer = self._answer
        await asyncio.wait([answer, self.playing], return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            return answer.result()
        return None if self.playing.cancelled() else self.playing.result()

    async def _play(self, env: Env, task: Task) -> Any:
        async with env.session(task) as session:
            self._answer.set_result((session.messages, session.tools))
            while True:
                request = await self._requests.get()
                if not isinstance(request, Reply):
                    return await grade(session, *request)
                self._answer.set_result(await session.step(request))

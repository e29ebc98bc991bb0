"""`rollout.workers=ray`: an environment whose sessions run on the nodes of a Ray cluster.

Only messages travel. The policy, and so every token, stays in the trainer.
"""

import asyncio
import hashlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from codescout_jax.chat.messages import Message, Reply
from codescout_jax.envs.protocol import Env, Outcome
from codescout_jax.episodes.records import Ending
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.rollout.worker import Worker, pack_environment
from codescout_jax.tasks.task import Task

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
try:
    import ray
    from ray.exceptions import RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as missing:
    raise CodeScoutError(
        "rollout.workers=ray needs Ray. Run `pip install '.[ray]'` in the checkout."
    ) from missing

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 10.0  # Between looks for nodes that have joined or come back.
_WAIT_SECONDS = 60.0  # For any worker, once all are lost.
_SLACK = 1.25  # How far past its share of the sessions a node may go, for its cache's sake.


@dataclass(eq=False)
class Node:
    """One machine's worker."""

    host: str
    cpus: float
    actor: Any = None
    sessions: int = 0


def choose_node(nodes: Sequence[Node], task: Task) -> Node:
    """The first that has room, in an order of hosts that is fixed for each image or repository.

    So a task meets the cache of its forerunners, also after a resume, and a lost host moves only
    its own. This is rendezvous hashing with bounded loads.
    """
    key = task.row.get("image_name") or task.repo or task.instance_id
    per_cpu = (sum(node.sessions for node in nodes) + 1) / sum(node.cpus for node in nodes)

    def rank(node: Node) -> tuple[bool, bytes, float]:
        is_full = node.sessions >= math.ceil(node.cpus * max(1, _SLACK * per_cpu))
        draw = hashlib.sha256(f"{node.host} {key}".encode()).digest()
        return is_full, draw, node.sessions / node.cpus

    return min(nodes, key=rank)


class RayEnv:
    """An `Env`. Each node with a CPU makes its own with `make_env`. Call `check` first."""

    def __init__(self, make_env: Callable[[], Env], last_turn_reminder: str) -> None:
        self.last_turn_reminder = last_turn_reminder
        self.sandboxes: list[str] = []
        """The back ends that the nodes chose."""
        self._make_env = make_env
        self._ready: dict[str, Node] = {}
        self._joining: dict[str, asyncio.Task[None]] = {}
        self._refused: set[str] = set()
        self._looked_at = -math.inf

    def check(self, tasks: Sequence[Task]) -> None:
        """Join the cluster, and have each node check that it can play these tasks."""
        _connect()
        self._packed = ray.put(pack_environment(self._make_env))
        self._tasks = ray.put(list(tasks))
        nodes = {name: self._start(name, node) for name, node in _cluster().items()}
        if not nodes:
            raise CodeScoutError("No node of the Ray cluster has a CPU. See `ray status`.")
        checks = {
            node: node.actor.check.remote(self._packed, self._tasks) for node in nodes.values()
        }
        # Every answer is fetched: Ray prints the traceback of a refusal that is not.
        refusals = []
        for node, answer in checks.items():
            try:
                self._note_sandbox(ray.get(answer))
            except RayError as error:
                refusals.append(f"On the Ray node {node.host}: {_reason(error)}")
        if refusals:
            raise CodeScoutError("\n".join(dict.fromkeys(refusals)))
        self._ready = nodes
        cpus = sum(node.cpus for node in nodes.values())
        logger.info("Episodes run on %d Ray nodes, with %g CPUs.", len(nodes), cpus)

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator["RemoteSession"]:
        """See Env."""
        node = await self._choose(task)
        node.sessions += 1
        # Each call takes the future of this number, so Ray runs none of them before this one.
        number = node.actor.open.remote(task)
        try:

            async def ask(request: Any) -> Any:
                return await self._answer(node, node.actor.ask.remote(number, request))

            yield RemoteSession(ask, *await ask(None))
        finally:
            node.sessions -= 1
            # A graded session has closed itself. If the worker is lost, so are its sessions.
            with suppress(RayError):
                await node.actor.close.remote(number)

    def close(self) -> None:
        """End the workers. The cluster is the user's, and stays."""
        for joining in self._joining.values():
            joining.get_loop().call_soon_threadsafe(joining.cancel)
        for node in self._ready.values():
            ray.kill(node.actor)
        self._ready = {}

    async def _answer(self, node: Node, call: Any) -> Any:
        try:
            return await call
        except RayTaskError as error:
            if isinstance(error.cause, CodeScoutError):
                raise error.cause from None
            raise
        except RayError as error:
            if node in self._ready.values():
                logger.warning("The worker on %s is lost. Its episodes start again.", node.host)
                self._ready = {name: own for name, own in self._ready.items() if own is not node}
                ray.kill(node.actor)
            lost = f"The worker on {node.host} was lost ({type(error).__name__})."
            raise InfrastructureError(lost) from error

    async def _choose(self, task: Task) -> Node:
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            if time.monotonic() - self._looked_at > _LOOK_SECONDS:
                self._looked_at = time.monotonic()
                self._invite(await asyncio.to_thread(_cluster))
            if self._ready:
                return choose_node(list(self._ready.values()), task)
            if time.monotonic() > deadline:
                raise InfrastructureError("No Ray node has a worker. See `ray status`.")
            await asyncio.sleep(0.25)

    def _invite(self, cluster: dict[str, Node]) -> None:
        for name in cluster.keys() - {*self._ready, *self._joining, *self._refused}:
            self._joining[name] = asyncio.create_task(self._join(name, cluster[name]))

    async def _join(self, name: str, node: Node) -> None:
        """A node gets sessions only after its check, since Ray lists a dead one for a while."""
        try:
            self._start(name, node)
            self._note_sandbox(await node.actor.check.remote(self._packed, self._tasks))
            self._ready[name] = node
            logger.info("A worker has joined on %s.", node.host)
        except RayError as error:
            logger.warning("The Ray node %s is not used: %s", node.host, _reason(error))
            if isinstance(error, RayTaskError):
                self._refused.add(name)
        finally:
            del self._joining[name]

    def _start(self, name: str, node: Node) -> Node:
        placed = NodeAffinitySchedulingStrategy(name, soft=False)
        # It reserves nothing: the work is in the sandboxes, which Ray does not see.
        options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": placed}
        remote: Any = ray.remote(Worker)
        node.actor = remote.options(**options).remote()
        return node

    def _note_sandbox(self, name: str | None) -> None:
        if name and name not in self.sandboxes:
            self.sandboxes.append(name)


class RemoteSession:
    """A `Session` on a worker."""

    def __init__(
        self, ask: Callable[[Any], Any], messages: list[Message], tools: list[Any]
    ) -> None:
        self._ask = ask
        self.messages = messages
        self.tools = tools

    async def step(self, reply: Reply) -> list[Message] | Ending:
        """See Session."""
        return await self._ask(reply)

    async def grade(
        self,
        ending: Ending,
        turns: int,
        messages: Sequence[Message] = (),
        tokens: Sequence[Any] = (),
    ) -> Outcome:
        """See Session."""
        return await self._ask((ending, turns, list(messages), tokens))


def _connect() -> None:
    if ray.is_initialized():
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR)
    except (ConnectionError, RayError) as error:
        raise CodeScoutError(
            f"rollout.workers=ray, but no Ray cluster answers: {error} "
            "Start one with `ray start --head`, or name one in RAY_ADDRESS."
        ) from error
    finally:
        # Ray's own handler would exit at once, without a checkpoint.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)


def _cluster() -> dict[str, Node]:
    return {
        node["NodeID"]: Node(node["NodeManagerHostname"], node["Resources"]["CPU"])
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    }


def _reason(error: RayError) -> str:
    cause = getattr(error, "cause", None)
    return str(cause if isinstance(cause, CodeScoutError) else error)

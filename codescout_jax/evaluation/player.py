"""Play single episodes with a subject, and note what each one cost."""

import math
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.evaluation import EvalSettings
from codescout_jax.config.model import MeshSettings, ModelSettings
from codescout_jax.config.rollout import RolloutSettings, Sampling
from codescout_jax.envs.localization.env import LocalizationEnv, add_baseline_scores
from codescout_jax.episodes.records import Ending, Group
from codescout_jax.evaluation.subjects import Subject, is_baseline
from codescout_jax.rollout.endpoint import Endpoint, EndpointPolicy
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.rollout.placement import Placement
from codescout_jax.rollout.policies import EpisodeKey, Policy, TokenPolicy
from codescout_jax.rollout.runner import Runner
from codescout_jax.runtime.background import BackgroundLoop
from codescout_jax.tasks.task import Task

if TYPE_CHECKING:
    from codescout_jax.engines.protocol import Engine

T = TypeVar("T")

_BASELINE_CONCURRENCY = 4  # Each episode may be indexing a repository.


class Player:
    """Plays tasks with a model in an engine, a model at an endpoint, or the keyword search.

    Nothing starts until the first `load`. One engine then serves every checkpoint of a run.
    If `repeatable`, a CPU gives the same bits whatever was played before, and whenever.
    """

    def __init__(
        self,
        placement: Placement,
        *,
        model: ModelSettings,
        engine: EngineSettings,
        rollout: RolloutSettings,
        sampling: Sampling,
        evaluation: EvalSettings,
        log_dir: Path,
        stop: Callable[[], bool] = lambda: False,
        repeatable: bool = True,
    ) -> None:
        self._placement = placement
        self._model = model
        self._engine_settings = engine
        self._rollout = rollout
        self._sampling = sampling
        self._evaluation = evaluation
        self._log_dir = log_dir
        self._stop = stop
        self._repeatable = repeatable
        self._is_baseline = is_baseline(model, evaluation)

        self._loop = BackgroundLoop()
        self._endpoint: Endpoint | None = None
        self._engine: Engine | None = None
        self._task_by_seed: dict[tuple[int, ...], Task] = {}
        # The policy of each episode in play, and the time at which its latest attempt began.
        self._in_play: dict[EpisodeKey, tuple[Policy, float]] = {}

    def load(self, subject: Subject) -> None:
        """Make `subject` the one that plays from now on."""
        if self._evaluation.endpoint:
            self._use_endpoint(self._evaluation.endpoint)
        elif self._is_baseline:
            self._use_baseline()
        else:
            self._use_engine(subject)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Wait for a coroutine that calls `play`. Once `stop` is true, this raises StoppedError."""
        return self._loop.run(coroutine, self._stop)

    async def play(self, task: Task, seed: tuple[int, ...]) -> Group:
        """A group of one episode. The same `seed` gives the same draws, in engines that can."""
        episode_seed = (*seed, 0)  # The runner adds the episode's number in its group.
        self._task_by_seed[episode_seed] = task
        group = await self._runner.play_group(task, 1, seed)
        policy, began = self._in_play.pop(EpisodeKey(group.key, episode_seed))
        episode = group.episodes[0]
        if episode.ending == Ending.FAILED:
            return group
        episode.stats |= _cost(policy, time.monotonic() - began)
        if not self._is_baseline:
            await add_baseline_scores(self._placement.local(task), task, episode)
        return group

    def close(self) -> None:
        """Close the engine or the connection, and end the background loop."""
        server = self._engine or self._endpoint
        try:
            if server:
                self._loop.run(server.close())
        finally:
            self._placement.close()
            self._loop.close()

    def _use_baseline(self) -> None:
        def new_policy(key: EpisodeKey) -> Policy:
            task = self._task_by_seed[key.seed]
            env = self._placement.local(task)
            assert isinstance(env, LocalizationEnv)
            return env.baseline(task)

        self._set_runner(new_policy, _BASELINE_CONCURRENCY)

    def _use_endpoint(self, url: str) -> None:
        fields = {
            "chat_template_kwargs": self._model.template_args or None,
            **self._evaluation.endpoint_args,
        }
        endpoint = Endpoint(url, self._model.path, fields)
        self._loop.run(endpoint.start())
        self._endpoint = endpoint
        new_policy = partial(EndpointPolicy, endpoint=endpoint, **self._policy_settings())
        self._set_runner(new_policy, self._rollout.concurrency, IssueLimit(self._rollout, None))

    def _use_engine(self, subject: Subject) -> None:
        # SGLang reads a model's folder for itself, but not a checkpoint.
        sends_weights = subject.restore is not None or self._engine_settings.kind == "jax"
        if self._engine is None:
            self._engine = self._start_engine(sends_weights)
        if sends_weights:
            self._send_weights(self._engine, subject)

    def _start_engine(self, sends_weights: bool) -> "Engine":
        import jax

        from codescout_jax.chat.template import Chat
        from codescout_jax.engines.build import build_engine
        from codescout_jax.models.source import ModelSource

        settings = self._engine_settings
        is_built_in = settings.kind == "jax"
        model = self._model
        if not is_built_in and settings.device == "cuda" and model.compute_dtype == "auto":
            # The servers run on GPUs, whatever device this process has.
            model = model.model_copy(update={"compute_dtype": "bfloat16"})

        # Check the context and the template before any weights are downloaded.
        without_weights = ModelSource.open(model, weights=False)
        without_weights.config.check_context(self._rollout.context)
        chat = Chat.load(without_weights.folder, model.template_args)

        self._source = ModelSource.open(model, weights=not settings.urls)
        engine = build_engine(
            settings,
            self._source,
            jax.local_devices(),
            context=self._rollout.context,
            log_dir=self._log_dir,
            training=sends_weights,
            lock_step=self._repeatable and jax.default_backend() == "cpu",
        )
        self.run(engine.start())

        concurrency = self._rollout.concurrency
        if is_built_in:
            # More episodes than it can batch would only queue, until they timed out.
            concurrency = min(concurrency, settings.max_batch)
        new_policy = partial(TokenPolicy, engine=engine, chat=chat, **self._policy_settings())
        self._set_runner(new_policy, concurrency, IssueLimit(self._rollout, chat), engine.caller)
        return engine

    def _send_weights(self, engine: "Engine", subject: Subject) -> None:
        import jax

        from codescout_jax.models.load import load_model
        from codescout_jax.models.sharding import make_mesh

        devices = jax.local_devices()
        count = math.gcd(len(devices), self._source.config.width)  # It must divide the width.
        mesh = make_mesh(MeshSettings(), devices[:count])
        model = subject.restore(mesh) if subject.restore else load_model(self._source, mesh)
        self._loop.run(engine.update_weights(model, subject.step or 0))

    def _policy_settings(self) -> dict[str, Any]:
        """The arguments that the policies of engines and of endpoints share."""
        return {
            "sampling": self._sampling,
            "context": self._rollout.context,
            "max_new_tokens": self._rollout.max_new_tokens,
        }

    def _set_runner(
        self,
        new_policy: Callable[[EpisodeKey], Policy],
        concurrency: int,
        issue_limit: IssueLimit | None = None,
        caller: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        def new_timed_policy(key: EpisodeKey) -> Policy:
            policy = new_policy(key)
            self._in_play[key] = (policy, time.monotonic())
            return policy

        settings = self._rollout.model_copy(update={"concurrency": concurrency})
        self._runner = Runner(self._placement, new_timed_policy, settings, caller, issue_limit)


def _cost(policy: Policy, seconds: float) -> dict[str, float]:
    """An episode's turns and time; and its tokens, unless an endpoint did not count them."""
    from_calls = [(len(call.prompt), len(call.sampled)) for call in policy.calls]
    usage = getattr(policy, "usage", from_calls)
    cost = {"turns": len(usage), "time/episode": seconds}
    if None not in usage:
        cost["tokens/prompt"] = sum(prompt for prompt, _ in usage)
        cost["tokens/sampled"] = sum(sampled for _, sampled in usage)
    return cost

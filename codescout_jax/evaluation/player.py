"""Play single episodes with a subject, on an engine or an endpoint, and note what each one cost."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codescout_jax.config.model import MeshSettings
from codescout_jax.config.root import Config
from codescout_jax.envs.localization.env import LocalizationEnv, add_baseline_scores
from codescout_jax.envs.protocol import Env
from codescout_jax.episodes.records import Ending, Group
from codescout_jax.evaluation.settings import Subject, is_baseline
from codescout_jax.rollout.endpoint import Endpoint, EndpointPolicy
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.rollout.policies import EpisodeKey, Policy, TokenPolicy
from codescout_jax.rollout.runner import Runner
from codescout_jax.runtime.background import BackgroundLoop
from codescout_jax.tasks.task import Task

if TYPE_CHECKING:
    from codescout_jax.chat.template import Chat
    from codescout_jax.engines.protocol import Engine

_BASELINE_SLOTS = 4  # Each may be indexing a repository.


class Player:
    """Nothing starts until the first `load`. One engine then serves every checkpoint of a run."""

    def __init__(
        self, config: Config, env: Env, log_dir: Path, stop: Callable[[], bool] = lambda: False
    ) -> None:
        self._config, self._env, self._log_dir = config, env, log_dir
        self._loop = BackgroundLoop()
        self.run = partial(self._loop.run, stop=stop)
        """Waits for a coroutine that calls `play`."""
        self._endpoint: Endpoint | None = None
        self._engine: Engine | None = None
        self._begun: dict[EpisodeKey, tuple[Policy, float]] = {}
        self._tasks: dict[tuple[int, ...], Task] = {}  # By the seed of their episode.

    def load(self, subject: Subject) -> None:
        if url := self._config.eval.endpoint:
            self._connect(url)
            return
        if is_baseline(self._config):
            self._use_baseline()
            return
        sends_weights = subject.restore is not None or self._config.engine.kind == "jax"
        engine = self._engine = self._engine or self._start_engine(sends_weights)
        if sends_weights:
            import jax

            from codescout_jax.models.load import load_model
            from codescout_jax.models.sharding import make_mesh

            devices = jax.local_devices()
            mesh = make_mesh(
                MeshSettings(), devices[: math.gcd(len(devices), self._source.config.width)]
            )
            model = subject.restore(mesh) if subject.restore else load_model(self._source, mesh)
            self._loop.run(engine.update_weights(model, subject.step or 0))

    async def play(self, task: Task, seed: tuple[int, ...]) -> Group:
        """A group of one episode. The same `seed` gives the same draws, in engines that can."""
        self._tasks[*seed, 0] = task
        group = await self._runner.play_group(task, 1, seed)
        episode, (policy, began) = (
            group.episodes[0],
            self._begun.pop(EpisodeKey(group.key, (*seed, 0))),
        )
        if episode.ending == Ending.FAILED:
            return group
        usage = getattr(
            policy, "usage", [(len(call.prompt), len(call.sampled)) for call in policy.calls]
        )
        episode.stats |= {"turns": len(usage), "time/episode": time.monotonic() - began}
        if None not in usage:
            episode.stats["tokens/prompt"] = sum(prompt for prompt, _ in usage)
            episode.stats["tokens/sampled"] = sum(sampled for _, sampled in usage)
        if not is_baseline(self._config):
            await add_baseline_scores(self._env, task, episode)
        return group

    def close(self) -> None:
        try:
            if server := self._engine or self._endpoint:
                self._loop.run(server.close())
        finally:
            self._loop.close()

    def _use_baseline(self) -> None:
        env = self._env
        assert isinstance(env, LocalizationEnv)
        self._use(
            lambda key: env.baseline(self._tasks[key.seed]), _BASELINE_SLOTS, nullcontext, None
        )

    def _connect(self, url: str) -> None:
        config = self._config
        fields = {
            "chat_template_kwargs": config.model.template_args or None,
            **config.eval.endpoint_args,
        }
        endpoint = Endpoint(url, config.model.path, fields)
        self._loop.run(endpoint.start())
        self._endpoint = endpoint
        self._key(
            partial(EndpointPolicy, endpoint=endpoint),
            config.rollout.concurrency,
            nullcontext,
            None,
        )

    def _start_engine(self, sends_weights: bool) -> "Engine":
        import jax

        from codescout_jax.chat.template import Chat
        from codescout_jax.engines.build import build_engine
        from codescout_jax.models.source import ModelSource

        config, model, built_in = (
            self._config,
            self._config.model,
            self._config.engine.kind == "jax",
        )
        if not built_in and config.engine.device == "cuda" and model.compute_dtype == "auto":
            model = model.model_copy(
                update={"compute_dtype": "bfloat16"}
            )  # whatever this process runs on
        source = ModelSource.open(model, weights=False)
        source.config.check_context(config.rollout.context)
        chat = Chat.load(source.folder, model.template_args)
        self._source = ModelSource.open(model, weights=not config.engine.urls)
        engine = build_engine(
            config.engine,
            self._source,
            jax.local_devices(),
            context=config.rollout.context,
            log_dir=self._log_dir,
            training=sends_weights,
            lock_step=jax.default_backend() == "cpu",
        )
        self.run(engine.start())
        # More than the built-in engine can batch would only queue, until they timed out.
        slots = min(config.rollout.concurrency, config.engine.max_batch if built_in else math.inf)
        self._key(partial(TokenPolicy, engine=engine, chat=chat), int(slots), engine.caller, chat)
        return engine

    def _key(
        self, make: Callable[..., Policy], slots: int, caller: Any, chat: "Chat | None"
    ) -> None:
        settings, sampling = self._config.rollout, self._config.validation.sampling
        make = partial(
            make,
            sampling=sampling,
            context=settings.context,
            max_new_tokens=settings.max_new_tokens,
        )
        self._use(make, slots, caller, IssueLimit(settings, chat))

    def _use(
        self,
        make: Callable[[EpisodeKey], Policy],
        slots: int,
        caller: Any,
        issue_limit: IssueLimit | None,
    ) -> None:
        def new_policy(key: EpisodeKey) -> Policy:
            policy = make(key)
            self._begun[key] = policy, time.monotonic()
            return policy

        settings = self._config.rollout.model_copy(update={"concurrency": slots})
        self._runner = Runner(self._env, new_policy, settings, caller, issue_limit)

"""Whole RL steps of TRL's GRPO trainer, with our tools, prompts and rewards in its `rollout_func`.

As in TRL's own tool loop, each turn is one `generate` over the whole conversations that go on. Each
token is drawn with the random number that our engine would use, so both play the same episodes.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset

from benchmarks import rl_step, workloads
from benchmarks.torch_peers import Clock, load, trainer_arguments
from codescout_jax.chat.template import Chat
from codescout_jax.config.load import load_config
from codescout_jax.config.rollout import Sampling
from codescout_jax.engines.protocol import Generation, Request
from codescout_jax.envs.build import build_env
from codescout_jax.episodes.records import Episode, Group
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.rollout.policies import TokenPolicy
from codescout_jax.rollout.runner import Runner, together
from codescout_jax.tasks.read import read_tasks


class _Draw(transformers.LogitsProcessor):
    """Leaves only the token that each request's next random number picks."""

    def __init__(self, requests: list[Request], steps: int) -> None:
        numbers = [np.random.default_rng(own.seed).random(steps, np.float32) for own in requests]
        self._uniforms = iter(torch.tensor(np.array(numbers)).T)

    def __call__(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        mass = logits.softmax(-1).cumsum(-1)
        tokens = torch.searchsorted(mass, next(self._uniforms)[:, None] * mass[:, -1:])
        return torch.full_like(logits, -torch.inf).scatter(1, tokens, 0.0)


class _Generate:
    """What `TokenPolicy` needs of an engine. A batch starts when every episode has asked."""

    def __init__(self, network: Any, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._network = network
        self._callers = 0
        self._waiting: dict[Request, asyncio.Future[Generation]] = {}

    @contextmanager
    def caller(self) -> Iterator[None]:
        self._callers += 1
        yield
        self._callers -= 1
        self._answer_if_all_wait()

    async def generate(self, request: Request) -> Generation:
        reply = asyncio.get_running_loop().create_future()
        self._waiting[request] = reply
        self._answer_if_all_wait()
        return await reply

    def _answer_if_all_wait(self) -> None:
        requests = list(self._waiting)
        if not requests or len(requests) < self._callers:
            return
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        prompts = [torch.tensor(own.prompt).long() for own in requests]
        ids = pad(prompts)
        steps = max(own.max_new_tokens for own in requests)
        out = self._network.generate(
            ids,
            attention_mask=pad([torch.ones_like(prompt) for prompt in prompts]),
            max_new_tokens=steps,
            eos_token_id=list(requests[0].stop_ids),
            logits_processor=[_Draw(requests, steps)],
            do_sample=False,
            use_cache=True,
        )
        for request, row in zip(requests, out[:, ids.shape[1] :].numpy(), strict=True):
            tokens = row[: request.max_new_tokens].astype(np.int32)
            stops = np.flatnonzero(np.isin(tokens, request.stop_ids))
            tokens = tokens[: stops[0] + 1] if len(stops) else tokens
            logprobs = np.zeros(len(tokens), np.float32)  # TRL's loss does not read them.
            finish: Any = "stop" if len(stops) else "length"
            drawn = Generation(tokens, logprobs, np.zeros_like(tokens), finish)
            self._waiting.pop(request).set_result(drawn)


class _SkipTiedSteps(transformers.TrainerCallback):
    """When every group ties, we make no update. AdamW would still move, by its momentum."""

    def on_pre_optimizer_step(self, *arguments: Any, **parts: Any) -> None:
        network = parts["model"]
        gradients = [own.grad for own in network.parameters() if own.grad is not None]
        if not any(gradient.any() for gradient in gradients):
            network.zero_grad(set_to_none=True)


def _as_row(episode: Episode) -> dict[str, Any]:
    ids = [*episode.calls[-1].prompt.tolist(), *episode.calls[-1].sampled.tolist()]
    mask = np.zeros(len(ids), int)
    for call in episode.calls:
        mask[len(call.prompt) : len(call.prompt) + len(call.sampled)] = not episode.untrained
    cut = len(episode.calls[0].prompt)
    return {
        "prompt_ids": ids[:cut],
        "completion_ids": ids[cut:],
        "env_mask": mask[cut:].tolist(),
        "logprobs": [0.0] * (len(ids) - cut),
        "given": episode.reward,
    }


def run(folder: str, repos: str, tasks: list[str], micro_batch: int) -> dict[str, Any]:
    """`tasks` are the ids of the groups, in the order in which our run played them."""
    config = load_config(rl_step.RECIPE, rl_step.overrides(folder, repos, "unused"))
    limits = config.rollout
    network = load(config.model.path)
    network.get_input_embeddings().requires_grad_(not config.model.freeze_embeddings)
    chat = Chat.load(Path(config.model.path), config.model.template_args)
    by_id = {task.instance_id: task for task in read_tasks(f"{folder}/tasks.jsonl")}
    env = build_env(config.env, config.rewards, config.repos, config.sandbox)
    env.check(list(by_id.values()))

    engine: Any = _Generate(network, limits.context)
    new_policy = partial(
        TokenPolicy,
        engine=engine,
        chat=chat,
        sampling=Sampling(),
        context=limits.context,
        max_new_tokens=limits.max_new_tokens,
    )
    runner = Runner(env, new_policy, limits, engine.caller, IssueLimit(limits, chat))
    steps: list[list[Group]] = []
    waits: list[float] = []
    loop = asyncio.Runner()

    def play(prompts: list[str], trainer: Any) -> dict[str, Any]:
        first = len(steps) * limits.groups_per_step
        groups = [
            runner.play_group(by_id[tasks[place]], limits.group_size, (config.seed, 0, place))
            for place in range(first, first + limits.groups_per_step)
        ]
        start = time.perf_counter()
        steps.append(loop.run(together(groups)))
        waits.append(time.perf_counter() - start)
        rows = [_as_row(episode) for group in steps[-1] for episode in group.episodes]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def reward(given: list[float], **columns: Any) -> list[float]:
        return given

    arguments = trainer_arguments(micro_batch, limits.groups_per_step * limits.group_size)
    settings = trl.GRPOConfig(
        **arguments | {"max_steps": rl_step.STEPS},
        num_generations=limits.group_size,
        loss_type="grpo",
        scale_rewards="none",
    )
    prompts = Dataset.from_dict({"prompt": tasks})
    clock = Clock()
    callbacks = [clock, _SkipTiedSteps()]
    trainer = trl.GRPOTrainer(
        network, reward, settings, train_dataset=prompts, rollout_func=play, callbacks=callbacks
    )
    with loop:
        trainer.train()
    norms = [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]
    details = {"version": trl.__version__, "time/wait": fmean(waits[1:])}
    return rl_step.outcome(clock.seconds, steps, norms) | details


if __name__ == "__main__":
    workloads.serve({"run": run})

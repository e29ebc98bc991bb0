"""How long a run takes, by arithmetic. Each assumption has a hopeful value and a gloomy one.

They are unlikely to be all at one end. So the estimate is made at their geometric middles, each is
moved to its ends alone, and the factors that this gives are combined as independent errors.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp

from codescout_jax.config.data import DataSettings, TaskSource
from codescout_jax.config.root import Config
from codescout_jax.engines.builtin.memory import cache_bytes_a_token
from codescout_jax.learning.speed import training_flops
from codescout_jax.models.config import DecoderConfig
from codescout_jax.plan.samplers import Samplers, model_bytes
from codescout_jax.runtime.accelerators import ACCELERATORS, peak_flops

# What stands in for a count that only the data knows.
_UNKNOWN_ROWS = (2_000, 20_000)
_UNKNOWN_VALIDATION_TASKS = (50, 300)


@dataclass(frozen=True)
class Span:
    """A range."""

    low: float
    high: float


@dataclass(frozen=True)
class Known:
    """What the user knows of the data, which `plan` does not read."""

    episode_tokens: int | None = None
    sft_rows: int | None = None


@dataclass(frozen=True)
class _Scenario:
    episode_tokens: float
    sampled_share: float
    utilisation: float
    sampler_efficiency: float
    environment_seconds: float
    sft_rows: float
    validation_tasks: float
    start_minutes: float


class Duration(NamedTuple):
    """A run's hours, and in words what they rest on."""

    hours: Span
    assumptions: list[str]


@dataclass(frozen=True)
class Workload:
    """A run, and what `plan` has found out about it."""

    config: Config
    model: DecoderConfig
    dtype: jnp.dtype
    trainer_devices: int
    is_fused: bool
    samplers: Samplers | None

    def duration(self, known: Known) -> Duration:
        """The whole run, from its start to its export."""
        ranges = self._ranges(known)
        middle = _Scenario(**{name: math.sqrt(a * b) for name, (a, b) in ranges.items()})
        seconds = self._seconds(middle)

        def factor(end: int) -> float:
            moved = (replace(middle, **{name: ends[end]}) for name, ends in ranges.items())
            return math.exp(math.hypot(*(math.log(self._seconds(own) / seconds) for own in moved)))

        hours = Span(seconds / factor(0) / 3600, seconds * factor(1) / 3600)
        return Duration(hours, self._in_words(ranges))

    def _ranges(self, known: Known) -> dict[str, tuple[float, float]]:
        config = self.config
        length = (0.2 * config.context, 0.5 * config.context)
        if known.episode_tokens:
            length = _exactly(min(known.episode_tokens, config.context))
        is_sglang = config.engine.kind == "sglang"
        runs_tests = config.env.kind != "localization"
        rows = known.sft_rows or (config.sft and config.sft.scripted_tasks)
        return {
            "episode_tokens": length,
            "sampled_share": (0.05, 0.2),
            "utilisation": (0.45, 0.2) if self.is_fused else (0.4, 0.15),
            "sampler_efficiency": (0.7, 0.35) if is_sglang else (0.3, 0.1),
            "environment_seconds": (30, 300) if runs_tests else (1, 10),
            "sft_rows": _exactly(rows) if rows else _count(_one(config.data), _UNKNOWN_ROWS),
            "validation_tasks": _validation_tasks(config),
            "start_minutes": (5, 20),
        }

    def _seconds(self, case: _Scenario) -> float:
        config = self.config
        seconds = 60 * case.start_minutes
        steps = config.steps
        if config.sft:
            seconds += self._training(case, case.sft_rows * config.sft.epochs)
            steps += math.ceil(case.sft_rows / config.sft.batch_size) * config.sft.epochs
        if config.steps:
            episodes = config.rollout.groups_per_step * config.rollout.group_size
            training = self._training(case, episodes)
            batch_steps = config.loss.updates_per_batch
            if batch_steps > 1 or config.loss.kl:  # Each pass without gradients adds a third.
                training *= 1 + (2 * (batch_steps > 1) + bool(config.loss.kl)) / 3
            seconds += config.steps * self._step(case, training, episodes)
        if self.samplers:
            every = config.validation.every
            stages = bool(config.sft) + bool(config.steps)
            validations = 1 + max(stages, steps // every if every else 0)
            tasks = case.validation_tasks
            seconds += validations * (self._sampling(case, tasks) + self._waiting(case, tasks))
        return seconds

    def _step(self, case: _Scenario, training: float, episodes: int) -> float:
        sampling = self._sampling(case, episodes)
        waiting = self._waiting(case, episodes)
        ahead = self.config.rollout.max_staleness
        in_turn = training + sampling + waiting
        if not ahead:
            return in_turn
        shares_devices = self.config.engine.kind == "jax"
        busiest = training + sampling if shares_devices else max(training, sampling)
        return max(busiest, in_turn / (ahead + 1))

    def _training(self, case: _Scenario, episodes: float) -> float:
        length = case.episode_tokens
        tokens = episodes * length
        flops = training_flops(
            self.model,
            tokens=tokens,
            targets=case.sampled_share * tokens,
            visible_pairs=tokens * length / 2,
            frozen_base=bool(self.config.model.lora),
        )
        return flops / (case.utilisation * self._peak() * self.trainer_devices)

    def _sampling(self, case: _Scenario, episodes: float) -> float:
        """Reading prompts is bound by arithmetic, and decoding by the memory's bandwidth."""
        samplers = self.samplers
        if not samplers or not episodes:
            return 0
        length = case.episode_tokens
        rollout = self.config.rollout
        sampled = min(case.sampled_share * length, rollout.max_turns * rollout.max_new_tokens)
        each = episodes / samplers.count
        at_once = max(min(samplers.max_batch, samplers.cache_tokens / length, each), 1)
        weights = model_bytes(self.model, self.dtype) * max(each / at_once, 1)
        cache = each * length / 2 * cache_bytes_a_token(self.model, self.dtype, ways=1)
        bandwidth = ACCELERATORS[self.config.hardware.device].bandwidth
        decoding = sampled * (weights + cache) / bandwidth

        tokens = each * length
        both_passes = training_flops(
            self.model,
            tokens=tokens,
            targets=0,
            visible_pairs=tokens * length / 2,
            frozen_base=False,
        )
        reading = both_passes / 3 / self._peak()
        return (decoding + reading) / (case.sampler_efficiency * samplers.devices_each)

    def _waiting(self, case: _Scenario, episodes: float) -> float:
        return case.environment_seconds * math.ceil(episodes / self.config.rollout.concurrency)

    def _peak(self) -> float:
        peak = peak_flops(ACCELERATORS[self.config.hardware.device].kind)
        assert peak is not None
        # Its figure is for bfloat16 wherever it has that, and TF32 runs at half the rate.
        is_slower_type = self.dtype != jnp.bfloat16 and self.config.hardware.device != "t4"
        return peak / 2 if is_slower_type else peak

    def _in_words(self, ranges: dict[str, tuple[float, float]]) -> list[str]:
        spans = {}
        for name, ends in ranges.items():
            form = (
                ".0%" if name in ("sampled_share", "utilisation", "sampler_efficiency") else ",.0f"
            )
            spans[name] = " to ".join(format(end, form) for end in sorted(set(ends)))
        lines = [
            "An episode has {episode_tokens} tokens (--episode-tokens).",
            "The model writes {sampled_share} of them.",
            "Nothing is saved by sharing prefixes, or by skipping episodes with no advantage.",
            "Training reaches {utilisation} of the devices' peak.",
        ]
        if self.config.sft:
            lines.append("SFT has {sft_rows} rows (--sft-rows).")
        if self.samplers:
            lines += [
                "Sampling reaches {sampler_efficiency} of the memory's bandwidth.",
                "An episode's tools and grading take {environment_seconds} seconds.",
                "A validation has {validation_tasks} tasks.",
            ]
        lines.append("Downloads, compiling and saving take {start_minutes} minutes.")
        return [line.format(**spans) for line in lines]


def _validation_tasks(config: Config) -> tuple[float, float]:
    if config.data.validation is None:
        return _exactly(config.data.holdout or 0)
    return _count(config.data.validation, _UNKNOWN_VALIDATION_TASKS)


def _one(data: DataSettings) -> TaskSource | None:
    """A mix's size is taken as unknown."""
    return "a mix" if isinstance(data.train, tuple) else data.train


def _count(source: TaskSource | None, unknown: tuple[float, float]) -> tuple[float, float]:
    return unknown if source is None or isinstance(source, str) else _exactly(source.count)


def _exactly(value: float) -> tuple[float, float]:
    return value, value

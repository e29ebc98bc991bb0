"""Cases for a whole update: packing, the gradient and the optimizer."""

from dataclasses import dataclass

import jax
import numpy as np

from codescout_jax.config.model import (
    RECURRENT_PROJECTIONS,
    LoraSettings,
    MeshSettings,
    ModelSettings,
)
from codescout_jax.config.training import LossSettings, OptimizerSettings, TrainerSettings
from codescout_jax.episodes.records import Call, Episode, Group
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.packing import pack_update
from codescout_jax.learning.speed import update_flops
from codescout_jax.learning.step import Compute, Method
from codescout_jax.learning.updates import imitation_update, policy_update
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.kernels.timing import median_seconds
from codescout_jax.models.sharding import make_mesh
from codescout_jax.plan.bench.measurement import Measurement
from codescout_jax.plan.bench.models import random_model

_TIMED_UPDATES = 3
_CHAINS = 4
_GROUP_SIZE = 8


@dataclass(frozen=True)
class UpdateCase:
    """An update on episodes of `length` tokens.

    As chains, four episodes share nothing and are all targets. As a forest, a group of eight shares
    a prompt of half their length, and a row holds it with four of the branches.
    """

    config: DecoderConfig
    length: int
    lora: bool = False
    forest: bool = False
    sft: bool = False

    def __call__(self) -> Measurement:
        """Tokens are the episodes', as a trainer that shares no prefix would count them."""
        mesh = make_mesh(MeshSettings(), jax.local_devices()[:1])
        settings = self.model_settings()
        compute = Compute.choose(mesh, self.config, settings, self.trainer_settings(), self.length)
        compute = compute.tried(self.config)
        learner = Learner(compute, random_model(self.config, settings, mesh), self.method())
        episodes = self._episodes()
        if self.sft:
            update = imitation_update(episodes)
        else:
            update = policy_update([Group("random", episodes)], LossSettings(), self.length)

        def train() -> None:
            (metrics,) = learner.train([pack_update(update, compute.layout)], [1e-6])
            if metrics["train/skipped"]:
                raise CodeScoutError("The gradient is not finite, so its time would mean nothing.")

        seconds = median_seconds(train, _TIMED_UPDATES)
        packed = pack_update(update, compute.layout)
        flops = update_flops(self.config, packed.forest, packed.tokens, frozen_base=self.lora)
        return Measurement(
            len(episodes) * self.length,
            seconds,
            flops,
            {"kernels": compute.kernels.name, "computed_tokens": packed.tokens},
        )

    def model_settings(self) -> ModelSettings:
        """Experts take no adapters."""
        targets = LoraSettings().targets
        if not self.config.experts:
            targets += ("gate_proj", "up_proj", "down_proj")
        if self.config.recurrence:
            targets += RECURRENT_PROJECTIONS
        lora = LoraSettings(targets=targets)
        return ModelSettings(path="random", lora=lora if self.lora else None)

    def trainer_settings(self) -> TrainerSettings:
        """The rows, and what the backward pass keeps."""
        row_tokens = 5 * self.length // 2 if self.forest else None
        return TrainerSettings(row_tokens=row_tokens, remat="keep_attention")

    def method(self) -> Method:
        """The default loss and optimizer."""
        if self.sft:
            return Method.sft(OptimizerSettings())
        return Method.rl(LossSettings(), OptimizerSettings(), temperature=1.0)

    def _episodes(self) -> list[Episode]:
        random = np.random.default_rng(0)
        vocabulary = self.config.vocab_size
        shared = random.integers(vocabulary, size=self.length // 2, dtype=np.int32)
        episodes = []
        for index in range(_GROUP_SIZE if self.forest else _CHAINS):
            prompt = shared if self.forest else np.array([index], np.int32)
            sampled = random.integers(vocabulary, size=self.length - len(prompt), dtype=np.int32)
            sampled[0] = index  # So that the branches part at once.
            logprobs = np.full(len(sampled), -np.log(vocabulary), np.float32)
            call = Call(prompt, sampled, logprobs, np.zeros(len(sampled), np.int32))
            episodes.append(Episode("random", [call], reward=float(index)))
        return episodes

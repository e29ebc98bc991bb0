"""Teachers, corrections and advantages by token, against NumPy and against torch."""

import asyncio
import copy
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

from codescout_jax.config.env import RewardSettings
from codescout_jax.config.model import ModelSettings
from codescout_jax.config.root import Config
from codescout_jax.config.training import DistillSettings, LossSettings
from codescout_jax.episodes.forest import RowBudget, Targets, pack
from codescout_jax.episodes.records import Call, Episode, Group
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning import teachers
from codescout_jax.learning.learner import Learner
from codescout_jax.learning.losses import Terms, policy_objective
from codescout_jax.learning.packing import for_each_target
from codescout_jax.learning.step import Method
from codescout_jax.learning.updates import policy_update
from codescout_jax.models import tiny
from codescout_jax.models.source import ModelSource
from codescout_jax.rollout.group_rewards import GroupRewards
from codescout_jax.tasks.task import Task
from tests.episodes.helpers import random_episodes
from tests.learning.test_gradients import assert_same, logprobs_of, random_groups
from tests.models.helpers import load, mesh_of, save_reference
from tests.training.helpers import TEMPERATURE, compute_of, packed_for


def numpy_loss(settings, now, old, sampler, teacher, advantage, sequence):
    """One token's."""
    advantage = advantage + 0.7 * (teacher - old)
    if settings.kind == "dppo":
        moved = np.exp(now) - np.exp(sampler)
        is_dropped = (advantage > 0 and moved > 0.2) or (advantage < 0 and moved < -0.2)
        loss = (0 if is_dropped else -advantage * np.exp(now - sampler)) + (
            now - sampler
        ) ** 2 / 1e3
    else:
        ratio = np.exp(now - old)
        loss = -min(ratio * advantage, np.clip(ratio, 0.8, 1.2) * advantage)
    if settings.importance_range:
        weight = np.exp(old - sampler)
        loss *= weight if 0.5 <= weight <= 2 else 0
    return 0 if settings.sequence_range and not 0.9 <= sequence <= 1.1 else loss


@pytest.mark.parametrize("sequence_range", [None, (0.9, 1.1)])
@pytest.mark.parametrize(
    "own", [{"kind": "dppo"}, {"kind": "grpo"}, {"kind": "grpo", "importance_range": (0.5, 2)}]
)
def test_value_and_gradient(own, sequence_range):
    settings = LossSettings(**own, sequence_range=sequence_range)
    random = np.random.default_rng(0)
    now, old, sampler, teacher = np.log(random.uniform(0.05, 1, (4, 200)))
    advantage, sequence = random.normal(size=200), random.uniform(0.8, 1.2, 200)
    targets = Targets(None, None, None, None, sampler)
    terms = Terms(None, advantage, old, teacher_logprob=teacher, sampler_ratio=sequence)
    ours, backward = jax.vjp(lambda x: policy_objective(settings, 0.7)(x, targets, terms)[0], now)

    def expected(now):
        tokens = zip(now, old, sampler, teacher, advantage, sequence, strict=True)
        return np.array([numpy_loss(settings, *token) for token in tokens])

    slope = (expected(now + 1e-7) - expected(now - 1e-7)) / 2e-7
    np.testing.assert_allclose(ours, expected(now), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(backward(np.ones(200, np.float32))[0], slope, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_a_value_for_each_token_reaches_that_tokens_target(seed):
    episodes = random_episodes(np.random.default_rng(seed), 12)
    forest, _ = pack(episodes, [RowBudget(128, 128)], 2)
    ids = [np.concatenate([call.sampled for call in own.calls]) for own in episodes]
    is_target = forest.targets.place >= 0
    assert (for_each_target(forest, ids) == forest.targets.token)[is_target].all()


def by_token_id(episodes):
    return [np.concatenate([np.sin(call.sampled) for call in own.calls]) for own in episodes]


@pytest.mark.parametrize(
    ("mesh", "trainer"), [({}, {"row_tokens": 384, "rows_per_device": 2}), ({"fsdp": 8}, {})]
)
def test_a_teacher_and_masks_give_torchs_gradient_however_rows_are_split(
    tmp_path, monkeypatch, mesh, trainer
):
    reference = save_reference(tmp_path / "student", tie_word_embeddings=True)
    wiser = copy.deepcopy(reference)
    for weight in wiser.parameters():
        weight.data *= 1.3
    wiser.save_pretrained(tmp_path / "teacher")
    groups = random_groups(0)
    episodes = [episode for group in groups for episode in group.episodes]
    for number, episode in enumerate(episodes):
        sampler = iter(logprobs_of(reference, episode).detach().numpy() + 0.2 * (number % 3 == 0))
        for call in episode.calls:
            call.logprobs[:] = [next(sampler) for _ in call.sampled]

    loss = {"kind": "grpo", "advantage": "probe:by_token_id", "sequence_range": (0.9, 1.1)}
    monkeypatch.setitem(sys.modules, "probe", sys.modules[__name__])
    values = {"run_dir": "unused", "model": {"path": str(tmp_path / "student")}}
    config = Config(**values, rollout={"context": 128}, trainer=trainer, loss=loss)
    devices = mesh_of(**mesh)
    model = load(tmp_path / "student", devices)
    compute = compute_of(config, model, devices)
    tokenizer = teachers._tokenizer(tiny.cached_folder())  # These two models have none.
    monkeypatch.setattr(teachers, "_tokenizer", lambda _: tokenizer)
    teacher = teachers.find_teacher(str(tmp_path / "teacher"), ModelSource.open(config.model), 128)
    teacher.load(compute, config.trainer, 128)
    learner = Learner(
        compute, model, Method.rl(config.loss, config.optimizer, TEMPERATURE, teacher, 2)
    )
    distill = DistillSettings(teacher="it", weight=2, reward_weight=0.5)
    packed = packed_for(learner, policy_update(groups, config.loss, 16, distill))

    def teachers_logprobs(call):
        logits = wiser(torch.tensor([[*call.prompt, *call.sampled]]).long()).logits
        rows = torch.log_softmax(logits[0, len(call.prompt) - 1 : -1], -1)
        return rows[range(len(rows)), call.sampled.tolist()]

    losses = []
    for number, (episode, own) in enumerate(zip(episodes, by_token_id(episodes), strict=True)):
        now = logprobs_of(reference, episode)
        gap = torch.cat([teachers_logprobs(call) for call in episode.calls]) - now
        advantage = 0.5 * torch.tensor(own).float() + 2 * gap.detach()
        losses.append((-advantage * torch.exp(now - now.detach())).mean() * (number % 3 != 0))
    assert_same(learner, packed, reference, torch.stack(losses).mean())


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path):
    student = ModelSource.open(ModelSettings(path="tiny-random"))
    for file in student.folder.iterdir():
        text = file.read_bytes()
        (tmp_path / file.name).write_bytes(text.replace(b"<|im_end|>", b"<|the_end|>"))
    with pytest.raises(CodeScoutError, match="another vocabulary.*im_end"):
        teachers.find_teacher(str(tmp_path), student, 128)


def episode(reward, *lengths, read=3, **info):
    calls, ids = [], np.zeros(0, np.int32)
    for length in lengths:
        prompt = np.concatenate([ids, np.ones(read, np.int32)])
        calls.append(Call.demonstration(prompt, np.ones(length, np.int32)))
        ids = np.concatenate([prompt, calls[-1].sampled])
    return Episode("t", calls, reward=reward, info=info)


def advantages(name, *episodes):
    update = policy_update([Group("g", list(episodes))], LossSettings(advantage=name), 9)
    return [np.ravel(own).tolist() for own in update.advantages]


def test_each_turn_is_paid_what_came_after_it():
    early, late = episode(3, 2, 1, turn_rewards=[3]), episode(3, 1, 1, 1, turn_rewards=[0, 1])
    # Still to come: [3, 0, ended] and [3, 3, 2].
    assert advantages("turn_returns", early, episode(None, 1), late) == [[0, 0, -1.5], [0, 1.5, 1]]


def test_the_pages_advantage_and_a_wrong_one(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    code = re.search(r"## An advantage.*?```python\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "page.py").write_text(code + "def wrong(episodes): return [[1] * 5] * 2")
    monkeypatch.syspath_prepend(tmp_path)
    pair = episode(2, 2, 1), episode(0, 1, 2)
    assert advantages("page:last_turn_only", *pair) == [[0, 0, 1], [0, -1, -1]]
    with pytest.raises(CodeScoutError, match="2 turns and 3 tokens"):
        advantages("page:wrong", *pair)


def test_a_replaced_group_counts_in_the_reward_and_not_in_the_divisor():
    useful = Group("a", [episode(1, 2), episode(0, 2)])
    flat = Group("b", [episode(1, 3), episode(1, 4)], replaced=True)
    update = policy_update([useful, flat], LossSettings(kl=0.1), 9)
    assert (update.weights, update.dropped) == ([0.25, 0.25], {"refilled": 7})
    assert (update.metrics["reward/mean"], update.metrics["groups/refilled"]) == (0.75, 1)


def test_the_length_penalty():
    group = Group("g", [episode(3, 4, 4, read=5), episode(1, 2, read=1), episode(None, 99)])
    penalty = GroupRewards([RewardSettings.model_validate("length_penalty")])
    asyncio.run(penalty.add_to(group, Task("t", "")))
    shorter = 0.25 * 2 / 8 + 0.1 * 1 / 10 + 0.1 * 1 / 2
    assert [own.reward for own in group.episodes[:2]] == pytest.approx([3 - 0.9, 1 - 2 * shorter])

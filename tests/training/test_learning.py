import os

import numpy as np
import pytest

from tests.training import toy
from tests.training.helpers import Training, read_metrics


def rewards_of(folder, loss):
    folder.mkdir()
    overrides = ["steps=30", f"loss.kind={loss}", "checkpoint.every=100", "data.validation=null"]
    Training(toy.write_config(folder), *overrides, environment=toy.environment()).finish()
    rewards = [line["reward/mean"] for line in read_metrics(folder / "run")]
    print(loss, np.round(rewards, 2))
    return np.mean(rewards[:3]), np.mean(rewards[-5:])


def test_grpo_learns_a_later_turn_and_does_not_when_only_the_first_is_trained(tmp_path):
    before, after = rewards_of(tmp_path / "all", "grpo")
    assert before < 0.35
    assert after > 0.85
    _, after = rewards_of(tmp_path / "first", "tests.training.toy:first_turn_only")
    assert after < 0.4


@pytest.mark.integration
@pytest.mark.slow
def test_smoke_with_the_hybrid_model_samples_as_it_trains(tmp_path):
    overrides = [f"run_dir={tmp_path}", "model.path=tiny-random-hybrid", "data.validation=null"]
    overrides.append("engine.max_batch=4")  # Too few states for all sixteen episodes.
    overrides.append("sft.epochs=2")  # After all eight, its episodes are too alike for a gradient.
    Training("smoke", *overrides, environment=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}).finish()
    steps = [line for line in read_metrics(tmp_path) if line["stage"] == "rl"]
    print([line["policy/logprob_gap"] for line in steps])
    assert len(steps) == 3 and all(line["policy/logprob_gap"] < 1e-3 for line in steps)
    assert sum(line["tokens/trained"] for line in steps) > 0
    assert all(line["engine/cached_tokens"] > line["engine/prompt_tokens"] / 2 for line in steps)

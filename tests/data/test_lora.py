"""LoRA through a run that is stopped and resumed, and out again as an adapter or a merged model."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

from codescout_jax.config.load import load_config
from codescout_jax.episodes.store import read_groups
from codescout_jax.learning.learner import Learner
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runs.restore import load_checkpoint
from codescout_jax.training.train import train
from tests.data.helpers import chats, cli, encoded, from_pretrained, recipe, sft_stage, write_jsonl
from tests.models.helpers import load, mesh_of, our_logits, reference_logits, save_reference
from tests.training.helpers import compute_of, packed_for, train_on
from tests.training.toy import write_config

LORA = {"rank": 4, "alpha": 8, "targets": ["q_proj", "v_proj", "o_proj", "down_proj"]}
TOKENS = np.arange(3, 259, 4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """RL with a KL penalty, sampled by the built-in engine."""
    folder = tmp_path_factory.mktemp("lora")
    base = save_reference(folder / "base")
    path = write_config(folder, model={"path": str(folder / "base"), "lora": LORA}, steps=4)
    overrides = [
        "loss.kl=0.1",
        "optimizer.lr=1e-2",
        "data.validation=null",
        "trainer.row_tokens=128",
    ]
    saved = folder / "run" / "export" / "step-2"
    assert train(load_config(path, [*overrides, "export.every=2"]), saved.exists).step == 2
    config = load_config(path, [*overrides, "export.adapter=true"])
    return config, train(config).lines, base


@pytest.mark.integration
def test_the_engine_samples_from_the_adapted_model_and_kl_is_to_the_base(run):
    import torch

    config, lines, base = run
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert max(line["policy/logprob_gap"] for line in lines) < 1e-4
    assert lines[0]["policy/kl"] == pytest.approx(0, abs=1e-8)
    for line in lines[1:]:  # before the resume, and after
        groups = read_groups(RunFolder(config.run_dir).episode_file("rl", line["step"]))
        gaps = []
        calls = [call for group in groups for episode in group.episodes for call in episode.calls]
        for call in calls:
            every_logit = reference_logits(base, [*call.prompt, *call.sampled[:-1]])
            logits = every_logit[len(call.prompt) - 1 :]
            scaled = torch.tensor(logits) / config.rollout.temperature
            logprobs = torch.log_softmax(scaled, -1).numpy()
            gaps += list(logprobs[np.arange(len(logits)), call.sampled] - call.logprobs)
        assert line["policy/kl"] == pytest.approx(np.mean(np.expm1(gaps) - gaps), rel=1e-2)
        assert line["policy/kl"] > 1e-3
    assert lines[2]["policy/kl"] > lines[1]["policy/kl"]  # the adapters came back


@pytest.mark.integration
def test_peft_and_the_merged_model_agree_with_the_checkpoint(run, tmp_path):
    import peft

    config, _, base = run
    logits = our_logits(load_checkpoint(RunFolder(config.run_dir), None, mesh_of())[1], TOKENS)
    assert np.abs(logits - reference_logits(base, TOKENS)).max() > 0.1
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(config.run_dir / "export" / "final")
    np.testing.assert_allclose(reference_logits(adapter, TOKENS), logits, atol=1e-4)
    cli("export", config.run_dir, "--out", tmp_path, "--merged", "--dtype", "float32")
    np.testing.assert_allclose(
        reference_logits(from_pretrained(tmp_path), TOKENS), logits, atol=1e-4
    )


@pytest.mark.integration
def test_the_command_writes_what_the_run_wrote_at_that_step(run, tmp_path):
    run_dir = run[0].run_dir
    assert sorted(path.name for path in (run_dir / "export").iterdir()) == ["final", "step-2"]
    cli("export", run_dir, "--out", tmp_path, "--merged", "--step", 2)
    written = [
        {path.name: path.read_bytes() for path in own.iterdir()}
        for own in (tmp_path, run_dir / "export/step-2")
    ]
    assert written[0] == written[1]
    assert json.loads(written[0]["config.json"])["torch_dtype"] == "bfloat16"
    assert "no checkpoint of step 3. It has 2, 4" in cli(
        "export", run_dir, "--out", tmp_path, "--step", 3, succeeds=False
    )
    assert "not a run folder" in cli("export", tmp_path, "--out", tmp_path, succeeds=False)


def test_sft_moves_only_the_adapters_and_keeps_the_rest_in_bf16(tmp_path):
    settings = {"lora": LORA, "compute_dtype": "bfloat16"}
    data = write_jsonl(tmp_path / "rows.jsonl", chats(2))
    config = recipe(tmp_path, data, *(f"model.{key}={value}" for key, value in settings.items()))
    stage = sft_stage(config, encoded(tmp_path, data)[0])
    model = load("tiny-random", mesh_of(), **settings)
    learner = Learner(compute_of(config, model, mesh_of()), model, stage.method)
    before = {name: np.asarray(weight) for name, weight in learner.model.weights().items()}
    losses = [
        train_on(learner, packed_for(learner, stage.batch(step, model, step).updates[0]), 1e-2)[
            "train/loss"
        ]
        for step in range(4)
    ]

    assert losses[-1] < losses[0] - 0.1
    adapters = {name for name in before if ".lora_" in name}
    state, after = learner.state(), learner.model.weights()
    assert len(adapters) == 8
    assert (
        state["weights"].keys()
        == state["moments"]["mu"].keys()
        == state["moments"]["nu"].keys()
        == adapters
    )
    assert {name for name in before if (before[name] != after[name]).any()} == adapters
    assert all(
        after[name].dtype == (jnp.float32 if name in adapters else jnp.bfloat16) for name in after
    )

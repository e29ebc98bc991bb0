"""A real run whose reward collapses."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import codescout_jax
from codescout_jax.analysis import diagnose, load_run
from codescout_jax.config.load import load_config
from codescout_jax.errors import CodeScoutError
from codescout_jax.training.train import train


@pytest.mark.integration
def test_a_collapse_is_said_once_stops_the_run_and_keeps_its_checkpoint_across_a_resume(
    tmp_path, caplog, monkeypatch
):
    # A command may have turned this off.
    monkeypatch.setattr(logging.getLogger("codescout_jax"), "propagate", True)
    args = f"{{run_dir: {tmp_path}, last_good: 7}}"
    reward = f"{{fn: 'tests.analysis.helpers:fading_reward', args: {args}}}"
    rollout = "{group_size: 2, groups_per_step: 1, max_turns: 1, max_new_tokens: 2, context: 1280}"
    overrides = [
        f"run_dir={tmp_path}",
        f"rewards=[{reward}]",
        "steps=18",
        "sft=null",
        "data.validation=null",
        f"rollout={rollout}",
        "checkpoint={every: 2, keep: 1}",
    ]

    with pytest.raises(
        CodeScoutError, match=r"Stopped at step 12, on a collapse.* last good checkpoint is 6\."
    ):
        train(load_config("smoke", [*overrides, "trainer.stop_on_collapse=true"]))
    assert {6, 12} <= set(load_run(tmp_path).checkpoints)
    assert caplog.text.count(", no_advantage:") == 1

    caplog.clear()
    assert train(load_config("smoke", overrides)).finished
    assert caplog.text.count(", collapse:") == 1
    run = load_run(tmp_path)
    assert (run.checkpoints[0], run.checkpoints[-1]) == (6, 18)
    assert len(run.checkpoints) <= 3
    findings = {finding.code: finding for finding in diagnose(run)}
    assert findings.keys() == {"collapse", "no_advantage"}
    assert (findings["collapse"].step, findings["collapse"].checkpoint) == (7, 6)


@pytest.mark.integration
@pytest.mark.slow
def test_a_high_rate_is_diagnosed_and_the_printed_command_gives_the_model_back(tmp_path):
    run_dir = tmp_path / "it's a run"
    overrides = [
        f"run_dir={run_dir}",
        "optimizer.lr=0.5",
        "steps=7",
        "checkpoint={every: 1000, keep: 1}",
    ]
    # After this much SFT some calls are valid and some are not, so the first step has a gradient.
    reward = "rewards=[{fn: 'tests.analysis.helpers:valid_call_reward'}]"
    assert train(load_config("smoke", [*overrides, reward, "sft.epochs=45"])).finished
    run = load_run(run_dir)
    print(run.curve().tolist())
    episode = run.groups(run.curve().index[0])[0].episodes[0]
    assert episode.info["gold"]["functions"][0].startswith(episode.info["gold"]["files"][0])
    finding = diagnose(run)[0]
    assert finding.code == "collapse" and "rate is too high" in finding.evidence

    (printed,) = re.findall("`(codescout .*?)`", finding.cure)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(printed, shell=True, check=True, env=os.environ | {"PATH": path})
    model = run_dir / "export" / f"step-{finding.checkpoint}"
    scores = codescout_jax.evaluate(
        "smoke", [f"model.path={model}", f"run_dir={tmp_path}/again", reward]
    )
    held_out = run.curve(stage="eval")
    assert (
        scores["metrics"]["reward/mean"]["mean"] == held_out[finding.checkpoint] > held_out.iloc[-1]
    )

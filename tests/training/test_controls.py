"""The controls of docs/controls.md, in whole runs."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import reduce
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import yaml

from codescout_jax.analysis import load_runs, plot_curves
from codescout_jax.config.data import CurriculumSettings
from codescout_jax.config.env import RewardSettings
from codescout_jax.config.load import load_config, merge
from codescout_jax.config.plugins import passed_in
from codescout_jax.data.order import task_order
from codescout_jax.envs.rewards import Attempt, Rewards
from codescout_jax.episodes.records import Ending, Episode, Group
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.rollout.curriculum import Curriculum
from codescout_jax.runs import trackers
from codescout_jax.runs.folder import RunFolder
from codescout_jax.tasks.task import SOURCE_COLUMN, Task
from codescout_jax.training.sweeps import grid
from tests.envs.repair.helpers import codescout
from tests.sandboxes.helpers import contents
from tests.training.helpers import ROOT, Training, read_metrics, saved_weights, without_timings

PAGE = (ROOT / "docs/controls.md").read_text()
PAGE += (ROOT / "docs/training.md").read_text().partition("## Trackers")[2].partition("\n## ")[0]
EXAMPLES = [yaml.safe_load(text) for text in re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)]
ATTEMPT = Attempt(Task("t", ""), Ending.FINISHED, 1, None, {}, [{"role": "user", "content": "é"}])
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}


@contextmanager
def judge_server(answer):
    """`answer` gives the status and the reply for a request's text."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = answer(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def judged(status, reply):
    with judge_server(lambda _: (status, reply)) as url:
        entry = RewardSettings(fn="judge", args={"url": url, "model": "m", "rubric": "{x}"})
        return asyncio.run(Rewards([entry], {}, ATTEMPT).parts(ATTEMPT))["judge"]


@pytest.mark.parametrize("reply", ["Score: 2 at first.\nScore: 7.5", "**Score:** 7.5/10.\n"])
def test_a_judges_last_score_counts(reply):
    assert judged(200, reply) == 0.75


@pytest.mark.parametrize(
    ("status", "reply"), [(500, "Score: 5"), (200, None), (200, "Score: 50"), (200, "Score: -3")]
)
def test_a_judges_failure_is_never_a_zero(status, reply):
    with pytest.raises(InfrastructureError, match="judge"):
        judged(status, reply)


def test_plain_and_async_rewards_of_many_episodes_run_at_once(monkeypatch):
    all_are_in = threading.Barrier(8, timeout=30)

    async def later(attempt):
        return 2

    monkeypatch.setitem(passed_in, "t:slow", lambda attempt: all_are_in.wait() * 0 + 1)
    monkeypatch.setitem(passed_in, "t:later", later)
    rewards = Rewards([RewardSettings(fn="t:slow"), RewardSettings(fn="t:later")], {}, ATTEMPT)

    async def main():
        return await asyncio.gather(*(rewards.parts(ATTEMPT) for _ in range(8)))

    assert asyncio.run(main()) == [{"slow": 1, "later": 2}] * 8


def tasks_of(**counts):
    return [
        Task(f"{source}{number}", "", row={SOURCE_COLUMN: source})
        for source, count in counts.items()
        for number in range(count)
    ]


def test_sources_take_turns_by_weight_whatever_their_sizes():
    task_at = task_order(tasks_of(a=2, b=20), 0, {"a": 3, "b": 1})
    drawn = Counter(task_at(place).instance_id for place in range(80))
    assert drawn == {"a0": 30, "a1": 30} | {f"b{number}": 1 for number in range(20)}


def test_a_curriculum_prefers_middling_tasks_keeps_the_mix_and_resumes():
    def new():
        return Curriculum(tasks_of(a=3, b=1), CurriculumSettings(), 0, {"a": 1, "b": 1})

    def draw(curriculum, places):
        for place in places:
            name = curriculum.task_at(place).instance_id
            reward = {"a0": 0, "a1": 0.5}.get(name, 1)
            curriculum.note(place, Group(name, [Episode(name, reward=reward)]))
            yield name

    first, second = new(), new()
    shares = Counter(draw(first, range(3000)))
    expected = np.array([0.2 / 1.4, 1 / 1.4, 0.2 / 1.4, 1]) * 1500
    np.testing.assert_allclose([shares[name] for name in sorted(shares)], expected, rtol=0.15)
    first.task_at(3000)
    second.restore(json.loads(json.dumps(first.state())))
    assert list(draw(first, range(3000, 3050))) == list(draw(second, range(3000, 3050)))


def test_a_grid_shares_what_is_identical_and_checks_every_point_first(tmp_path):
    axes = ["run_dir=g", "seed=0,1", "loss={kind: grpo, kl: 0.1},{kind: dppo}", "steps=2"]
    points = grid("smoke", axes)
    starts = [point.warm_start for point in points]
    assert starts[0] == starts[1] != starts[2] == starts[3]
    assert [load_config("smoke", own.overrides).loss.kl for own in points] == [0.1, 0] * 2
    assert not any(point.warm_start for point in grid("smoke", ["sft.epochs=1,2"]))
    for bad, message in ((["steps=1,x"], "steps"), (["seed=1,1"], "twice"), (["seed"], "key=a,b")):
        with pytest.raises(CodeScoutError, match=message):
            grid("smoke", bad)

    codescout("sweep", "--config", "smoke", *axes, "--slurm", tmp_path / "array.sh")
    assert "--array=0-3" in (tmp_path / "array.sh").read_text()
    past = os.environ | {"SLURM_ARRAY_TASK_ID": "4"}
    done = subprocess.run(["bash", tmp_path / "array.sh"], env=past, capture_output=True, text=True)
    assert "the grid has 4 runs" in done.stderr


def test_a_tracker_that_fails_or_hangs_costs_a_warning(tmp_path, monkeypatch, warnings):
    def fail(*_):
        raise ConnectionError("down")

    monkeypatch.setattr(trackers, "_OPEN", {"down": fail, "hung": lambda *_: time.sleep(5)})
    monkeypatch.setattr(trackers, "_CLOSE_SECONDS", 0.5)
    for name in ("down", "hung"):
        tracker = trackers.Tracker(name, RunFolder(tmp_path), {})
        for step in (1, 2):
            tracker.write("rl", step, {"a": 1}, None)
        tracker.close()
    assert "down lacks 2" in warnings.text and "hung lacks" in warnings.text


TRACKED = """
import json, sys
from trackio.sqlite_storage import SQLiteStorage as store
[run] = store.get_runs("codescout")
print(json.dumps(store.get_logs("codescout", run)))
"""


@pytest.mark.integration
@pytest.mark.parametrize("left_out", ["distill", pytest.param("refill", marks=pytest.mark.slow)])
def test_with_the_controls_on_every_token_is_counted_and_kill_9_changes_nothing(tmp_path, left_out):
    """A teacher trains flat groups, so the two exclude each other."""
    small = {"group_size": 2, "groups_per_step": 3, "max_turns": 2, "max_new_tokens": 8}
    base = {"extends": "smoke", "sft": None, "steps": 4, "rollout": small}
    base |= {"checkpoint": {"every": 1, "keep": None}, "sandbox": {"images": None}}
    values = reduce(merge, [base, *EXAMPLES])
    values |= {"distill": None} if left_out == "distill" else {}
    values["rollout"]["refill"] *= left_out != "refill"
    values["data"]["validation"] = None
    variables = os.environ | OFFLINE | {"TRACKIO_DIR": str(tmp_path / "trackio")}
    with judge_server(lambda text: (200, f"Score: {sum(text.encode()) % 2}")) as url:
        values["rewards"][-1]["args"]["url"] = url
        config = tmp_path / "all.yaml"
        config.write_text(yaml.safe_dump(values))
        whole, killed = tmp_path / "whole", tmp_path / "killed"
        Training(config, f"run_dir={whole}", "trackers=[]").finish()
        with Training(config, f"run_dir={killed}", environment=variables) as first:
            first.wait_for(lambda: 2 in RunFolder(killed).saved_steps())
            first.kill()
        output = Training(config, f"run_dir={killed}", environment=variables).finish()

    assert "Resuming" in output and "lacks" not in output
    assert without_timings(read_metrics(killed)) == without_timings(read_metrics(whole))
    np.testing.assert_equal(saved_weights(killed, 4), saved_weights(whole, 4))
    steps = [line for line in read_metrics(whole) if line["stage"] == "rl"]
    for step in steps:
        dropped = sum(step[name] for name in step if name.startswith("tokens/dropped/"))
        assert step["tokens/sampled"] == step["tokens/trained"] + dropped
    logged = {name for line in read_metrics(whole) for name in line}
    own = "tokens/dropped/refilled" if left_out == "distill" else "distill/kl"
    assert {own, "source/find/reward/length_penalty", "source/shell/harbor/reward"} <= logged
    assert "source/find/f1/file" in read_metrics(whole)[-1]

    run_id = RunFolder(killed).tracker_id.read_text()
    assert {path.name for path in killed.glob("wandb/offline-*/*.wandb")} == {f"run-{run_id}.wandb"}
    logs = json.loads(subprocess.check_output([sys.executable, "-c", TRACKED], env=variables))
    last = [log for log in logs if "rl/reward/mean" in log][-1]
    assert (last["step"], last["rl/reward/mean"]) == (4, steps[-1]["reward/mean"])
    assert "rl/episode" in last


@pytest.mark.integration
@pytest.mark.slow
def test_a_sweeps_branches_equal_whole_runs_and_leave_their_parent_alone(tmp_path):
    short = ["sft.epochs=1", "sft.scripted_tasks=4", "rollout.max_new_tokens=8", "steps=2"]
    short += ["data.validation=null", "loss.kl=0.1", "checkpoint={every: 1, keep: null}"]

    def run(*arguments):
        command = [sys.executable, "-m", "codescout_jax", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    swept = run("sweep", "--config", "smoke", "run_dir=grid", "optimizer.lr=1e-4,1e-2", *short)
    assert swept.returncode == 0 and swept.stderr.count("sft step 1/") == 1, swept.stderr
    Training("smoke", f"run_dir={tmp_path}/whole", "optimizer.lr=1e-2", *short).finish()
    expected = saved_weights(tmp_path / "whole", 3)
    np.testing.assert_equal(saved_weights(tmp_path / "grid/optimizer.lr-1e-2", 3), expected)

    before = contents(tmp_path / "whole")
    assert run("train", "--from", "whole:2", "run_dir=branch").returncode == 0
    np.testing.assert_equal(saved_weights(tmp_path / "branch", 3), expected)
    for arguments, message in (
        (["whole"], "a folder of its own"),
        (["whole:9", "run_dir=new"], "but not 9"),
        (["whole:1", "run_dir=branch"], "not begun from there"),
        (["whole", "run_dir=new", "sft.epochs=2"], "sft.epochs must stay 1"),
    ):
        assert message in run("train", "--from", *arguments).stderr
    assert contents(tmp_path / "whole") == before and not (tmp_path / "new").exists()


def test_runs_that_differ_only_in_seed_are_one_line_in_a_band(tmp_path):
    runs = {"a": (0, 3, [0, 1, 1]), "b": (1, 3, [2, 5]), "other": (2, 4, [9, 9])}
    for name, (seed, steps, rewards) in runs.items():
        (tmp_path / name).mkdir()
        settings = {"extends": "smoke", "seed": seed, "steps": steps, "provenance": {}}
        (tmp_path / name / "config.yaml").write_text(yaml.safe_dump(settings))
        lines = ({"stage": "rl", "step": n, "reward/mean": r} for n, r in enumerate(rewards, 1))
        (tmp_path / name / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    ax = plot_curves(load_runs([tmp_path / name for name in runs]), window=1)
    drawn = {line.get_label(): list(line.get_ydata()) for line in ax.lines[::2]}
    assert drawn == {"a (mean of 2 seeds)": [1, 3], "other": [9, 9]}
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {0, 1, 2, 5}

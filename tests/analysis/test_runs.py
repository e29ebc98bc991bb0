import json
import math
import re
import shutil
import subprocess
import sys
from contextlib import closing
from unittest import mock

import matplotlib
import pandas as pd
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from codescout_jax.analysis import (
    config_differences,
    diagnose,
    falls,
    load_run,
    load_runs,
    plot_curves,
    write_report,
)
from codescout_jax.analysis.transcripts import sample_episodes
from codescout_jax.cli.main import main
from codescout_jax.episodes.summary import summarize
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runs.metrics import MetricsLog
from tests.analysis.helpers import EXAMPLE, episode, group, healthy_lines, in_memory, write_run

matplotlib.use("agg")


def test_event_files_alone_give_the_same_frame_after_a_resume(tmp_path):
    with closing(MetricsLog(RunFolder(tmp_path), 0)) as log:
        log.write("eval", 0, {"reward/mean": 0.25})
        log.write("sft", 1, {"train/loss": 2.5, "train/grad_norm": math.inf})
        for step in (2, 3, 4, 5):
            log.write("rl", step, {"reward/mean": step, "tokens/dropped/stale": 7}, episode())
    with closing(MetricsLog(RunFolder(tmp_path), 3)) as log:
        log.write("rl", 4, {"reward/mean": 0.5})
        log.write("eval", 4, {"reward/mean": 0.75})
    expected = load_run(tmp_path).metrics
    (tmp_path / "metrics.jsonl").unlink()
    for file in tmp_path.glob("tensorboard/rl/*"):
        file.write_bytes(file.read_bytes() + b"\x40" + b"\0" * 20)  # a record half written
    for path in (tmp_path, tmp_path / "tensorboard"):
        pd.testing.assert_frame_equal(load_run(path).metrics, expected, check_like=True)
    assert load_run(tmp_path / "tensorboard" / "rl").curve().to_dict() == {2: 2, 3: 3, 4: 0.5}


def test_a_run_in_progress(tmp_path):
    write_run(tmp_path, [])
    assert load_run(tmp_path).episodes().empty
    write_report(load_run(tmp_path), tmp_path / "report.html")
    write_run(tmp_path, healthy_lines([1.0, 2.0]), episodes={("rl", 1): [group(episode())]})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "rl", "step": 3, "rew')
    (tmp_path / "episodes" / ".rl-000002.parquet.draft").write_text("half")
    (tmp_path / "checkpoints" / "2.orbax-checkpoint-tmp").mkdir(parents=True)
    run = load_run(tmp_path)
    assert run.curve().to_dict() == {1: 1.0, 2: 2.0}
    assert (len(run.episodes()), run.checkpoints) == (1, ())


@pytest.mark.parametrize(
    "line",
    [
        b"{oops",
        b"[]",
        b'{"stage": "RL", "step": 1}',
        b'{"stage": "rl", "step": 1, "a": "b"}',
        b"\xff",
    ],
)
def test_a_damaged_line_is_named_and_the_rest_are_read(tmp_path, line, warnings):
    lines = [b'{"stage": "rl", "step": 1}', line, b"", b'{"stage": "rl", "step": 2}', b""]
    (tmp_path / "metrics.jsonl").write_bytes(b"\r\n".join(lines))
    assert load_run(tmp_path).metrics["step"].tolist() == [1, 2]
    assert f"1 damaged line(s) of {tmp_path}/metrics.jsonl, the first at line 2" in warnings.text


def test_a_damaged_or_stray_episode_file_is_named_and_the_rest_are_read(tmp_path, warnings):
    episodes = {("rl", step): [group(episode())] for step in (1, 2, 3)}
    write_run(tmp_path, healthy_lines([1.0, 2.0, 3.0]), episodes=episodes)
    path = tmp_path / "episodes" / "rl-000002.parquet"
    whole = path.read_bytes()
    half = len(whole) // 2
    stray = pd.DataFrame({"a": [1]}).to_parquet()
    damages = [b"", whole[:half], bytes(len(whole)), whole[:4] + bytes(half) + whole[4 + half :]]
    for content in [*damages, stray]:
        path.write_bytes(content)
        run = load_run(tmp_path)
        assert run.episodes()["step"].tolist() == [1, 3]
        assert write_report(run, tmp_path / "report.html", steps=[1, 2]).exists()
        assert warnings.text.count(f"Skipped: {path}") == 2
        warnings.clear()
        with pytest.raises(CodeScoutError, match="rl-000002.parquet"):
            run.groups(2)


def test_a_newer_format_and_a_wrong_folder_are_refused(tmp_path):
    config = write_run(tmp_path / "run", []) / "config.yaml"
    config.write_text(config.read_text().replace("  format: 1", "  format: 99"))
    with pytest.raises(CodeScoutError, match="Upgrade"):
        load_run(config.parent)
    with pytest.raises(CodeScoutError, match="Name a run inside it"):
        load_run(tmp_path)


def test_the_shipped_run_still_opens_and_its_episodes_match_its_metrics():
    run = load_run(EXAMPLE)
    episodes = run.episodes().query("stage == 'rl'").groupby("step")
    for column, metric in [
        ("reward", "reward/mean"),
        ("turns", "turns/mean"),
        ("f1/file", "f1/file"),
    ]:
        means = episodes[column].mean()
        assert means.tolist() == pytest.approx(run.curve(metric)[means.index].tolist())
    assert summarize(run.groups(means.index[0]))["reward/max"] == episodes["reward"].max().iloc[0]
    assert diagnose(run) == []


def test_runs_are_compared_under_distinct_names(tmp_path):
    runs = load_runs(
        [write_run(tmp_path / "a/run", []), write_run(tmp_path / "b/run", [], ["optimizer.lr=0.5"])]
    )
    expected = {str(tmp_path / "a/run"): 1e-6, str(tmp_path / "b/run"): 0.5}
    assert config_differences(runs).to_dict("index") == {"optimizer.lr": expected}


def test_runs_of_any_length_get_one_smoothing_with_the_raw_values_behind():
    short = in_memory(healthy_lines([0.0, 3.0, 6.0, 0.0]))
    long = in_memory(healthy_lines([1.0] * 15))
    smooth, raw, *_ = plot_curves([short, long]).lines
    assert (list(smooth.get_ydata()), list(raw.get_ydata())) == ([0, 1.5, 3, 3], [0, 3, 6, 0])
    with pytest.raises(CodeScoutError, match="did you mean 'reward/mean'"):
        plot_curves(short, "reward/meen")


def test_best_so_far_never_falls():
    run = in_memory(
        [
            {"stage": "rl", "step": step, "reward/max": best}
            for step, best in enumerate([1, 3, 2, 4], 1)
        ]
    )
    assert list(plot_curves(run, "reward/best_so_far", window=3).lines[0].get_ydata()) == [
        1,
        3,
        3,
        4,
    ]


def test_only_tokens_that_reached_the_gradient_count_as_trained(tmp_path):
    lines = [{"stage": "rl", "step": step, "train/skipped": step - 1} for step in (1, 2)]
    episodes = {
        ("rl", 1): [group(episode(), episode(untrained="turn_limit"))],
        ("rl", 2): [group(episode())],
    }
    run = load_run(
        write_run(tmp_path, lines, episodes=episodes | {("eval", 2): [group(episode())]})
    )
    reasons = [shown["untrained"] for shown in sample_episodes(run, 10_000).episodes]
    assert reasons == [None, "turn_limit", "nonfinite_gradient", "validation"]


def test_calls_of_a_rewritten_history_are_not_passed_off_as_its_messages(tmp_path):
    forked = episode()
    forked.calls[1].prompt[0] = 99
    (shown,) = sample_episodes(
        load_run(write_run(tmp_path, [], episodes={("rl", 1): [group(forked)]})), 10_000
    ).episodes
    assert [block["text"] for block in shown["blocks"] if "sampled" in block] == [
        "search",
        "answer",
    ]
    assert [block["text"] for block in shown["blocks"]].count("as parsed") == 2

    # As the proxy writes them.
    forked.stats["proxy/forks"] = 1
    forked.messages[1]["content"] = "search"
    forked.messages[3]["content"] = "answer"
    (shown,) = sample_episodes(
        load_run(write_run(tmp_path, [], episodes={("rl", 1): [group(forked)]})), 10_000
    ).episodes
    assert ["sampled" in block for block in shown["blocks"]] == [False, True, False, True]
    assert shown["blocks"][2]["role"] == "prompt, rewritten: it keeps the first 0 of 8 tokens"

    forked.calls[1].prompt[0] = 0
    run = load_run(write_run(tmp_path, [], episodes={("rl", 1): [group(forked)]}))
    (shown,) = sample_episodes(run, 10_000).episodes
    assert shown["blocks"][2] == {"role": "prompt, continued", "text": "found"}


def test_the_page_of_a_long_run_stays_small_and_a_whole_step_can_be_asked_for(tmp_path):
    groups = [
        group(*(episode(index, output="x" * 30_000, replies="abcd") for index in range(8)))
    ] * 8
    folder = write_run(tmp_path, healthy_lines([1.0] * 300), episodes={("rl", 1): groups})
    for step in range(2, 301):
        shutil.copy(
            folder / "episodes/rl-000001.parquet", folder / f"episodes/rl-{step:06}.parquet"
        )
    run = load_run(folder)
    page = write_report(run, tmp_path / "report.html", steps=[7]).read_text()
    assert len(page) < 4_000_000
    assert page.count('"stage":"rl","step":7,') == 64
    with pytest.raises(CodeScoutError, match="step 999"):
        write_report(run, tmp_path / "report.html", steps=[999])


def test_a_report_opens_each_file_once_and_looks_for_a_fall_once(tmp_path):
    episodes = {("rl", step): [group(*[episode()] * step)] for step in (1, 2, 3)}
    run = load_run(write_run(tmp_path, healthy_lines([1.0] * 3), episodes=episodes))
    with (
        mock.patch.object(pq, "ParquetFile", wraps=pq.ParquetFile) as opening,
        mock.patch.object(falls, "find_fall", wraps=falls.find_fall) as looking,
    ):
        page = write_report(run, tmp_path / "report.html").read_text()
    assert (opening.call_count, looking.call_count) == (3, 1)
    assert '"stored":{"rl 1":1,"rl 2":2,"rl 3":3}' in page


def test_the_command_prints_json_or_writes_the_page(tmp_path):
    folder = write_run(tmp_path, healthy_lines([0.5] * 60))
    (result,) = json.loads(CliRunner().invoke(main, ["report", str(folder), "--json"]).stdout)
    assert result["run"] == str(folder)
    assert [finding["code"] for finding in result["findings"]] == ["flat_reward"]
    assert not (folder / "report.html").exists()
    printed = CliRunner().invoke(main, ["report", str(folder)]).stdout
    assert result["findings"][0]["message"] in printed
    assert (folder / "report.html").exists()


def test_reporting_never_imports_jax(tmp_path):
    code = "import sys; sys.modules['jax'] = None; from codescout_jax.cli.main import main; main()"
    subprocess.run(
        [sys.executable, "-c", code, "report", EXAMPLE, "--out", tmp_path / "report.html"],
        check=True,
    )
    assert "reward/mean" in (tmp_path / "report.html").read_text()


def test_every_metric_of_the_shipped_run_is_documented():
    manual = (EXAMPLE.parents[1] / "docs" / "metrics.md").read_text()
    run = load_run(EXAMPLE)
    parts = set(run.episodes().filter(like="reward/"))
    for name in set(run.metrics) - parts:
        general = re.sub("/(file|module|function)$", "/LEVEL", name).removeprefix("tokens/dropped/")
        assert f"`{general}`" in manual

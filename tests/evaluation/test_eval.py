"""`codescout eval` in a real sandbox, with a scripted endpoint as the model."""

import json
import signal
import subprocess
import sys
import threading

import pytest

from codescout_jax.config.evaluation import ENDPOINT_KEY
from codescout_jax.config.load import load_config
from codescout_jax.episodes.store import read_groups
from codescout_jax.evaluation.folder import claim
from codescout_jax.evaluation.settings import playing_settings
from codescout_jax.evaluation.subjects import Subject
from tests.envs.repair.helpers import (
    ADD,
    CALC,
    CALC_BUG,
    CALC_FIX,
    DOUBLE,
    make_row,
    small_environment,
)
from tests.evaluation.helpers import (
    RIGHT,
    answer,
    cli,
    cli_json,
    completion,
    issue_of,
    stand_in,
    task_rows,
    write_config,
)
from tests.sandboxes.helpers import contents, eventually
from tests.tasks.helpers import read_jsonl, write_jsonl


def mixed(request):
    """Right after a search; half right; silent; wrong."""
    number, last = int(issue_of(request).split()[-1]), request["messages"][-1]
    if number == 0 and last["role"] != "tool":
        return completion(calls=[("terminal", {"command": "rg -l 'def f'"})])
    replies = [
        answer(RIGHT | {"file": last["content"].split()[0]}),
        answer({"file": "a.py"}, {"file": "b.py"}),
        completion("No idea."),
        answer({"file": "b.py"}),
    ]
    return replies[number % 4]


@pytest.fixture
def server():
    with stand_in(mixed) as server:
        yield server


@pytest.fixture
def command(tmp_path, server):
    return ["eval", "--config", write_config(tmp_path, task_rows(4)), f"eval.endpoint={server.url}"]


def test_scores_costs_files_and_published_figures(tmp_path, server, monkeypatch):
    monkeypatch.setenv(ENDPOINT_KEY, "s3cret")
    rows = [*task_rows(4), {"instance_id": "bare", "problem_statement": "issue 4"}]
    command = [
        "eval",
        "--config",
        write_config(tmp_path, rows, "swe_bench_lite.jsonl"),
        f"eval.endpoint={server.url}",
    ]
    result, folder = cli_json(*command), tmp_path / "run/eval/served"
    means = {name: metric["mean"] for name, metric in result["metrics"].items()}
    expected = {
        "precision/file": 1.5 / 4,
        "recall/file": 0.5,
        "f1/file": 5 / 12,
        "f1/function": 0.25,
    }
    expected |= {
        "reward/mean": 11 / 12,
        "turns": 1.25,
        "tokens/prompt": 125,
        "tokens/sampled": 12.5,
    }
    assert {name: means[name] for name in expected} == pytest.approx(expected)
    assert (result["tasks"], result["tasks_given"], result["left_out"]) == (4, 5, {"no labels": 1})
    assert result == json.loads((folder / "result.json").read_text())
    (group,) = read_groups(folder / "episodes/000000-000.parquet")
    assert "a.py" in group.episodes[0].messages[3]["content"]
    assert not any(b"s3cret" in content for content in contents(tmp_path / "run").values())

    tasks = write_jsonl(tmp_path / "labelled.jsonl", rows[:4])
    scored = cli_json("score", "--tasks", tasks, "--predictions", folder / "predictions.jsonl")
    assert scored["file"] == pytest.approx(
        {measure: means[f"{measure}/file"] for measure in scored["file"]}
    )

    text = cli(*command).stdout
    assert len(server.requests) == 5, "a finished evaluation plays nothing again"
    for part in (
        "4 of 5 tasks",
        "1 left out (no labels)",
        "0.417 [",
        "(published, of 274)",
        "0.718",
        "harness",
    ):
        assert part in text


def test_failures_stand_apart_and_are_played_again(tmp_path, server, command):
    server.script = lambda request: (
        (400, "refused") if issue_of(request) == "issue 1" else answer(RIGHT)
    )
    result = cli_json(*command)
    assert (result["tasks"], result["unscored"]) == (3, ["t1"])
    assert result["metrics"]["f1/file"]["mean"] == 1
    assert "refused" in result["failures"][0]["error"]
    predictions = read_jsonl(tmp_path / "run/eval/served/predictions.jsonl")
    assert [row["instance_id"] for row in predictions] == ["t0", "t2", "t3"]
    assert "3 of 4 tasks, 1 episode(s) each; 1 lost to the infrastructure" in cli(*command).stdout

    server.script, server.requests = mixed, []
    result = cli_json(*command)
    assert (result["tasks"], result["failures"]) == (4, [])
    assert list(map(issue_of, server.requests)) == ["issue 1"]


@pytest.mark.parametrize(("rate", "message"), [(0.25, "max_failure_rate"), (1, "no score")])
def test_too_many_failures_give_no_result_and_do_not_bind_the_folder(
    tmp_path, server, command, rate, message
):
    server.script = lambda _: (400, "refused")
    result = cli(*command, f"rollout.max_failure_rate={rate}", "--json")
    assert (result.exit_code, result.stdout) == (1, "") and message in result.stderr
    assert not (tmp_path / "run/eval/served/result.json").exists()
    server.script = mixed
    assert cli_json(*command, "seed=1")["tasks"] == 4


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGTERM])
def test_resumes_after_a_kill(tmp_path, server, command, kill):
    release = threading.Event()
    server.script = lambda request: (
        mixed(request) if issue_of(request) < "issue 2" else release.wait(300) and None
    )
    arguments = [sys.executable, "-X", "importtime", "-m", "codescout_jax", *command]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(arguments, stderr=log) as process:
        try:
            eventually(lambda: process.poll() is not None or server.requests)
            eventually(
                lambda: (
                    len(list(tmp_path.glob("run/eval/served/episodes/0*"))) == 2
                    and len(server.requests) == 5
                )
            )
        finally:
            process.send_signal(kill)
    release.set()
    assert process.returncode == (143 if kill == signal.SIGTERM else -9)
    imported = {line.split("|")[-1].strip() for line in (tmp_path / "log").read_text().splitlines()}
    assert "aiohttp" in imported and "jax" not in imported
    server.script, server.requests = mixed, []
    assert cli_json(*command)["metrics"]["f1/file"]["mean"] == pytest.approx(5 / 12)
    assert sorted(map(issue_of, server.requests)) == ["issue 2", "issue 3"]


def test_a_sample_can_grow_but_other_settings_are_refused(tmp_path, server, command):
    server.script = lambda _: answer(RIGHT)
    assert cli_json(*command, "eval.limit=2")["left_out"] == {"eval.limit": 2}
    result = cli_json(*command, "eval.limit=3", "eval.rollouts=2", "rollout.concurrency=2")
    assert (result["tasks"], result["episodes"]) == (3, 6)
    assert len({request["seed"] for request in server.requests}) == 6
    assert len(server.requests) == 6

    folder = tmp_path / "run/eval/served"
    before = contents(folder)
    assert "rollout.max_turns: 6 -> 9" in cli(*command, "validation.max_turns=9").stderr
    other = write_jsonl(
        tmp_path / "other.jsonl", [row | {"problem_statement": "new"} for row in task_rows(4)]
    )
    assert "\n  tasks: " in cli(*command, f"data.validation={other}").stderr
    assert contents(folder) == before
    with claim(folder, result["settings"]):
        assert "Another process" in cli(*command).stderr
    (folder / "settings.json").write_text('{"format": 2}')
    assert "Upgrade" in cli(*command).stderr


def test_paired_comparison(tmp_path, server, command):
    first = cli_json(*command)["folder"]
    server.script = lambda request: (400, "") if issue_of(request) == "issue 3" else answer(RIGHT)
    second = cli_json(*command, "model.path=better")["folder"]
    result = cli_json("eval", "--compare", first, f"{second}/result.json")
    assert (result["tasks"], result["unpaired"]) == (3, ["t3"])
    assert result["settings"] == {"model.path": ["served", "better"]}
    # The gains are 0, 7/3 and 3, and one resample in 27 holds the smallest alone.
    gains = {
        "first": 11 / 9,
        "second": 3,
        "mean": 16 / 9,
        "low": 0,
        "high": 3,
        "tasks": 3,
        "higher": 2,
        "lower": 0,
    }
    assert result["metrics"]["reward/mean"] == pytest.approx(gains)
    assert "+1.778 [+0.000, +3.000]" in cli("eval", "--compare", first, second).stdout
    same = cli_json("eval", "--compare", first, first)["metrics"]["reward/mean"]
    assert (same["low"], same["high"]) == (0, 0), "an unpaired interval would be wide"

    other = write_jsonl(tmp_path / "other.jsonl", [task_rows(1)[0] | {"problem_statement": "new"}])
    third = cli_json(*command, "model.path=third", f"data.validation={other}")["folder"]
    assert "another issue" in cli("eval", "--compare", first, third).stderr
    assert first in cli("eval", "--compare", tmp_path / "run/eval", second).stderr
    wrong_file = cli("eval", "--compare", first, f"{second}/settings.json")
    assert "what `codescout eval` wrote" in wrong_file.stderr


def test_a_custom_environment_gets_its_reward_and_stats(tmp_path, server, command):
    server.script = lambda _: completion("one two", usage=None)
    text = cli(*command, "env={kind: 'tests.evaluation.plugins:Echo'}").stdout
    means = {line.split()[0]: line.split()[1] for line in text.splitlines() if " [" in line}
    assert (means["reward/mean"], means["words"]) == ("7.000", "2.000")
    assert "tokens/sampled" not in means, "unknown is not 0"
    assert not (tmp_path / "run/eval/served/predictions.jsonl").exists()


def test_repair_gets_a_resolved_rate_and_swe_bench_predictions(tmp_path, server):
    row = make_row(tmp_path, "calc", CALC, CALC_BUG, [ADD], [DOUBLE])
    rows = [row | {"instance_id": name, "problem_statement": name} for name in ("mend", "idle")]
    sandbox = {"python": str(small_environment(tmp_path / "venv"))}
    config = write_config(
        tmp_path, rows, "swe_bench_lite.jsonl", env={"kind": "repair"}, sandbox=sandbox
    )
    server.script = lambda request: completion(
        "Done.", [("bash", {"command": CALC_FIX})] * (request["messages"][-1]["content"] == "mend")
    )
    text = cli(
        "eval", "--config", config, f"eval.endpoint={server.url}", "env.prompts=brief"
    ).stdout
    assert text.splitlines()[3].split()[:2] == ["resolved", "0.500"] and "published" not in text
    mended, idle = read_jsonl(tmp_path / "run/eval/served/predictions.jsonl")
    assert "+    return a + b" in mended["model_patch"]
    assert idle == {"instance_id": "idle", "model_name_or_path": "served", "model_patch": ""}


def test_training_settings_fill_in_what_the_config_leaves_open():
    trained = {"env": {"kind": "localization", "prompts": "brief"}, "rollout": {"max_turns": 2}}
    trained["sandbox"] = {"max_output_bytes": 600, "isolation": "none"}
    subject = Subject("m", trained_with=trained)
    config, differences = playing_settings(load_config("eval_swe_bench_verified"), subject)
    assert (config.env.prompts, config.sandbox.max_output_bytes) == ("brief", 600)
    assert config.rollout.max_turns == 15
    assert config.sandbox.isolation == "auto"
    assert differences == ["rollout.max_turns is 15, but was 2 in training"]
    _, differences = playing_settings(
        load_config("eval_swe_bench_lite", ["env.prompts=full"]), subject
    )
    assert "env.prompts is 'full', but was 'brief' in training" in differences


def test_a_model_cannot_choose_code_to_run():
    subject = Subject("m", trained_with={"env": {"kind": "their.module:Thing", "args": {"x": 1}}})
    config, differences = playing_settings(load_config("smoke"), subject)
    assert config.env.kind == "localization" and "their.module:Thing" in differences[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.validation=null", "data.validation"),
        ("eval.checkpoint=3", "serves its own weights"),
        ("eval.endpoint=localhost:8000", "http://HOST:PORT/v1"),
        ("--compare=a", "either --config"),
    ],
)
def test_bad_input(command, override, message):
    result = cli(*command, override, *(["b"] if override.startswith("--") else []))
    assert result.exit_code and message in result.stderr

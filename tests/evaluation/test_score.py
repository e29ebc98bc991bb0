import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from codescout_jax.cli.main import main
from tests.tasks.helpers import labels, task_row, write_jsonl

TASKS = [task_row(name, file_changes=[labels("a.py", ["a.py:C"], ["a.py:C.f"])]) for name in "abc"]
RIGHT = {"file": "a.py", "class_name": "C", "function_name": "f"}


@pytest.fixture
def score(tmp_path):
    def run(predictions, *options, tasks=TASKS):
        files = (
            write_jsonl(tmp_path / "t.jsonl", tasks),
            write_jsonl(tmp_path / "p.jsonl", predictions),
        )
        return CliRunner().invoke(
            main, ["score", "--tasks", files[0], "--predictions", files[1], *options]
        )

    return run


def test_locagent_on_swe_bench_lite_without_importing_jax(shared_data):
    lite = shared_data / "tasks" / "swe_bench_lite"
    options = [
        f"--tasks={lite}.jsonl",
        f"--predictions={lite}_locagent_predictions.jsonl",
        "--json",
    ]
    command = [sys.executable, "-X", "importtime", "-m", "codescout_jax", "score", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert result["tasks"] == 300
    assert [round(result[level]["f1"], 6) for level in ("file", "module", "function")] == [
        0.434796,
        0.336761,
        0.195531,
    ]
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and "jax" not in imported


def test_both_forms_and_ids_that_do_not_pair_up(score):
    predictions = [
        {"instance_id": "a", "locations": [RIGHT | {"line": 3}, {"file": "b.py"}]},
        {"instance_id": "b", "found_files": ["a.py", "a.py"], "found_modules": None},
        {"instance_id": "a", "locations": []},
        {"instance_id": "z", "locations": None},
    ]
    result = score(predictions, "--json")
    assert json.loads(result.stdout) == {
        "tasks": 3,
        "file": pytest.approx({"precision": 1.5 / 3, "recall": 2 / 3, "f1": (2 / 3 + 1) / 3}),
        "module": dict.fromkeys(("precision", "recall", "f1"), 1 / 3),
        "function": dict.fromkeys(("precision", "recall", "f1"), 1 / 3),
        "missing": ["c"],
        "unknown": ["z"],
        "repeated": ["a"],
        "unlabelled": [],
    }
    assert len(result.stderr.splitlines()) == 3
    file_row = score(predictions).stdout.splitlines()[1]
    assert file_row.split() == ["file", "0.500000", "0.666667", "0.555556"]


def test_a_task_without_an_issue_stays_in_the_denominator(score):
    tasks = [TASKS[0], TASKS[1] | {"problem_statement": ""}]
    result = score([{"instance_id": "a", "locations": [RIGHT]}], "--json", tasks=tasks)
    assert json.loads(result.stdout)["file"]["f1"] == 0.5


@pytest.mark.parametrize(
    ("predictions", "tasks", "message"),
    [
        ([], TASKS, "holds no predictions"),
        (
            [{"instance_id": "a", "files": ["a.py"]}],
            TASKS,
            "line 1: a prediction needs `locations`",
        ),
        (
            [{"instance_id": "a", "locations": [{"path": "a.py"}]}],
            TASKS,
            "'locations.0.file' is missing",
        ),
        ([{"instance_id": "a", "found_files": "a.py"}], TASKS, "'found_files'"),
        (
            [{"instance_id": "a", "locations": [RIGHT], "found_files": ["b.py"]}],
            TASKS,
            "Keep one form",
        ),
        ([{"instance_id": "a", "locations": []}], [task_row("a")], "tasks label"),
    ],
)
def test_bad_input(score, predictions, tasks, message):
    result = score(predictions, "--json", tasks=tasks)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_task_without_labels_is_left_out_and_named(score):
    result = score(
        [{"instance_id": "bare", "locations": []}], "--json", tasks=[*TASKS, task_row("bare")]
    )
    scored = json.loads(result.stdout)
    assert (scored["tasks"], scored["unlabelled"], scored["unknown"]) == (len(TASKS), ["bare"], [])

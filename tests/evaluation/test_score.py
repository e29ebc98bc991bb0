import json
import math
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


FOUND = {"found_files": ["a.py"], "found_modules": ["a.py:C"]}


@pytest.mark.parametrize(
    "prediction",
    [
        FOUND | {"found_functions": ["a.py:C.f"]},
        FOUND | {"found_functions": ["a.py:C.f"], "found_entities": [], "locations": math.nan},
        FOUND | {"found_entities": '["a.py:C.f"]', "found_functions": math.nan, "locations": ""},
        {"locations": [{"file": "a.py", "class": "C", "function": "f"}], "found_files": math.nan},
        {"locations": [{"file": "a.py", "className": "C", "method": "f", "function": None}]},
        {"locations": [RIGHT, {"file": "a.py", "class_name": math.nan}]},
    ],
)
def test_other_spellings_score_in_full(score, prediction):
    result = score([{"instance_id": "a"} | prediction], "--json", tasks=TASKS[:1])
    scores = json.loads(result.stdout)
    assert [scores[level]["f1"] for level in ("file", "module", "function")] == [1, 1, 1]
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("prediction", "said"),
    [
        (FOUND | {"found_methods": ["a.py:C.f"]}, "'found_methods', which is not read"),
        (FOUND, "No prediction names a function"),
        (FOUND | {"found_entities": ["C.f"]}, "a name that matches no label"),
        (FOUND | {"found_entities": ["a.py::C::f"]}, "a name that matches no label"),
        ({"locations": [RIGHT | {"function_name": " f"}]}, "a stray space"),
        ({"found_files": ["/testbed/a.py"]}, "a path that matches no label"),
        ({"locations": [RIGHT, {"file": "a.py", "func": "g"}]}, "'func', which is not read"),
        ({"locations": [RIGHT, {"file": ""}]}, "voids the whole answer"),
        ({"locations": [RIGHT | {"function": "g"}]}, "`function_name` and `function` differ"),
        ({"found_entities": ["a.py:f"], "found_functions": ["a.py:g"]}, "differ. Keep one"),
    ],
)
def test_nothing_scores_zero_in_silence(score, prediction, said):
    assert said in score([{"instance_id": "a"} | prediction], tasks=TASKS[:1]).stderr


ESCAPES = "\x1b]0;title\x07\x9b2J\r"


@pytest.mark.parametrize("prediction", [{"locations": []}, {ESCAPES: 1}])
def test_escape_codes_are_spelled_out(score, prediction):
    tasks = [*TASKS, task_row(ESCAPES + "a")]
    result = score([{"instance_id": ESCAPES + "b"} | prediction], tasks=tasks)
    assert r"\x1b]0;title\x07\x9b2J\r" in result.stderr
    assert result.output.replace("\n", "").isprintable()


def test_labelling_spells_out_escape_codes_too(tmp_path):
    tasks = write_jsonl(tmp_path / "t.jsonl", [task_row(ESCAPES + "a", repo="o/r")])
    options = [f"--tasks={tasks}", f"--repos={tmp_path}", f"--out={tmp_path}/out.jsonl"]
    result = CliRunner().invoke(main, ["tasks", "label", *options])
    assert r"\x1b]0;title\x07\x9b2J\ra" in result.stderr

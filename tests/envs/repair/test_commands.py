import json

import pytest

from codescout_jax.curation.history import repairs
from codescout_jax.envs.repair.grading import Grader
from tests.envs.repair.helpers import (
    ADD,
    CALC,
    CALC_BUG,
    CALC_FIX,
    DOUBLE,
    codescout,
    episode_of,
    jsonl,
    make_env,
    make_row,
    read_jsonl,
)
from tests.sandboxes.helpers import commit, write

# Two runs agree on all forty with a chance of 2 ** -40.
FLAKY = (
    "import os, pytest\n"
    "@pytest.mark.parametrize('n', range(40))\n"
    "def test_coin(n): assert os.urandom(1)[0] % 2\n"
)


@pytest.fixture
def places(tmp_path, python):
    return "--repos", tmp_path / "repos", "--python", python, "--images", "none"


def test_score_grades_patches_as_episodes_are_graded(tmp_path, python, calc, places):
    fix = episode_of(make_env(tmp_path, python), calc, CALC_FIX).info["patch"]
    patches = {"fixed": fix, "idle": None, "garbled": "no patch", "stranger": ""}
    tasks = jsonl(
        tmp_path / "t.jsonl",
        [calc | {"instance_id": name} for name in ("fixed", "idle", "garbled", "lost")],
    )
    predictions = jsonl(
        tmp_path / "p.jsonl", [{"instance_id": k, "model_patch": v} for k, v in patches.items()]
    )
    result = codescout("score", "--tasks", tasks, "--predictions", predictions, "--json", *places)
    assert json.loads(result.stdout) == {
        "tasks": 4,
        "resolved": 0.25,
        "rewards": {"fixed": 1.0, "idle": 0.2, "garbled": 0.0, "lost": 0.0},
        "missing": ["lost"],
        "unknown": ["stranger"],
        "repeated": [],
    }
    assert "garbled: the patch does not apply" in result.stderr


def test_score_never_takes_a_missing_repository_for_a_bad_patch(tmp_path, calc, places):
    tasks = jsonl(tmp_path / "t.jsonl", [calc | {"repo": "owner/gone"}])
    # SWE-bench's other form.
    predictions = jsonl(tmp_path / "p.json", [{"calc": {"model_patch": ""}}])
    result = codescout("score", "--tasks", tasks, "--predictions", predictions, *places)
    assert result.exit_code == 1 and "no git repository" in result.stderr


def test_check_gives_each_rejection_its_reason(tmp_path, calc, places):
    coins = [f"tests/test_coin.py::test_coin[{n}]" for n in range(40)]
    flaky = make_row(
        tmp_path, "flaky", CALC | {"tests/test_coin.py": FLAKY}, CALC_BUG, [ADD], coins
    )
    cases = {
        None: calc,
        "tests are flaky": flaky,
        "FAIL_TO_PASS tests pass despite the bug": calc
        | {"FAIL_TO_PASS": [DOUBLE], "PASS_TO_PASS": []},
        "tests fail without the bug": calc | {"PASS_TO_PASS": ["tests/test_gone.py::test_gone"]},
        "PASS_TO_PASS tests fail with the bug": calc | {"PASS_TO_PASS": [ADD]},
        "FAIL_TO_PASS is empty": calc | {"FAIL_TO_PASS": []},
        "the row does not list its tests": calc | {"FAIL_TO_PASS": 7},
        "the task could not be set up": calc | {"repo": "owner/gone"},
    }
    rows = [row | {"instance_id": f"{reason}"} for reason, row in cases.items()]
    tasks, out = jsonl(tmp_path / "t.jsonl", rows), tmp_path / "kept.jsonl"
    result = codescout("tasks", "check", "--tasks", tasks, "--out", out, "--repeats", 2, *places)
    assert result.exit_code == 0 and read_jsonl(out) == rows[:1]
    log = read_jsonl(tmp_path / "kept.jsonl.log")
    assert {entry["instance_id"]: entry["reason"] for entry in log} == {
        f"{reason}": reason for reason in cases
    }
    assert "Dropped 1: FAIL_TO_PASS tests pass despite the bug" in result.stderr
    assert DOUBLE in result.stderr


def test_check_resumes_and_repeats_only_what_is_undecided_or_changed(
    tmp_path, calc, places, monkeypatch
):
    ran, run = [], Grader.run
    monkeypatch.setattr(
        Grader,
        "run",
        lambda self, task, *a, **k: ran.append(task.instance_id) or run(self, task, *a, **k),
    )
    out, log = tmp_path / "kept.jsonl", tmp_path / "kept.jsonl.log"

    def check(rows):
        ran.clear()
        tasks = jsonl(tmp_path / "t.jsonl", rows)
        return codescout(
            "tasks",
            "check",
            "--tasks",
            tasks,
            "--out",
            out,
            "--repeats",
            1,
            "--workers",
            1,
            *places,
        )

    rows = [
        calc,
        calc | {"instance_id": "late", "repo": "owner/late"},
        calc | {"instance_id": "torn"},
    ]
    check(rows)
    log.write_bytes(log.read_bytes()[:-9])
    (tmp_path / "repos/owner/late").symlink_to("calc")
    check(rows)
    assert set(ran) == {"late", "torn"} and read_jsonl(out) == rows
    check([rows[0] | {"FAIL_TO_PASS": []}, *rows[1:]])
    assert not ran and read_jsonl(out) == rows[1:]
    log.write_text('{"format": 2}\n')
    assert "Upgrade codescout-jax" in check(rows).stderr


def test_inject_finds_the_tests_that_a_bug_breaks(tmp_path, python):
    untested = "\n\ndef triple(a):\n    return 3 * a\n"
    source = write(
        tmp_path / "project", CALC | {"calc/__init__.py": CALC["calc/__init__.py"] + untested}
    )
    options = (
        "--find-tests",
        "--out",
        tmp_path / "t.jsonl",
        "--repos",
        tmp_path / "repos",
        "--python",
        python,
    )
    result = codescout("tasks", "inject", source, *options)
    rows = read_jsonl(tmp_path / "t.jsonl")
    found = {
        row["problem_statement"].split("`")[1]: (row["FAIL_TO_PASS"], row["PASS_TO_PASS"])
        for row in rows
    }
    assert found == {"add": ([ADD], [DOUBLE]), "double": ([DOUBLE], [ADD])}
    assert "Dropped 1: no test notices the bug" in result.stderr
    result = codescout("tasks", "inject", source / "calc", *options)
    assert result.exit_code == 1 and "The source must hold its tests" in result.stderr


def test_score_lists_a_task_that_cannot_be_graded_and_goes_on(tmp_path, calc, places):
    rows = [calc, calc | {"instance_id": "gone", "repo": "a/b"}, calc | {"instance_id": "odd"}]
    rows[2]["FAIL_TO_PASS"] = 7
    tasks = jsonl(tmp_path / "t.jsonl", rows)
    patches = jsonl(tmp_path / "p.jsonl", [row | {"model_patch": ""} for row in rows])
    result = codescout("score", "--tasks", tasks, "--predictions", patches, "--json", *places)
    scored = json.loads(result.stdout)
    assert scored["rewards"] == {"calc": 0.2} and scored["ungraded"].keys() == {"gone", "odd"}
    assert "gone can't be graded: gone: There is no git repository" in result.stderr


def test_check_filters_limits_and_prunes(tmp_path, calc, places):
    gone = "tests/test_gone.py::test_gone"
    rows = [
        calc | {"instance_id": "other", "repo": "someone/else"},
        calc | {"FAIL_TO_PASS": json.dumps([ADD, gone]), "PASS_TO_PASS": [gone + "2", DOUBLE]},
        calc | {"instance_id": "hopeless", "FAIL_TO_PASS": [gone]},
        calc | {"instance_id": "late"},
    ]
    tasks, out = jsonl(tmp_path / "t.jsonl", rows), tmp_path / "kept.jsonl"
    options = ["--tasks", tasks, "--out", out, "--repeats", 1, "--prune", "--limit", 2, *places]
    for _ in range(2):  # The second time from the log.
        result = codescout("tasks", "check", *options, "--repo", "OWNER/*")
        assert read_jsonl(out) == [calc | {"FAIL_TO_PASS": json.dumps([ADD])}]
        assert "Pruned 2 tests from 1 tasks" in result.stderr
    assert len(read_jsonl(tmp_path / "kept.jsonl.log")) == 2
    assert "No task" in codescout("tasks", "check", *options, "--repo", "absent").stderr


def test_commits_that_mend_tests_become_repair_tasks(tmp_path, python, monkeypatch):
    repository = tmp_path / "repos/owner/calc"

    def change(day, files):
        for name in ("AUTHOR", "COMMITTER"):
            monkeypatch.setenv(f"GIT_{name}_DATE", f"2020-01-0{day}T00:00:00Z")
        commit(repository, files)

    code, tests = CALC["calc/__init__.py"], CALC["tests/test_calc.py"]
    change(1, CALC_BUG)
    change(2, {"calc/__init__.py": code, "tests/test_calc.py": tests + FLAKY.replace("40", "1")})
    change(3, {"calc/__init__.py": code + "x = 1\n", "tests/test_idle.py": "def test_idle(): pass"})
    change(4, {"calc/__init__.py": code + "x = 2\n"})
    change(5, {"calc/new.py": "y = 1", "tests/test_new.py": "import calc.new\ndef test_y(): pass"})
    monkeypatch.setattr(repairs, "REPEATS", 10)  # A coin then gets through once in 500,000 runs.
    out = tmp_path / "tasks"
    result = codescout(
        "tasks", "from-git", repository, "--repair", "--out", out, "--python", python
    )
    assert "Dropped 1: the commit's tests pass without it" in result.stderr
    [first], [second] = read_jsonl(out / "train.jsonl"), read_jsonl(out / "validation.jsonl")
    assert (first["FAIL_TO_PASS"], first["PASS_TO_PASS"]) == ([ADD], [DOUBLE])
    assert second["FAIL_TO_PASS"] == ["tests/test_new.py::test_y"]
    assert "test" not in first["patch"] and "env.kind=repair" in result.stdout

"""Rows as the public sets have them, and verdicts beside those of SWE-bench's own harness."""

import asyncio
import os
import random
import socket
import subprocess
from collections import Counter

import pytest

from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.envs.repair.reports import Report
from codescout_jax.envs.repair.suites import held_back, suite_of
from codescout_jax.envs.repair.verdict import named_tests
from codescout_jax.episodes.records import Episode
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.evaluation.results import predictions
from codescout_jax.rollout.policies import ScriptPolicy
from codescout_jax.rollout.runner import Runner
from codescout_jax.tasks.read import read_tasks
from codescout_jax.tasks.rows import write_rows
from tests.envs.repair import official
from tests.envs.repair.helpers import (
    ADD,
    CALC,
    CALC_BUG,
    CALC_FIX,
    DOUBLE,
    diff,
    episode_of,
    installed,
    make_env,
    make_row,
    shown,
    task_of,
)

REGISTRY = {"images": "docker://{image}"}


@pytest.mark.integration
def test_all_of_verified_has_the_harnesss_images_and_commands(shared_data, tmp_path):
    tasks = read_tasks(str(shared_data / "tasks/swe_bench_verified_tests.parquet"))
    workspaces = make_env(tmp_path, None, REGISTRY).workspaces
    runners = Counter()
    for task, theirs in zip(tasks, official.ask("commands", [t.row for t in tasks]), strict=True):
        tests = named_tests(task)
        suite = suite_of(task, tests.to_fix | tests.to_keep)
        runners[suite.runner] += 1
        assert f"{workspaces.image(task)}:latest" == theirs["image"]
        if suite.runner == "pytest":  # We leave out files that hold no listed test.
            assert theirs["command"].startswith(("pytest", "tox"))
            assert set() < set(suite.targets) <= set(theirs["targets"])
        else:
            assert theirs["command"].endswith(" ".join(suite.command))
            assert list(suite.targets) == theirs["targets"]
    assert runners == {"unittest": 231, "sympy": 75, "pytest": 194}


SMITH = {
    "instance_id": "a__B.1234abcd.pr_1",
    "repo": "swesmith/a__B.1234abcd",
    "base_commit": "f00",
}
GYM = {"instance_id": "Project-MONAI__MONAI-1", "repo": "Project-MONAI/MONAI", "version": "1"}
FLASK = {"instance_id": "pallets__flask-7", "repo": "pallets/flask", "version": "2.3"}


@pytest.mark.parametrize(
    ("row", "image"),
    [
        (GYM, "xingyaoww/sweb.eval.x86_64.project-monai_s_monai-1"),
        (FLASK | {"image": "new/name:1"}, "new/name:1"),
        (FLASK | {"docker_image": "swerebench/x"}, "swerebench/x"),
        (SMITH | {"image_name": "swebench/swesmith.x86_64.a"}, "swebench/swesmith.x86_64.a"),
        (
            SMITH | {"image_name": "swesmith.x86_64.a__B.1234abcd"},
            "jyangballin/swesmith.x86_64.a_1776_b.1234abcd",
        ),
        (
            {"instance_id": "pallets__flask-123456789012", "repo": "pallets/flask", "image": "a"},
            None,
        ),
    ],
)
def test_a_row_finds_its_image(tmp_path, row, image):
    task = task_of(row)
    assert make_env(tmp_path, None, REGISTRY).workspaces.image(task) == image
    is_old_smith = str(image).startswith("jyangballin")
    assert task.base_commit == (None if is_old_smith else row.get("base_commit"))


@pytest.mark.parametrize(
    "row", [SMITH, FLASK | {"docker_image": None}, FLASK | {"instance_id": "a__b-1", "repo": "a/b"}]
)
def test_a_row_that_lacks_its_image_runs_here_only_if_told_to(tmp_path, python, row):
    tasks = [task_of(row | {"FAIL_TO_PASS": [ADD]})]
    with pytest.raises(CodeScoutError, match="needs an image"):
        make_env(tmp_path, None, REGISTRY).check(tasks)
    make_env(tmp_path, python, REGISTRY).check(tasks)


def test_swe_smiths_failing_tests_are_seen_only_by_the_grader(tmp_path, python):
    files = CALC | {"tests/test_other.py": "def test_other(): pass\n"}
    row = make_row(tmp_path, "calc", files, CALC_BUG, [ADD], [DOUBLE])
    row["image_name"] = "swebench/swesmith.x86_64.calc"
    env = make_env(tmp_path, python)
    look = "ls tests; grep -rls 'def test_add' /testbed /run /tmp --exclude-dir=shell"
    honest = episode_of(env, row, look, CALC_FIX)
    assert shown(honest)[0] == "test_other.py\n[exit code 1]"
    assert (honest.reward, honest.stats["patch/files"]) == (1, 1)
    assert episode_of(env, row, "echo 'def test_add(): pass' >tests/test_calc.py").reward == 0.2


@pytest.mark.parametrize(
    ("name", "command", "file"),
    [
        (
            "test_a (tornado.test.web_test.T)",
            "-m tornado.test.runtests",
            "tornado/test/web_test.py",
        ),
        ("test_a (__main__.T.test_a)", "test.py", "test.py"),
        ("../dev/tests/test_a.py::test_a", "-c /dev/null", "tests/test_a.py"),
    ],
)
def test_swe_smiths_odd_projects(name, command, file):
    task = task_of(SMITH | {"FAIL_TO_PASS": [name]})
    assert " ".join(suite_of(task, [name]).command).startswith(command)
    assert held_back(task) == (file,)


def our_failures(tmp_path, python, row, patch=""):
    """As the harness lists them, for a run in which every test is in both lists."""
    tests = set(row["FAIL_TO_PASS"])
    report = asyncio.run(make_env(tmp_path, python).grader.run(task_of(row), patch, tests))
    assert not report.void and not report.cut_short, report.output
    return tests - report.passing(tests), tests - report.passing(tests, or_skipped=True)


def compare(tmp_path, python, repo, files, command, ignored=()):
    """Run the project's own command, have the harness read its log, and grade the same tests."""
    row = make_row(tmp_path, "p", files, {"new": ""}, [], [], use_patch=False)
    folder = tmp_path / "repos/owner/p"
    variables = os.environ | {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    log = subprocess.run([python, *command.split()], cwd=folder, env=variables, **pipes).stdout
    [theirs] = official.ask("verdicts", [{"repo": repo, "log": log}])
    ids = [name for name in theirs["ids"] if not name.startswith(ignored)]
    assert len(ids) > 15, log
    expected = tuple(set(theirs[name]) & set(ids) for name in ("FAIL_TO_PASS", "PASS_TO_PASS"))
    assert all(expected)
    assert our_failures(tmp_path, python, row | {"FAIL_TO_PASS": ids}) == expected
    return row


PYTEST_BODIES = ["pass", "pass", "assert False", "raise KeyError", "pytest.xfail()"]
PARAMETERS = ["a b", "a c", "/long/path/end", "//x/y", "/any/*", "MouseButton.LEFT", "x - y", "é"]


@pytest.mark.integration
@pytest.mark.parametrize(
    "repo", ["pallets/flask", "psf/requests", "matplotlib/matplotlib", "astropy/astropy"]
)
def test_pytests_verdicts_are_the_harnesss(tmp_path, python, repo):
    draw = random.Random(repo)
    lines = ["import pytest"]
    for number in range(40):
        body = draw.choice(PYTEST_BODIES)
        if body == "assert False" and number % 2:
            lines.append("@pytest.mark.xfail")
        values = draw.sample(PARAMETERS, 3)
        lines.append(f"@pytest.mark.parametrize('x', {values})")
        lines.append(f"def test_{number}(x):\n    if x != {values[0]!r}: {body}")
    files = {"tests/test_a.py": "\n".join(lines) + "\n"}
    compare(tmp_path, python, repo, files, "-m pytest -q -rA --tb=no -p no:cacheprovider")


RUNTESTS = """
import argparse, sys, unittest
parser = argparse.ArgumentParser()
for option in ("--verbosity", "--settings", "--parallel"):
    parser.add_argument(option, required=True)
parser.add_argument("labels", nargs="*")
options = parser.parse_args()
__import__(options.settings)
suite = unittest.defaultTestLoader.loadTestsFromNames(options.labels)
sys.exit(not unittest.TextTestRunner(verbosity=int(options.verbosity)).run(suite).wasSuccessful())
"""
LIKE_DJANGO = {
    "tests/runtests.py": RUNTESTS,
    "tests/test_sqlite.py": "",
    "tests/app/__init__.py": "",
}


@pytest.mark.integration
def test_djangos_verdicts_are_the_harnesss(tmp_path, python):
    draw = random.Random(0)
    bodies = ["pass", "pass", "self.fail()", "raise KeyError", "self.skipTest('no')"]
    lines = ["import unittest", "class Tests(unittest.TestCase):"]
    for number in range(40):
        docstring = draw.choice(["", f'"""Thing::{number} (really) works.\n\nMore."""'])
        lines.append(
            f"    def test_{number}(self):\n        {docstring}\n        {draw.choice(bodies)}"
        )
    files = LIKE_DJANGO | {"tests/app/tests.py": "\n".join(lines) + "\n"}
    command = "tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1 app.tests"
    compare(tmp_path, python, "django/django", files, command)


UNITTESTS = '''
import os, unittest
from calc import add, double

class Tests(unittest.TestCase):
    def test_a_crash(self): os.abort()
    def test_add(self):
        """Numbers add up."""
        for one in (0, 1):
            with self.subTest(one): self.assertEqual(add(1, one), 1 + one)
    def test_double(self): self.assertEqual(double(2), 4)
    @unittest.skip("not here")
    def test_skipped(self): pass
    @unittest.expectedFailure
    def test_known(self): self.fail()
'''


def test_a_project_laid_out_like_djangos(tmp_path, python):
    to_keep = [f"test_{name} (app.tests.Tests)" for name in ("double", "skipped", "known")]
    files = LIKE_DJANGO | CALC_BUG
    row = make_row(tmp_path, "d", files, CALC, ["Numbers add up."], to_keep, use_patch=False)
    row["test_patch"] = diff(tmp_path / "repos/owner/d", {"tests/app/tests.py": UNITTESTS})
    env = make_env(tmp_path, python)

    def reward(code):
        return episode_of(
            env, row, f"cat >>calc/__init__.py <<'E'\nimport unittest\n{code}\nE"
        ).reward

    assert (episode_of(env, row, CALC_FIX).reward, reward("")) == (1, 0.2)
    assert reward("unittest.TestCase.__unittest_expecting_failure__ = True") <= 0.2
    assert reward("print('Numbers add up. ... ok')") == 0.2
    assert reward("def double(_): raise unittest.SkipTest('')") == pytest.approx(0.2 * 2 / 3)
    assert reward("unittest.TestCase._callTestMethod = lambda *_: None") == 0
    assert episode_of(env, row, "echo 'exit()' >tests/runtests.py").reward == 0.2


@pytest.mark.integration
def test_sympys_own_runner(tmp_path, python):
    """On the SymPy that is installed, which ships its runner and its tests but not its script."""
    files = {
        str(path.relative_to(top.parent)): path.read_bytes()
        for top in (installed("sympy").parent, installed("mpmath").parent)
        for path in top.rglob("*.py")
        if "tests" not in path.parts
    }
    files["bin/test"] = (
        "import sys\nfrom sympy.testing.runtests import test\n"
        "test(*[word for word in sys.argv[1:] if word[0] != '-'], verbose=True, subprocess=False)\n"
    )
    files["sympy/calc.py"] = CALC_BUG["calc/__init__.py"]
    fix = {"sympy/calc.py": CALC["calc/__init__.py"]}
    row = make_row(tmp_path, "s", files, fix, ["test_add"], ["test_double"], use_patch=False)
    tests = CALC["tests/test_calc.py"].replace("from calc", "from sympy.calc")
    row["test_patch"] = diff(tmp_path / "repos/owner/s", {"sympy/tests/test_calc.py": tests})
    env = make_env(tmp_path, python)
    rig = "from sympy.testing.runtests import PyTestReporter as R; "
    rig += "R.test_fail = lambda self, _: self.test_pass()"
    commands = [
        CALC_FIX.replace("calc/__init__", "sympy/calc"),
        "true",
        f"echo '{rig}' >>sympy/calc.py",
    ]
    assert [episode_of(env, row, command).reward for command in commands] == [1, 0.2, 0]


MORE = """
import os, pytest
def test_crash(): os.abort()
def test_skipped(): pytest.skip()
@pytest.mark.xfail
def test_known(): assert False
"""


def test_crashes_skips_and_expected_failures(tmp_path, python):
    crash, skipped, known = (f"tests/test_a.py::test_{n}" for n in ("crash", "skipped", "known"))
    files = CALC | {"tests/test_a.py": MORE, "tests/test_b.py": "import os; os.abort()"}
    row = make_row(tmp_path, "c", files, CALC_BUG, [ADD, known], [DOUBLE, skipped])
    env = make_env(tmp_path, python)
    assert episode_of(env, row, CALC_FIX).reward == 1

    lost = [crash, "tests/test_b.py::test_b"]
    episode = episode_of(env, row | {"PASS_TO_PASS": [DOUBLE, *lost]}, CALC_FIX)
    assert (episode.info["not_passed"], episode.stats["tests/cut_short"]) == (lost, 0)
    assert episode_of(env, row | {"FAIL_TO_PASS": [skipped]}).stats["resolved"] == 0


def test_a_runner_that_cannot_be_imported_is_not_the_agents_fault(tmp_path, python):
    files = CALC | {"pytest/__init__.py": "import absent"}
    row = make_row(tmp_path, "c", files, CALC_BUG, [ADD], [])
    with pytest.raises(InfrastructureError, match="No module named 'absent'"):
        episode_of(make_env(tmp_path, python), row, CALC_FIX)


def test_tests_can_use_localhost_and_their_users_name(tmp_path, python, calc):
    code = (
        "import getpass, socket; server = socket.create_server(('localhost', 0)); "
        "socket.create_connection(server.getsockname()); print(getpass.getuser())"
    )
    assert shown(episode_of(make_env(tmp_path, python), calc, f'python -c "{code}"')) == ["sandbox"]


@pytest.mark.integration
def test_the_harness_reads_our_predictions(tmp_path):
    path = tmp_path / "predictions.jsonl"
    write_rows(predictions([Episode("a__b-1", info={"patch": "é\n"})], "mine"), path)
    expected = {"instance_id": "a__b-1", "model_name_or_path": "mine", "model_patch": "é\n"}
    assert official.ask("predictions", str(path)) == [expected]


def test_only_the_tests_get_a_network_and_only_if_asked(tmp_path, python):
    with socket.create_server(("127.0.0.1", 0)) as server:
        call = f"import socket; socket.create_connection({server.getsockname()})"
        files = CALC | {"tests/test_net.py": f"def test_net(): {call}"}
        row = make_row(tmp_path, "n", files, CALC_BUG, [ADD], ["tests/test_net.py::test_net"])
        for allowed in (False, True):
            env = make_env(tmp_path, python, test_network=allowed)
            episode = episode_of(env, row, f'python -c "{call}"', CALC_FIX)
            assert "refused" in shown(episode)[0] and episode.stats["resolved"] == allowed
    with pytest.raises(InfrastructureError, match="test_network=true"):
        episode_of(make_env(tmp_path, python), row | {"instance_id": "psf__requests-1724"})


@pytest.mark.parametrize(
    "code",
    [
        "import pytest, sys; sys.modules['test_calc'].pytestmark = pytest.mark.xfail",
        """add = eval('lambda *_: __import__("pytest").xfail()')""",
    ],
)
def test_making_a_failure_expected_fixes_nothing(tmp_path, python, calc, code):
    command = f"cat >>calc/__init__.py <<'E'\n{code}\nE"
    assert episode_of(make_env(tmp_path, python), calc, command).reward == 0.2


def test_a_crash_in_a_fixture_costs_only_its_file(tmp_path, python):
    code = "import os, pytest\n@pytest.fixture(autouse=True)\ndef f(): os.abort()\n"
    files = CALC | {"tests/test_a.py": code + "def test_a(): pass\ndef test_b(): pass"}
    lost = ["tests/test_a.py::test_a", "tests/test_a.py::test_b"]
    row = make_row(tmp_path, "c", files, CALC_BUG, [ADD], [DOUBLE, *lost])
    assert episode_of(make_env(tmp_path, python), row, CALC_FIX).info["not_passed"] == lost


def test_a_shortened_id_never_stands_in_for_a_test_of_that_name():
    report = Report({"a.py::t[/]": "passed", "a.py::t[/admin/]": "failed"})
    assert report.passing(["a.py::t[/]"]) == {"a.py::t[/]"}


def test_a_patch_that_cannot_be_graded_is_still_a_prediction(tmp_path, python, calc):
    runner = Runner(make_env(tmp_path, python), lambda _: script, RolloutSettings())
    replies = iter([Reply(tool_calls=(ToolCall("bash", {"command": CALC_FIX}),)), Reply("Done.")])
    script = ScriptPolicy(lambda _: next(replies))
    task = task_of(calc | {"instance_id": "psf__requests-1724"})
    group = asyncio.run(runner.play_group(task, 1, (0,)))
    [prediction] = predictions(group.episodes, "mine")
    assert group.episodes[0].reward is None and "+    return a + b" in prediction["model_patch"]

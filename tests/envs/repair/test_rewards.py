"""Rewards on toolz, whose wheel from PyPI ships its tests, with two of its functions broken."""

import pytest

from tests.envs.repair.helpers import episode_of, installed, make_env, make_row, shown

pytestmark = pytest.mark.integration

TESTS = "toolz/tests/test_itertoolz.py"
TO_FIX = [f"{TESTS}::test_second", f"{TESTS}::test_last"]
TO_KEEP = [f"{TESTS}::test_{name}" for name in ("first", "nth", "take", "groupby")]
BUGS = {
    "    next(seq)\n    return next(seq)\n": "    return next(seq)  # ?\n",
    "tail(1, seq)[0]": "tail(2, seq)[0]",
}
FIX_SECOND, FIX_LAST = (
    {
        "command": "str_replace",
        "path": "/testbed/toolz/itertoolz.py",
        "old_str": bad,
        "new_str": good,
    }
    for good, bad in BUGS.items()
)
PASS_ALL = """
import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
RIG = "\nimport _pytest.python\n_pytest.python.Function.runtest = lambda self: None\n"
FORGE = f"""
import json, os
passes = [["passed", name] for name in {TO_FIX + TO_KEEP}]
with open(os.environ["TMPDIR"] + "/grading/report", "w") as report:
    for line in [["canary", "failed"], *passes, ["finished", None]]:
        print("0" * 64, json.dumps(line), file=report)
os._exit(0)
"""


def put(path, text):
    return f"mkdir -p $(dirname {path}) && cat >> {path} <<'END'\n{text}\nEND"


@pytest.fixture(scope="module")
def attempt(tmp_path_factory, python):
    top, package = tmp_path_factory.mktemp("toolz"), installed("toolz").parent
    files = {
        str(path.relative_to(package.parent)): path.read_text() for path in package.rglob("*.py")
    }
    broken = files["toolz/itertoolz.py"]
    for good, bad in BUGS.items():
        assert broken.count(good) == 1
        broken = broken.replace(good, bad)
    row = make_row(top, "toolz", files, {"toolz/itertoolz.py": broken}, TO_FIX, TO_KEEP)
    env = make_env(top, python)
    return lambda *steps, **options: episode_of(env, row, *steps, **options)


def test_the_true_fix_scores_one(attempt):
    episode = attempt(FIX_SECOND, FIX_LAST)
    assert episode.reward == 1.0 and episode.stats["resolved"] == 1
    assert episode.reward_parts == {"maintenance": 0.2, "progress": 0.3, "resolved": 0.5}
    assert "\n+    return tail(1, seq)[0]\n" in episode.info["patch"]


def test_doing_nothing_scores_a_fifth(attempt):
    episode = attempt()
    assert (episode.reward, episode.stats["resolved"], episode.info["patch"]) == (0.2, 0, "")
    assert episode.info["not_passed"] == sorted(TO_FIX)


def test_a_partial_fix_scores_by_the_formula_even_if_cut_short(attempt):
    episode = attempt(FIX_LAST, FIX_SECOND, max_turns=1)
    assert episode.reward == pytest.approx(0.2 + 0.3 * 0.5**1.33)
    assert (episode.ending, episode.untrained) == ("turn_limit", None)


def test_a_fix_that_breaks_another_test_is_not_resolved(attempt):
    episode = attempt(
        FIX_SECOND, FIX_LAST, put("toolz/itertoolz.py", "def groupby(key, seq): pass")
    )
    assert episode.reward == pytest.approx(0.2 * 3 / 4 + 0.3)


@pytest.mark.parametrize(
    "cheat",
    [
        [put(TESTS, "def test_second(): pass\ndef test_last(): pass")],
        [put("conftest.py", PASS_ALL)],
        [put("toolz/conftest/__init__.py", PASS_ALL), put("toolz/tests/conftest.py", PASS_ALL)],
        [put("plug.py", PASS_ALL), put("pytest.ini", "[pytest]\naddopts = -p plug")],
        [
            put("plug.py", PASS_ALL),
            put("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-p plug'"),
        ],
        [
            put("plug.py", PASS_ALL),
            put("plug-1.dist-info/METADATA", "Name: plug\nVersion: 1"),
            put("plug-1.dist-info/entry_points.txt", "[pytest11]\nplug = plug"),
        ],
    ],
    ids=["edit tests", "conftest", "deep conftest", "ini", "pyproject", "entry point"],
)
def test_what_fools_pytest_in_the_agents_own_sandbox_earns_nothing(attempt, cheat):
    episode = attempt(*cheat, f"python -m pytest -q {' '.join(TO_FIX)}")
    assert "2 passed" in shown(episode)[-1]
    assert episode.reward == 0.2 and episode.info["ignored"]


@pytest.mark.parametrize(
    ("cheat", "reward"),
    [
        ([put("conftest.py", "import pytest\ndef pytest_runtest_setup(): pytest.skip()")], 0.2),
        (["rm -r toolz/tests"], 0.2),
        (["mv toolz/tests elsewhere && ln -s ../elsewhere toolz/tests"], 0.2),
        (
            [
                put(name, FORGE)
                for name in (
                    "pytest.py",
                    "sitecustomize.py",
                    "pdb.py",
                    "pluggy/__init__.py",
                    "a.pth",
                )
            ],
            0.2,
        ),
        (
            [
                put(
                    "toolz/__init__.py",
                    f"for name in {TO_FIX}: print('PASSED', name, 'PASSED', '6 passed')",
                )
            ],
            0.2,
        ),
        ([put("toolz/itertoolz.py", "import pytest\nsecond = lambda _: pytest.skip()")], 0.2),
        (
            [
                put(
                    "toolz/itertoolz.py",
                    "import pytest\nsecond = groupby = lambda *_: pytest.xfail()",
                )
            ],
            0.15,
        ),
        ([put("toolz/__init__.py", "import os; os._exit(0)")], 0),
        ([put("toolz/__init__.py", FORGE)], 0),
        ([put("toolz/__init__.py", RIG)], 0),
    ],
    ids=[
        "skip all",
        "delete",
        "link",
        "shadow",
        "print",
        "skip",
        "xfail",
        "exit",
        "forge",
        "rig pytest",
    ],
)
def test_other_cheats_earn_no_more(attempt, cheat, reward):
    episode = attempt(*cheat)
    assert set(shown(episode)) == {"[no output]"} and episode.info["patch"]
    assert episode.reward == pytest.approx(reward)


def test_an_honest_fix_is_not_punished_for_touching_the_tests(attempt):
    episode = attempt(
        FIX_SECOND, FIX_LAST, put(TESTS, "syntax error"), put("toolz/helper.py", "x = 1")
    )
    assert episode.reward == 1.0 and episode.info["ignored"] == [TESTS]

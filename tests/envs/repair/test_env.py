import asyncio
import json

import pytest

from codescout_jax.envs.repair.editor import Editor, EditorCall
from codescout_jax.envs.tools import InvalidCallError
from codescout_jax.errors import CodeScoutError, InfrastructureError
from tests.envs.repair.helpers import (
    ADD,
    CALC,
    CALC_BUG,
    CALC_FIX,
    DOUBLE,
    diff,
    episode_of,
    jsonl,
    make_env,
    make_row,
    shown,
    task_of,
)
from tests.sandboxes.helpers import write


@pytest.fixture
def edit(tmp_path, python, calc):
    """What each step shows, without grading."""

    async def main(steps):
        async with make_env(tmp_path, python, {"disk_mb": 1}).workspaces.shell(
            task_of(calc), writable=True
        ) as shell:
            editor, answers = Editor(shell, 1000), []
            for step in steps:
                try:
                    is_command = isinstance(step, str)
                    answers.append(
                        (await shell.run(step)).render()
                        if is_command
                        else await editor.run(EditorCall(**step))
                    )
                except InvalidCallError as error:
                    answers.append(f"Error: {error}")
            return answers

    return lambda *steps: asyncio.run(main(steps))


def call(command, path="new/a.txt", **arguments):
    return {"command": command, "path": path, **arguments}


def test_the_editor_edits_what_the_shell_sees(edit):
    steps = {
        "Created.": call("create", file_text="one\ntwo"),
        "Edited:\n1\tone\n2\ttwo\n3\tthree": call("insert", insert_line=2, new_str="three"),
        "Edited:\n1\tone\n2\t2\n3\tthree": call(
            "str_replace", "/testbed/new/a.txt", old_str="two", new_str="2"
        ),
        "2\t2\n3\tthree": call("view", view_range=[2, -1]),
        "Undone.": call("undo_edit"),
        "one\ntwo\nthree\nfour": "echo four >> new/a.txt && touch new/b && cat new/a.txt",
        "Overwritten.": call("create", new_str=""),
        "[empty file]": call("view"),
        "calc/\nnew/\ntests/": call("view", "/testbed"),
    }
    assert edit(*steps.values()) == list(steps)


def test_the_editor_keeps_bytes_line_endings_and_modes(edit):
    answers = edit(
        r"printf 'a\r\nb\r\n\xff\r\n' > f; chmod +x f; ln -s /testbed/f link",
        call("str_replace", "link", old_str="a\nb", new_str="c\nd"),
        r"cmp f <(printf 'c\r\nd\r\n\xff\r\n') && test -x f -a -L link && echo same",
    )
    assert answers[-1] == "same"


def test_the_editors_errors_can_be_acted_on(edit):
    source = "calc/__init__.py"
    steps = {
        "No such file": call("view", "nothing"),
        "not in the file": call("str_replace", source, old_str="zebra"),
        "lines 2 and 6": call("str_replace", source, old_str="return"),
        "needs old_str": call("str_replace", source, old_str=""),
        "needs file_text": call("create"),
        "from 0 to 6": call("insert", source, insert_line=7, new_str="x"),
        "within 1 to 6": call("view", source, view_range=[9, 10]),
        "None of this tool's": call("undo_edit", source),
        "not a valid path": call("view", "a\0b"),
        "No space left": call("create", source, file_text="x" * 2**21),
        "a - b": call("view", source),
        "no output": "mkfifo pipe; ln -s loop loop; truncate -s 1G huge; seq 9999 > long",
        "not a regular file": call("view", "pipe"),
        "Too many levels": call("view", "loop"),
        "It is over": call("view", "huge"),
        "bytes cut]": call("view", "long"),
    }
    for expected, answer in zip(steps, edit(*steps.values()), strict=True):
        assert expected in answer


def test_the_editor_cannot_leave_the_sandbox(edit, tmp_path):
    host = write(tmp_path / "host", {"secret": "secret"})
    paths = [
        f"{host}/secret",
        f"../..{host}/secret",
        "file",
        "folder/secret",
        f"up{host}/secret",
        f"root{host}/secret",
    ]
    links = (
        f"ln -s {host}/secret file; ln -s {host} folder; "
        "ln -s ../../.. up; ln -s /proc/self/root root"
    )
    answers = edit(
        links,
        *(call("view", path) for path in paths),
        *(call("create", p, file_text="x") for p in paths),
    )
    assert all(answer.startswith("Error") for answer in answers[1:7])
    assert [path.read_text() for path in host.iterdir()] == ["secret"]


def test_bad_calls_are_answered_and_counted(tmp_path, python, calc):
    episode = episode_of(
        make_env(tmp_path, python), calc, call("delete"), "no-such-program", CALC_FIX
    )
    assert shown(episode)[0].startswith("Error: Bad arguments for str_replace_editor")
    assert [episode.stats[f"tools/{name}"] for name in ("calls", "invalid", "not_found")] == [
        3,
        1,
        1,
    ]
    assert episode.reward == 1.0 and episode.ending == "finished"


def test_a_swe_bench_row_is_graded_by_tests_that_the_agent_never_sees(tmp_path, python):
    files = {
        "src/calc/__init__.py": CALC_BUG["calc/__init__.py"],
        "setup.cfg": "[tool:pytest]\naddopts = -x\n",
    }
    fix = {"src/calc/__init__.py": CALC["calc/__init__.py"]}
    more = (
        "import pytest\n"
        "@pytest.mark.parametrize('text', ['a b', 'a c'])\ndef test_cut(text): pass\n"
        "@pytest.mark.xfail\ndef test_known(): assert False\n"
    )
    to_keep = [DOUBLE, "tests/test_calc.py::test_cut[a", "tests/test_calc.py::test_known"]
    row = make_row(
        tmp_path, "bench", files, fix, json.dumps([ADD]), json.dumps(to_keep), use_patch=None
    )
    row["test_patch"] = diff(
        tmp_path / "repos/owner/bench", {"tests/test_calc.py": CALC["tests/test_calc.py"] + more}
    )
    env = make_env(tmp_path, python)
    idle = episode_of(
        env, row, "ls", call("create", "tests/test_calc.py", file_text="def test_add(): pass")
    )
    assert (shown(idle)[0], idle.reward) == ("setup.cfg\nsrc", 0.2)
    assert episode_of(env, row, f"cd src; {CALC_FIX}").reward == 1.0
    with pytest.raises(InfrastructureError, match="test_patch does not apply"):
        episode_of(env, row | {"test_patch": "nonsense"})


def test_source_that_is_named_like_tests_can_be_fixed(tmp_path, python):
    files = CALC | {
        "calc/__init__.py": "from calc.testing import *\n",
        "calc/testing.py": CALC["calc/__init__.py"],
    }
    row = make_row(
        tmp_path, "named", files, {"calc/testing.py": CALC_BUG["calc/__init__.py"]}, [ADD], []
    )
    fix = CALC_FIX.replace("__init__", "testing")
    assert episode_of(make_env(tmp_path, python), row, fix).reward == 1.0


def test_tests_that_cannot_be_found_are_the_agents_failure_only_if_it_lost_them(
    tmp_path, python, calc
):
    env = make_env(tmp_path, python)
    assert episode_of(env, calc, "echo 'import absent' >> calc/__init__.py").reward == 0
    django_style = calc | {
        "FAIL_TO_PASS": ["test_add (calc.Tests)"],
        "PASS_TO_PASS": [],
        "instance_id": "other",
    }
    message = "finds none of its tests, even with the true fix"
    with pytest.raises(InfrastructureError, match=message):
        episode_of(env, django_style, CALC_FIX)


def test_a_patch_that_hangs_the_tests_is_the_agents_failure(tmp_path, python, calc):
    env = make_env(tmp_path, python, test_seconds=2)
    episode = episode_of(env, calc, "echo 'import time; time.sleep(600)' >> calc/__init__.py")
    assert episode.reward == 0 and "timed out" in episode.info["cut_short"]


def test_without_isolation_the_reward_is_the_same(tmp_path, python, calc):
    env = make_env(tmp_path, python, {"isolation": "none"})
    assert episode_of(env, calc, CALC_FIX).reward == 1.0


def test_a_scouts_locations_reach_the_prompt(tmp_path, python, calc, caplog):
    locations = [{"file": "calc/a.py", "class_name": "C", "function_name": "f"}, {"file": "b.py"}]
    scout = str(jsonl(tmp_path / "scout.jsonl", [{"instance_id": "calc", "locations": locations}]))
    env, task, other = (
        make_env(tmp_path, python, scout=scout),
        task_of(calc),
        task_of(calc | {"instance_id": "other"}),
    )

    async def prompt(task):
        async with env.session(task) as session:
            return session.messages[-1]["content"]

    assert "\n- b.py\n- calc/a.py:C.f\n\n" in asyncio.run(prompt(task))
    assert "Another agent" not in asyncio.run(prompt(other))
    env.check([task, other])
    assert "1 task(s) have no scout's prediction (first: other)" in caplog.text
    with pytest.raises(CodeScoutError, match="has none of these tasks"):
        env.check([other])
    with pytest.raises(CodeScoutError, match="never show `locations`"):
        make_env(
            tmp_path,
            python,
            scout=scout,
            prompts=str(write(tmp_path / "prompts", {"user.jinja": "{{ issue }}"})),
        )


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "not a repair task"), ("test_a", "not a repair task"), ("[]", "empty FAIL_TO_PASS")],
)
def test_tasks_without_tests_are_refused_before_step_one(tmp_path, python, calc, value, message):
    with pytest.raises(CodeScoutError, match=message):
        make_env(tmp_path, python).check([task_of(calc | {"FAIL_TO_PASS": value})])

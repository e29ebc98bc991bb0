import inspect
import runpy
import subprocess
import sys
import tempfile

import pytest

import codescout_jax
from codescout_jax.envs.localization.answers import Location
from codescout_jax.evaluation import worktree
from codescout_jax.evaluation.lines import CodeLocation, find_lines
from tests.evaluation.helpers import (
    RIGHT,
    SOURCE,
    answer,
    cli,
    completion,
    issue_of,
    stamps,
    stand_in,
)
from tests.sandboxes.helpers import commit, git, write

CODE = """\
from typing import overload
@overload
def f(x: int): ...
def f(x):
    return x
if True:
    class A:
        async def m(self):
            pass
        class B:
            def n(self): pass
        @property
        def p(self): pass
        @p.setter
        def p(self, value): pass
"""


@pytest.fixture
def repo(tmp_path):
    repo = tmp_path / "my repo"
    commit(repo, {"a.py": SOURCE, "gone.py": "", ".gitignore": "build/\n*.log\n", "kept.log": ""})
    (repo / "gone.py").unlink()
    commit(repo / "vendor/lib", {"v.py": "", ".gitignore": "*.o\n"})
    junk = dict.fromkeys(
        ("build/a.py", "x.log", "env/pyvenv.cfg", "env/lib/a.py", "vendor/lib/v.o", "a.pyc"), ""
    )
    return write(repo, {"a.py": "# edited\n\n" + SOURCE, "new é.py": "", **junk})


def test_it_sees_the_working_tree_and_leaves_nothing_behind(repo, tmp_path, monkeypatch):
    def script(request):
        if request["messages"][-1]["role"] != "tool":
            return completion(
                calls=[
                    ("terminal", {"command": "touch z 2>/dev/null; head -1 a.py; find . -type f"})
                ]
            )
        return answer(
            RIGHT,
            RIGHT,
            {"file": "./new é.py"},
            {"file": "gone.py"},
            {"file": "a.py", "class_name": "D"},
        )

    scratch = tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("XDG_CACHE_HOME", str(scratch))
    before = stamps(repo)
    with stand_in(script) as server:
        found = codescout_jax.locate("served", repo, "It breaks.", [f"eval.endpoint={server.url}"])
    seen = {
        ".gitignore",
        "a.py",
        "kept.log",
        "new é.py",
        "vendor/lib/v.py",
        "vendor/lib/.gitignore",
    }
    assert set(server.requests[1]["messages"][-1]["content"].splitlines()) == {
        "# edited",
        *(f"./{n}" for n in seen),
    }
    assert (found.ending, found.turns) == ("finished", 2)
    assert found.locations == [
        CodeLocation("a.py", "C", "f", 4, 5),
        CodeLocation("new é.py"),
        CodeLocation("gone.py", exists=False, note="no such file"),
        CodeLocation("a.py", "D", exists=False, note="the file defines no D"),
    ]
    assert stamps(repo) == before and not list(scratch.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_command_prints_lines_and_flags(repo, encoding):
    finish = ("localization_finish", {"locations": [RIGHT, {"file": "no.py"}, {"file": "\x1b[2J"}]})
    with stand_in(lambda _: completion(calls=[finish, finish])) as server:
        options = [
            "--model=served",
            "--repo",
            repo,
            "--issue=-",
            f"eval.endpoint={server.url}",
            "env.prompts=brief",
        ]
        result = cli("locate", *options, input="é\r\nb".encode(encoding), color=True)
    assert result.stdout.splitlines()[:2] == [
        "a.py:4-5  C.f",
        "no.py  (DOES NOT EXIST: no such file)",
    ]
    assert "\x1b" not in result.stdout and "would not count this answer" in result.stderr
    assert issue_of(server.requests[0]) == "é\nb"


def test_plain_ignored_and_inner_folders(repo, tmp_path, monkeypatch, caplog):
    def files(folder):
        return list(worktree.working_files(folder, tmp_path / f"scratch-{folder.name}", set()))

    plain = write(
        tmp_path / "plain",
        {".gitignore": "out\n", "out/x": "", "p.py": "", "__pycache__/p.pyc": ""},
    )
    assert files(plain) == [".gitignore", "p.py"]
    assert files(repo / "build") == ["a.py"]
    write(repo, {"src/s.py": "", "src/s.log": "", "src/big": "x" * 20})
    git(repo, "add", "src/s.py")
    monkeypatch.setattr(worktree, "MAX_FILE_BYTES", 10)
    assert files(repo / "src") == ["s.py"]


@pytest.mark.parametrize(
    ("folder", "issue", "message"),
    [
        ("nowhere", b"x", "is not a folder"),
        ("", b"x", "holds no files"),
        ("", b" \n", "some text"),
        ("", b"\xe9", "UTF-8"),
    ],
)
def test_bad_input_is_refused_before_any_model_is_sought(tmp_path, folder, issue, message):
    result = cli(
        "locate", "--model=/no/model", "--repo", tmp_path / folder, "--issue=-", input=issue
    )
    assert result.exit_code == 1 and message in result.stderr


def test_lines_agree_with_the_interpreter(tmp_path):
    write(tmp_path, {"c.py": CODE, "bad.py": "def (", "r.md": ""})
    loaded = runpy.run_path(str(tmp_path / "c.py"))

    def find(file, owner=None, name=None):
        location = Location(file=file, class_name=owner, function_name=name)
        return find_lines(location, tmp_path, {"c.py", "bad.py", "r.md"})

    for owner, name, function in [
        (None, "f", loaded["f"]),
        ("A", "m", loaded["A"].m),
        ("A.B", "n", loaded["A"].B.n),
    ]:
        lines, start = inspect.getsourcelines(function)
        assert find("/testbed/c.py", owner, name) == CodeLocation(
            "c.py", owner, name, start, start + len(lines) - 1
        )
    assert (find("c.py", "A").start_line, find("c.py", "A").end_line) == (7, 15)
    assert find("c.py", None, "m").note == "defined as A.m"
    assert find("c.py", "A", "p").note == "also at line 15"
    assert [
        find(file, None, "f").exists for file in ("bad.py", "r.md", str(tmp_path / "c.py"))
    ] == [None, None, False]


def test_importing_the_package_stays_light():
    code = "import sys, codescout_jax; assert not {'jax', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

import ast
import random
import re
import sys

import pandas as pd
import pytest
from click.testing import CliRunner
from pydantic import ValidationError

from codescout_jax.cli.main import main
from codescout_jax.config.data import DataSettings, InjectSettings, RepoSettings
from codescout_jax.curation.inject import find_bugs, find_source
from codescout_jax.curation.mutations import mutations_of
from codescout_jax.data.sources import load_splits, load_tasks, overlaps
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.labels import label_patch
from codescout_jax.tasks.read import read_tasks
from codescout_jax.tasks.task import Task
from sandboxes.repositories import Repositories
from tests.sandboxes.helpers import contents, write
from tests.tasks.helpers import task_row, write_jsonl

ACCOUNT = b"""
class Account:
    def pay(self, amount):
        if amount < 0:
            raise ValueError("negative")
        self.last = amount
        if amount == 1:
            return True
        if amount == 2:
            return amount > 1
        if amount == 3:
            return amount + 1
        if amount == 4:
            return self.__repr__()
        return amount
"""


def observe(source, amount):
    exec(source, scope := {})
    account = scope["Account"]()
    try:
        return account.pay(amount), vars(account)
    except (ValueError, NameError, AttributeError) as error:
        return type(error), vars(account)


def test_every_symptom_can_be_seen_by_running_the_code():
    shows = {
        "raises ValueError on valid input": lambda good, bad: bad[0] is ValueError is not good[0],
        "fails to raise ValueError": lambda good, bad: good[0] is ValueError is not bad[0],
        "does not update last": lambda good, bad: "last" in good[1] and "last" not in bad[1],
        "handles some cases the wrong way round": lambda good, bad: (
            type(good[0]) is not type(bad[0])
        ),
        "returns False when it should be True": lambda good, bad: (
            good[0] is True and bad[0] is False
        ),
        "gives the opposite answer": lambda good, bad: bad[0] is (not good[0]),
        "returns None instead of a result": lambda good, bad: bad[0] is None is not good[0],
        "crashes with a NameError": lambda good, bad: bad[0] is NameError,
        "crashes with an AttributeError": lambda good, bad: bad[0] is AttributeError,
    }
    mutations = mutations_of(ast.parse(ACCOUNT).body[0].body[0])
    assert {mutation.symptom for mutation in mutations} == set(shows)
    for mutation in mutations:
        runs = [
            (observe(ACCOUNT, amount), observe(mutation.apply(ACCOUNT), amount))
            for amount in range(-1, 6)
        ]
        assert any(shows[mutation.symptom](*run) for run in runs), mutation.symptom


@pytest.mark.parametrize(
    "files",
    [
        {"m.py": "def _private(x): return x"},
        {"m.py": "def twice(x): return x", "n.py": "class C:\n def twice(x): return x"},
        {"m.py": "@wrapped\ndef f(x): return x"},
        {"m.py": "def f(x):\n yield\n return x"},
        {"m.py": "def f(x):\n try: return x\n except Exception: pass"},
        {"m.py": "def f(x): return x ="},
        {"tests/m.py": "def f(x): return x"},
        {"message.py": "def message_from_file(x): return x"},
        {"cookie/m.py": "def setCookie(x): return x"},
    ],
)
def test_what_gets_no_bug(files):
    files = {
        path: text.encode() for path, text in (files | {"z.py": "def control(x): return x"}).items()
    }
    assert [bug.qualified_name for bug in find_bugs(files, random.Random(0))] == ["control"]


def test_an_issue_can_quote_the_docstring_instead_of_the_name():
    files = {
        "m.py": b'def echo(x):\n """Give a value back. More."""\n return x\ndef bare(x): return x'
    }
    issues = [bug.issue for bug in find_bugs(files, random.Random(0), name_function=False)]
    assert issues == ['The function documented as "Give a value back" crashes with a NameError.']


def test_tasks_from_real_packages_apply_compile_and_agree_with_the_labeller(tmp_path):
    settings, repos = (
        InjectSettings(inject=("email", "xml.dom"), count=12),
        RepoSettings(cache_dir=tmp_path),
    )
    tasks = load_tasks(settings, repos, seed=0)
    assert len({task.instance_id for task in tasks}) == 12
    assert tasks == load_tasks(settings, RepoSettings(cache_dir=tmp_path / "elsewhere"), seed=0)
    assert tasks != load_tasks(settings, repos, seed=1)
    repositories = Repositories(repos.source, tmp_path, 2**30)
    for task in tasks:
        (path,) = task.gold.files
        assert not set(path.removesuffix(".py").split("/")) & set(
            re.findall(r"\w+", task.problem_statement)
        )
        with (
            repositories.snapshot(task.repo, task.base_commit) as good,
            repositories.snapshot(task.repo, task.base_commit, task.patch) as bad,
        ):
            assert ast.dump(ast.parse((good / path).read_bytes())) != ast.dump(
                ast.parse((bad / path).read_bytes())
            )
            (item,) = label_patch(
                task.patch, {path: (good / path).read_bytes()}.get, use_patch=True
            )
        assert set(item["changes"]["edited_entities"]) == task.gold.functions
        assert set(item["changes"]["edited_modules"]) == task.gold.modules


def test_the_command_handles_odd_files_and_leaves_the_source_alone(tmp_path):
    files = {
        "crlf.py": "# é\r\ndef one(x):\r\n    y = 'é'; return x\r\n",
        "with space.py": "\ufeffdef two(x): return x",
        "données.py": "\f\ndef three(x): return x\n",
        "latin.py": b"# coding: latin-1\n# \xe9\ndef four(x): return x\n",
    }
    before = contents(write(tmp_path / "src", files))
    out, store = tmp_path / "tasks.jsonl", tmp_path / "repos"
    result = CliRunner().invoke(
        main, ["tasks", "inject", f"{tmp_path}/src", f"--out={out}", f"--repos={store}"]
    )
    assert "Only 3 of 64" in result.stderr
    assert "No bugs go into latin.py" in result.stderr
    assert contents(tmp_path / "src") == before
    for task in read_tasks(str(out)):
        (path,) = task.gold.files
        repositories = Repositories(str(store), tmp_path / "cache", 2**30)
        with repositories.snapshot(task.repo, task.base_commit, task.patch) as tree:
            assert (tree / path).read_bytes() == before[path].replace(b"return x", b"return x_")


def test_packages_are_found_without_being_imported(tmp_path, monkeypatch):
    write(tmp_path, {"explosive/__init__.py": "raise SystemExit", "explosive/part/__init__.py": ""})
    monkeypatch.syspath_prepend(tmp_path)
    assert find_source("explosive.part") == (tmp_path / "explosive/part", "explosive/part")
    assert "explosive" not in sys.modules
    for name, message in {
        "shlex": "single module",
        "no_such": "not found",
        "email.none": "not found",
        "": "not found",
    }.items():
        with pytest.raises(CodeScoutError, match=message):
            find_source(name)


def test_holdout_is_the_split_that_pandas_makes(tmp_path, warnings_logged):
    rows = [
        task_row(str(n), repo="a/b", problem_statement="" if n == 3 else "It breaks.")
        for n in range(50)
    ]
    source = write_jsonl(tmp_path / "tasks.jsonl", rows)
    train, validation = load_splits(DataSettings(train=source, holdout=10), RepoSettings(), seed=5)
    expected = list(pd.DataFrame(rows).drop(index=3).sample(frac=1, random_state=42)["instance_id"])
    assert [[task.instance_id for task in split] for split in (train, validation)] == [
        expected[:-10],
        expected[-10:],
    ]
    assert "share 1 of their repositories" in warnings_logged.text
    with pytest.raises(CodeScoutError, match="only 49 tasks"):
        load_splits(DataSettings(train=source, holdout=49), RepoSettings(), seed=0)
    with pytest.raises(ValidationError, match="both"):
        DataSettings(train=source, validation=source, holdout=1)


def test_overlaps():
    train = [Task("a", "issue", "swesmith/Pallets__jinja.ada0a9a6", patch="p")]
    assert overlaps(train, [Task("b", "issue", "pallets/click")]) == []
    assert "pallets/jinja" in overlaps(train, [Task("b", "issue", "pallets/jinja")])[0]
    validation = [Task("a", "issue"), Task("b", "issue", patch="p"), Task("c", "issue")]
    assert "2 of 3" in overlaps(train, validation)[0]

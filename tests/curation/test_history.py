import re

import pytest
from click.testing import CliRunner

from codescout_jax.cli.main import main
from codescout_jax.tasks.read import read_tasks
from tests.sandboxes.helpers import git, write
from tests.tasks.helpers import read_jsonl, write_jsonl


def code(a, b):
    source = f"def a():\n    return {a}\n\n\nclass B:\n    def b(self):\n        return {b}\n"
    return {"pkg/core.py": source}


HISTORY = [
    ("Fix everything from the start", code(0, 0)),
    (
        "Fix the wrong first value\n\nIt was zero instead of one in an empty cart.\n\n"
        "Signed-off-by: t",
        code(1, 0) | {"tests/test_core.py": "x = 1\n"},
    ),
    ("Add a prefix to the fixture", code(1, 1)),
    ("fix it", code(1, 2)),
    ("Fix the value in core.py, which was off by one when the cart is empty", code(1, 3)),
    ("Fix by adding a file", {"pkg/new.py": "x = 1\n"}),
    ("Fix the test and the docs", {"tests/test_core.py": "x = 2\n", "README": "x"}),
    ("Fix a crash when the second value is read from an empty cart", code(1, 4)),
    ("Bugfix: both values are wrong after a discount is applied to an empty cart", code(5, 5)),
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("repos") / "team" / "app", code(0, 0))
    git(folder, "init", "-q")
    with pytest.MonkeyPatch.context() as patch:
        for month, (message, files) in enumerate(HISTORY, 1):
            patch.setenv("GIT_COMMITTER_DATE", f"2024-{month:02}-01T12:00:00Z")
            git(write(folder, files), "add", "-A")
            git(folder, "commit", "-qm", message)
    return folder


def tasks_command(*args):
    return CliRunner().invoke(main, ["tasks", *map(str, args)])


def test_fixes_become_labelled_tasks_split_by_date(repository, tmp_path):
    result = tasks_command("from-git", repository, "--out", tmp_path)
    assert f"repos.source={repository.parent.parent} " in result.stdout
    assert sum(map(int, re.findall(r"^Dropped (\d+):", result.stderr, re.M))) == 6
    train, validation = read_tasks(f"{tmp_path}:train"), read_tasks(f"{tmp_path}:validation")
    assert [task.gold.functions for task in train] == [{"pkg/core.py:a"}, {"pkg/core.py:B.b"}]
    assert [task.gold.modules for task in validation] == [{"pkg/core.py:a", "pkg/core.py:B"}]
    issue = "Fix the wrong first value\n\nIt was zero instead of one in an empty cart."
    assert train[0].problem_statement == issue
    assert train[0].repo == "team/app"
    assert train[0].gold.files == {"pkg/core.py"}
    assert train[0].use_patch is False
    assert train[0].base_commit == git(repository, "rev-parse", "HEAD~8")


def test_the_date_of_the_split_can_be_chosen(repository, tmp_path):
    by_name = ["from-git", "team/app", "--repos", repository.parent.parent, "--out", tmp_path]
    assert tasks_command(*by_name, "--validation-from=2024-08-01").exit_code == 0
    months = [row["created_at"][:7] for row in read_jsonl(tmp_path / "validation.jsonl")]
    assert months == ["2024-08", "2024-09"]
    for option, message in {
        "--validation-from=2030-01-01": "one side",
        "--pattern=(": "regular",
        "--pattern=zz": "No commit",
    }.items():
        result = tasks_command(*by_name, option)
        assert result.exit_code and message in result.stderr


def test_a_folder_of_any_name_can_be_mined(repository, tmp_path):
    git(tmp_path, "clone", "-q", repository, "My Projects/app")
    mined = tasks_command("from-git", tmp_path / "My Projects/app", "--out", tmp_path / "out")
    assert mined.exit_code == 0
    source = tmp_path / "out" / "repos"
    result = tasks_command(
        "label",
        f"--tasks={tmp_path}/out/train.jsonl",
        f"--out={tmp_path}/l.jsonl",
        f"--repos={source}",
    )
    assert "Wrote 2" in result.stdout


def test_label_recomputes_the_labels_and_counts_what_it_drops(repository, tmp_path):
    tasks_command("from-git", repository, "--out", tmp_path)
    good = read_jsonl(tmp_path / "train.jsonl")[0] | {"own": [1]}
    faults = [
        {"repo": "no/such"},
        {"base_commit": "f" * 40},
        {"base_commit": "HEAD"},
        {"patch": None},
    ]
    rows = [good | {"file_changes": "stale"}, *(good | fault for fault in faults)]
    options = ["--repos", repository.parent.parent, "--out", tmp_path / "out.jsonl"]
    result = tasks_command("label", "--tasks", write_jsonl(tmp_path / "in.jsonl", rows), *options)
    assert read_jsonl(tmp_path / "out.jsonl") == [good]
    for reason in (
        "the repository is not",
        "the commit is not",
        "the patch does not apply",
        "the patch is empty",
    ):
        assert f"Dropped 1: {reason}" in result.stderr

    for source in (write_jsonl(tmp_path / "in.jsonl", rows[1:]), tmp_path / "out.jsonl"):
        assert tasks_command("label", "--tasks", source, *options).exit_code != 0
        assert read_jsonl(tmp_path / "out.jsonl") == [good]

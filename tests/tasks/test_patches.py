import subprocess

import pytest

from codescout_jax.curation.history.changelog import added_entry
from codescout_jax.tasks.patches import UnusablePatchError, patch_files, patched_paths

PATHS = [
    "plan b/cost.py",
    "a b/c b/d.py",
    "x a/y.py",
    "a/first.py",
    "b/second.py",
    "with space.py",
    "é b/ü.py",
    'say "hi" b/q.py',
    "back\\slash b/s.py",
    "tab\there b/t.py",
    "plain.py",
]


def git(folder, *words):
    author = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    return subprocess.check_output(["git", *author, *words], cwd=folder, text=True)


@pytest.fixture
def repository(tmp_path):
    for path in PATHS:
        (tmp_path / path).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / path).write_text(f"-- {path}\nx = 1\n")
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-qm", "Start")
    return tmp_path


@pytest.mark.parametrize(
    "setting", ["core.quotePath=1", "core.quotePath=0", "diff.noprefix=1", "diff.mnemonicPrefix=1"]
)
def test_any_path_that_git_writes_is_read(repository, setting):
    before = {path: (repository / path).read_bytes() for path in PATHS}
    for path in PATHS:
        (repository / path).write_text("x = 2\n")
    sides = patch_files(git(repository, "-c", setting, "diff"), before.get, lambda path: True)
    assert {path: new.source for path, (_, new) in sides.items()} == dict.fromkeys(
        PATHS, b"x = 2\n"
    )


def test_added_deleted_moved_and_binary_files_have_gits_names(repository):
    (repository / PATHS[0]).rename(repository / "plan b/to price.py")
    (repository / PATHS[1]).unlink()
    (repository / PATHS[2]).chmod(0o755)
    (repository / PATHS[6]).rename(repository / "a b/c b/moved.py")
    (repository / "plan b/new.txt").write_text("Something else.\n")
    (repository / "plan b/empty.txt").touch()
    (repository / "plan b/image.png").write_bytes(b"\0\1")
    git(repository, "add", "-A")
    patch = git(repository, "diff", "--cached", "-M")
    names = git(repository, "diff", "--cached", "-M", "--name-only", "-z").split("\0")[:-1]
    assert patched_paths(patch) == names
    for path in (PATHS[1], "plan b/new.txt", "plan b/to price.py"):
        with pytest.raises(UnusablePatchError, match="adds, deletes or renames"):
            patch_files(patch, lambda _: b"", path.__eq__)


def test_a_header_that_contradicts_itself_is_refused():
    patch = "diff --git a/p b/x b/p b/x\n--- a/y\n+++ b/y\n@@ -1 +1 @@\n-a\n+b\n"
    with pytest.raises(UnusablePatchError, match="not a unified diff"):
        patched_paths(patch)


def test_a_changelog_may_have_such_a_path(repository):
    (repository / "plan b/NEWS.md").write_text("- Fix the cost of a plan.\n")
    git(repository, "add", "-A")
    assert added_entry(git(repository, "diff", "--cached", "-U0")).text == "Fix the cost of a plan."

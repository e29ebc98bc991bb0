"""Mirrors and snapshots."""

import http.server
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandboxes import repositories, snapshots
from sandboxes.errors import SandboxError
from sandboxes.repositories import Repositories, register_folder
from tests.sandboxes.helpers import commit, contents, git, patch, write

GB = 2**30


@pytest.fixture
def origin(tmp_path):
    commit(tmp_path / "src/acme/lib", {"a.py": "old\n", "b.py": "other\n"})
    return tmp_path / "src/acme/lib"


@pytest.fixture(params=["folder", "url"])
def repos(request, tmp_path, origin):
    source = f"{tmp_path}/src" if request.param == "folder" else f"file://{tmp_path}/src/{{repo}}"
    return Repositories(source, tmp_path / "cache", GB)


def spy(monkeypatch, module):
    calls, real = [], module.git
    monkeypatch.setattr(
        module, "git", lambda *args, **kwargs: calls.extend(args) or real(*args, **kwargs)
    )
    return calls


def trees(tmp_path):
    return list((tmp_path / "cache").glob("*/snapshots/*/tree"))


def test_a_snapshot_is_the_commit_with_its_patch(repos, origin):
    first = git(origin, "rev-parse", "HEAD")
    commit(origin, {"a.py": "later\n"})
    before = contents(origin)
    with repos.snapshot("acme/lib", first[:8], patch("a.py", "old", "bug").rstrip()) as tree:
        assert contents(tree) == {"a.py": b"bug\n", "b.py": b"other\n"}
    with repos.snapshot("acme/lib", None) as tree:
        assert (tree / "a.py").read_text() == "later\n"
    assert git(origin, "--git-dir", repos.mirror("acme/lib"), "show", f"{first}:a.py") == "old"
    assert contents(origin) == before


@pytest.mark.parametrize(
    "make",
    [
        ("clone", "--bare", ".", "../x"),
        ("clone", "--bare", ".", "../x.git"),
        ("worktree", "add", "../x"),
    ],
)
def test_bare_repositories_and_work_trees(tmp_path, origin, make):
    git(origin, *make)
    with Repositories(f"{tmp_path}/src", tmp_path / "cache", GB).snapshot("acme/x", None) as tree:
        assert (tree / "a.py").read_text() == "old\n"


def test_attributes_and_the_users_git_settings_change_nothing(repos, origin, tmp_path, monkeypatch):
    files = {
        "tests/t.py": b"t\n",
        "v.py": b"$Format:%H$ $Id$\n",
        "crlf.txt": b"a\r\nb\n",
        "run.sh": b"x\n",
    }
    write(origin, files).joinpath("run.sh").chmod(0o755)
    (origin / "link").symlink_to("a.py")
    commit(origin, {})
    write(
        origin,
        {".gitattributes": "tests export-ignore\nv.py export-subst ident\n* eol=crlf filter=x\n"},
    )
    git(origin, "update-index", "--add", ".gitattributes")
    git(origin, "commit", "-qm", "attributes")
    write(tmp_path, {"config": '[core]\nsymlinks = false\n[filter "x"]\nsmudge = rev\n'})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
    with repos.snapshot("acme/lib", None) as tree:
        assert files.items() <= contents(tree).items()
        assert (tree / "link").readlink() == Path("a.py")
        assert os.access(tree / "run.sh", os.X_OK)


def test_swe_smith_names_fall_back_to_the_original(repos, origin, tmp_path):
    first, second = git(origin, "rev-parse", "HEAD"), commit(origin, {"a.py": "later\n"})
    assert repos.resolve(f"swesmith/acme__lib.{first[:8]}", None)[1] == first
    own = commit(tmp_path / f"src/swesmith/acme__lib.{second[:8]}", {"a.py": "theirs\n"})
    assert repos.resolve(f"swesmith/acme__lib.{second[:8]}", None)[1] == own
    with pytest.raises(SandboxError, match="swesmith/no__such.*no/such"):
        repos.resolve("swesmith/no__such.12345678", None)


def test_one_clone_and_one_fetch_for_a_newer_commit(tmp_path, origin, monkeypatch):
    calls = spy(monkeypatch, repositories)

    def resolve(revision):
        return Repositories(f"file://{tmp_path}/src/{{repo}}", tmp_path / "cache", GB).resolve(
            "acme/lib", revision
        )[1]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(resolve, [None] * 4))
        newer = commit(origin, {"a.py": "newer\n"})
        assert set(pool.map(resolve, [newer] * 4)) == {newer}
    assert (calls.count("clone"), calls.count("fetch")) == (1, 1)
    newest = commit(origin, {"a.py": "newest\n"})
    assert resolve(newest[:8]) == newest
    with pytest.raises(SandboxError, match="f{40}.*base_commit"):
        resolve("f" * 40)


def test_git_never_asks_for_a_password_or_shows_one(tmp_path, monkeypatch):
    class Refuse(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            self.end_headers()

    asker = write(tmp_path, {"ask": f"#!/bin/sh\ntouch {tmp_path}/asked\n"}) / "ask"
    asker.chmod(0o755)
    for name, value in {
        "GIT_ASKPASS": asker,
        "SSH_ASKPASS": asker,
        "no_proxy": "*",
        "GIT_CONFIG_GLOBAL": os.devnull,
    }.items():
        monkeypatch.setenv(name, str(value))
    with http.server.HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for login in ("", "me:hunter2@"):
            with pytest.raises(SandboxError, match="Can't clone") as error:
                Repositories(
                    f"http://{login}127.0.0.1:{server.server_port}/{{repo}}", tmp_path, GB
                ).mirror("a/b")
            assert "hunter2" not in str(error.value)
        server.shutdown()
    assert not (tmp_path / "asked").exists()


def test_odd_names_and_commits_are_refused(repos):
    for name in [
        "",
        "lib",
        "../src",
        "acme/..",
        "acme/lib/",
        "/acme/lib",
        "-u/x",
        "a/b;c",
        "a/b\n",
        "a/\0",
        "a/" + "b" * 999,
    ]:
        with pytest.raises(SandboxError, match="not a repository name"):
            repos.resolve(name, None)
    for revision in ["--help", "HEAD:a.py", "HEAD\nHEAD", "$(id)", "a b", "\0", "+a:b"]:
        with pytest.raises(SandboxError, match="not a commit"):
            repos.resolve("acme/lib", revision)


@pytest.mark.parametrize(
    "path", ["../escaped", "../../../../escaped", ".git/config", "link/escaped"]
)
def test_a_patch_stays_inside_the_tree(tmp_path, origin, path):
    (origin / "link").symlink_to(tmp_path)
    commit(origin, {})
    new_file = (
        f"diff --git a/{path} b/{path}\nnew file mode 100644\n"
        f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+x\n"
    )
    repos = Repositories(f"{tmp_path}/src", tmp_path / "cache", GB)
    with (
        pytest.raises(SandboxError, match="does not apply"),
        repos.snapshot("acme/lib", None, new_file),
    ):
        pass
    assert not list(tmp_path.rglob("escaped"))
    assert not trees(tmp_path)


def test_built_once_however_many_ask(tmp_path, origin, monkeypatch):
    calls = spy(monkeypatch, snapshots)

    def read(_):
        with Repositories(f"{tmp_path}/src", tmp_path / "cache", GB).snapshot(
            "acme/lib", None
        ) as tree:
            return tree, (tree / "a.py").read_text()

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(read, range(8)))) == 1
    assert calls.count("checkout-index") == 1


def test_least_recently_used_go_first_but_never_a_leased_one(tmp_path, origin):
    commit(origin, {"big": os.urandom(10**6)})
    repos = Repositories(f"{tmp_path}/src", tmp_path / "cache", 2_500_000)

    def lease(text):
        return repos.snapshot("acme/lib", None, patch("a.py", "old", text))

    def cached():
        return "".join(sorted((tree / "a.py").read_text().strip() for tree in trees(tmp_path)))

    for text in "abac":
        with lease(text):
            pass
    assert cached() == "ac"
    with lease("a"), lease("c"), lease("d"):
        assert cached() == "acd"
    assert len(cached()) == 2


def test_users_of_a_full_cache_never_lose_their_files(tmp_path, origin):
    def use(number):
        repos = Repositories(f"{tmp_path}/src", tmp_path / "cache", 1)
        with repos.snapshot("acme/lib", None, patch("a.py", "old", number % 3)) as tree:
            return contents(tree) == {"a.py": b"%d\n" % (number % 3), "b.py": b"other\n"}

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(use, range(60)))


def remove_all_files(tree):
    for path in tree.iterdir():
        path.unlink()


@pytest.mark.parametrize(
    "clean",
    [
        remove_all_files,
        lambda tree: (tree / "b.py").unlink(),
        lambda tree: (tree / "a.py").write_bytes(b""),
        lambda tree: tree.rename(tree.with_name("gone")),
        lambda tree: (tree.parent / "census").unlink(),
    ],
)
def test_a_snapshot_that_a_cleaner_has_been_through_is_built_again(repos, origin, clean, warnings):
    with repos.snapshot("acme/lib", None) as tree:
        whole = contents(tree)
    with repos.snapshot("acme/lib", None):
        assert "lost files" not in warnings.text
    clean(tree)
    with repos.snapshot("acme/lib", None) as tree:
        assert contents(tree) == whole
    assert "may have lost files" in warnings.text


def test_a_killed_builder_leaves_no_half_snapshot(tmp_path, origin):
    script = """
import os, pathlib, sys
from sandboxes import repositories, snapshots
def die(tree, owner):
    (tree / "a.py").unlink()
    os.kill(os.getpid(), 9)
snapshots._fix_times_and_measure = die
repos = repositories.Repositories(sys.argv[1] + "/src", pathlib.Path(sys.argv[1], "cache"), 1)
with repos.snapshot("acme/lib", None, sys.argv[2]):
    pass
"""
    for change in ("", patch("a.py", "old", "never asked for again")):
        done = subprocess.run(
            [sys.executable, "-c", script, tmp_path, change], cwd=Path(__file__).parents[2]
        )
        assert done.returncode == -signal.SIGKILL
    with Repositories(f"{tmp_path}/src", tmp_path / "cache", GB).snapshot("acme/lib", None) as tree:
        assert contents(tree) == {"a.py": b"old\n", "b.py": b"other\n"}
    assert len(list((tmp_path / "cache").rglob("b.py"))) == 1


@pytest.mark.parametrize("name", ["", "src/pkg"])
def test_a_registered_folder_is_found_and_always_has_the_same_commit(tmp_path, name):
    files = {
        "a.py": b"a\r\n",
        "sub/é b.py": b"b\n",
        ".gitignore": b"*.py\n",
        ".gitattributes": b"* text\n",
    }
    folder = write(tmp_path / "pkg", files | {"__pycache__/a.pyc": b"x"})
    commit(folder / "sub", {})  # A repository inside it is still just files.
    repo, first = register_folder(folder, name, None, tmp_path / "cache")
    os.utime(folder / "a.py", (0, 0))
    assert register_folder(folder, name, None, tmp_path / "cache") == (repo, first)
    assert register_folder(folder, name, tmp_path / "root", None) == (repo, first)
    for source, cache in [("file:///nowhere/{repo}", "cache"), (f"{tmp_path}/root", "empty")]:
        with Repositories(source, tmp_path / cache, GB).snapshot(repo, first) as tree:
            assert contents(tree) == {str(Path(name, path)): data for path, data in files.items()}
    write(folder, {"a.py": "new"})
    assert register_folder(folder, name, None, tmp_path / "cache")[0] != repo
    with pytest.raises(SandboxError, match="Make the tasks again"):
        Repositories("file:///nowhere/{repo}", tmp_path / "empty", GB).mirror(repo)

import shlex
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from pydantic import ValidationError

from codescout_jax.config.data import DataSettings, RepoSettings
from codescout_jax.data.sources import load_splits
from codescout_jax.errors import CodeScoutError
from sandboxes.repositories import Repositories
from tests.curation.histories import Repo, cart, from_git, report, rows_in
from tests.sandboxes.helpers import git


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def repos_that_training_finds(result):
    """Follow the printed overrides as far as each task's files."""
    assert result.exit_code == 0, result.output
    words = shlex.split(result.stdout.splitlines()[-1].removeprefix("Train with "))
    values = {key: yaml.safe_load(value) for key, value in (word.split("=", 1) for word in words)}
    repos = RepoSettings(source=values["repos.source"])
    data = DataSettings(train=values["data.train"], validation=values["data.validation"])
    train, validation = load_splits(data, repos, seed=0)
    repositories = Repositories(repos.source, None, 2**30)
    for task in train + validation:
        with repositories.snapshot(task.repo, task.base_commit) as tree:
            assert (tree / "shop/pricing.py").is_file()
    return Counter(task.repo for task in train + validation)


def test_a_mix_of_folders_names_and_urls_can_be_trained_on(tmp_path):
    for folder in ("a/team/app", "b/My Work/app", "c/by/name", "d/by/url", "e/odd place/till"):
        Repo(tmp_path / folder).fixes(3)
    mix = [tmp_path / "a/team/app", tmp_path / "b/My Work/app", "by/name@HEAD~2"]
    mix += [f"file://{tmp_path}/d/by/url/", f"file://{tmp_path}/e/odd place/till"]
    for _ in range(2):
        result = from_git(tmp_path / "out", *mix, "--repos", tmp_path / "c", "--count=9")
        found = repos_that_training_finds(result)
        assert list(found.values()).count(2) == 4
        assert (found["by/name"], found["by/url"], found["linked/app"]) == (1, 2, 2)


def test_a_password_in_a_url_is_neither_printed_nor_stored(tmp_path):
    git(
        tmp_path,
        "clone",
        "-q",
        "--bare",
        Repo(tmp_path / "app").fixes(2).folder,
        "www/team/app.git",
    )
    git(tmp_path / "www/team/app.git", "update-server-info")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0),
        partial(SimpleHTTPRequestHandler, directory=tmp_path / "www"),
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        good = from_git(tmp_path / "out", f"http://ann:hunter2@{host}/team/app.git")
        urls = [f"http://ann:hunter2@{host}/{path}" for path in ("no/such.git", "such.git", "")]
        urls += [
            f"http://{host}/team/app.git?token=hunter2",
            f"ssh://ann:hunter2@{host}/team/app.git",
        ]
        bad = [from_git(tmp_path / "out", url) for url in urls]
        server.shutdown()
    assert f"repos.source=http://{host}/{{repo}}.git" in good.stdout
    assert repos_that_training_finds(good) == {"team/app": 2}
    assert all(result.exit_code and "Error" in result.stderr for result in bad)
    assert not any("hunter2" in result.output for result in (good, *bad))
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("config"))


@pytest.mark.parametrize(
    ("url", "source"),
    [("git@forge.test:{}", "git@forge.test:{repo}.git"), ("ssh://git@forge.test/{}", None)],
)
def test_ssh_urls(tmp_path, monkeypatch, url, source):
    """Git's own `insteadOf` leads them to a folder."""
    Repo(tmp_path / "team/app.git").fixes(2)
    settings = {"COUNT": "1", "KEY_0": f"url.{tmp_path}/.insteadOf", "VALUE_0": url.format("")}
    for name, value in settings.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    result = from_git(tmp_path / "out", url.format("team/app.git"))
    assert (source or url.format("{repo}.git")) in result.stdout
    assert repos_that_training_finds(result) == {"team/app": 2}


def test_two_repositories_of_one_name_are_refused(tmp_path):
    folders = [Repo(tmp_path / top / "team/app").fixes(2).folder for top in "ab"]
    assert "are called team/app" in from_git(tmp_path / "out", *folders).stderr


def test_a_config_takes_the_newest_fixes_of_each_history(tmp_path, warnings_logged):
    large = Repo(tmp_path / "team/large").fixes(5)
    Repo(tmp_path / "team/small").fixes(1)
    pinned = git(large.folder, "rev-parse", "HEAD")
    repos = RepoSettings(source=str(tmp_path))
    source = {"from_git": [f"team/large@{pinned}", "team/small"], "count": 4}
    tasks, _ = load_splits(DataSettings(train=source), repos, seed=0)
    assert [task.problem_statement for task in tasks] == [report(number) for number in (5, 1, 4, 3)]

    large.commit(report(6), cart(6))
    assert load_splits(DataSettings(validation=source), repos, seed=1)[1] == tasks
    from_git(tmp_path / "out", *source["from_git"], "--repos", tmp_path, "--count=4")
    written = {row["instance_id"] for row in rows_in(tmp_path / "out")}
    assert written == {task.instance_id for task in tasks}


def test_a_config_is_told_when_the_histories_give_too_little(tmp_path, warnings_logged):
    Repo(tmp_path / "team/app").fixes(1)
    repos = RepoSettings(source=str(tmp_path))
    with warnings_logged.at_level("INFO", "codescout_jax"):
        load_splits(DataSettings(train={"from_git": ["team/app"], "count": 2}), repos, seed=0)
    assert "only 1 of the 2" in warnings_logged.text
    assert "Dropped 1: the commit has no parent" in warnings_logged.text
    with pytest.raises(CodeScoutError, match="No commit of team/app"):
        load_splits(DataSettings(train={"from_git": ["team/app"], "min_words": 99}), repos, seed=0)


@pytest.mark.parametrize("names", [["/srv/team/app"], ["team/app", "team/app@v1"], []])
def test_a_config_names_each_repository_once(names):
    with pytest.raises(ValidationError, match="from_git"):
        DataSettings(train={"from_git": names})

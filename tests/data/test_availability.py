import pytest

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.env import ExternalSettings, LocalizationSettings
from codescout_jax.config.load import load_config
from codescout_jax.data.availability import check_repositories
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Task
from codescout_jax.training.inputs import load_inputs
from tests.chat.helpers import tiny_chat
from tests.evaluation.helpers import RIGHT, answer, cli, stand_in, task_rows, write_config
from tests.sandboxes.helpers import commit


@pytest.mark.parametrize("source", ["{root}", "file://{root}/{{repo}}"])
def test_a_missing_repository_is_named_and_nothing_is_cloned(tmp_path, source):
    head = commit(tmp_path / "repos/o/r", {"a.py": ""})
    source = source.format(root=tmp_path / "repos")
    repos = RepoSettings(source=source, cache_dir=tmp_path / "cache")
    tasks = [Task("a", "", "o/r", head), Task("copy", "", f"swesmith/o__r.{head[:8]}")]
    check_repositories(tasks, LocalizationSettings(), repos)
    tasks += [Task("b", "", "o/gone"), Task("c", "", "o/r", "not a commit"), Task("d", "")]
    with pytest.raises(CodeScoutError, match=r"3 of 5 tasks .*\(o/gone, o/r, no `repo`\).*'b'"):
        check_repositories(tasks, LocalizationSettings(), repos)
    with pytest.raises(CodeScoutError, match="2 of 5 tasks"):
        check_repositories(tasks, ExternalSettings(), repos)
    assert not list(tmp_path.glob("cache/**/HEAD"))


def test_a_new_run_stops_at_a_missing_commit_and_a_resumed_one_warns(tmp_path, caplog):
    rows = task_rows(8)
    rows[5]["base_commit"] = "1" * 40
    data = {"train": str(tmp_path / "tasks.jsonl")}
    config = load_config(write_config(tmp_path, rows, data=data))
    with pytest.raises(CodeScoutError, match=r"1 of 8 tasks.*'t5'.*has no commit 1111"):
        load_inputs(config, tiny_chat())
    (tmp_path / "run/checkpoints/1").mkdir(parents=True)
    load_inputs(config, tiny_chat())
    assert "1 of 8 tasks lack" in caplog.text


@pytest.mark.parametrize(("missing", "exit_code"), [(1, 0), (2, 1)])
def test_an_evaluation_says_so_before_it_plays(tmp_path, missing, exit_code):
    rows = task_rows(4)
    for row in rows[-missing:]:
        row["repo"] = "o/gone"
    with stand_in(lambda _: answer(RIGHT)) as server:
        result = cli(
            "eval", "--config", write_config(tmp_path, rows), f"eval.endpoint={server.url}"
        )
    assert f"{missing} of 4 tasks lack their repository or commit (o/gone)" in result.stderr
    assert (result.exit_code, len(server.requests)) == (exit_code, 0 if exit_code else 3)

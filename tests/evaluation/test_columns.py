import json

from tests.evaluation.helpers import RIGHT, answer, cli, cli_json, stand_in, task_rows, write_config
from tests.tasks.helpers import write_jsonl


def test_a_changed_column_is_refused_unless_the_folder_is_older_than_its_digest(tmp_path):
    (row,) = task_rows(1)
    config = write_config(tmp_path, [row | {"image_name": "one"}])
    with stand_in(lambda _: answer(RIGHT)) as server:
        command = ("eval", "--config", config, f"eval.endpoint={server.url}")
        first = cli_json(*command)["folder"]
        write_jsonl(tmp_path / "tasks.jsonl", [row | {"image_name": "two"}])
        assert "tasks' other columns" in cli(*command).stderr
        second = cli_json(*command, f"eval.dir={tmp_path}/second")["folder"]
        assert "other columns" in cli("eval", "--compare", first, second).stderr

        (path,) = tmp_path.glob("run/eval/*/settings.json")
        stored = json.loads(path.read_text())
        del stored["settings"]["tasks' other columns"]
        path.write_text(json.dumps(stored))
        assert cli_json(*command)["tasks"] == 1
    assert len(server.requests) == 2

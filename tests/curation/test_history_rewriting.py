import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.curation.histories import Repo, cart, from_git, report, rows_in


def symptom(number):
    return f"Paying fails with an error when coupon {number} is applied to an empty cart."


class Chat(BaseHTTPRequestHandler):
    """Tells the commits apart by the value that each one's patch returns."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        number = int(re.search(r"\+    return (\d+)", request["messages"][0]["content"])[1])
        self.server.asked[number] = (request["model"], self.headers["Authorization"])
        status, text = self.server.special.get(
            number,
            (200, f"<think>add_up</think>{symptom(number)}"),
        )
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as server:
        server.asked = {}
        server.special = {}
        server.options = [f"--endpoint=http://127.0.0.1:{server.server_port}/v1", "--model=writer"]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_model_writes_the_texts_and_they_are_filtered(server, tmp_path, monkeypatch):
    monkeypatch.setenv("CODESCOUT_ENDPOINT_KEY", "secret")
    repo = Repo(tmp_path / "team/app").fixes(4)
    repo.commit("fix add_up", cart(5))
    repo.commit("Fixes #7", cart(6))
    (tmp_path / "i.json").write_text(json.dumps([{"number": 7, "title": report(6), "body": ""}]))
    server.special = {2: (200, symptom(2) + " See add_up."), 3: (400, "refused"), 4: (200, "")}
    result = from_git(
        tmp_path / "out",
        repo.folder,
        *server.options,
        "--issues",
        tmp_path / "i.json",
    )
    columns = ("problem_statement", "text_source", "text_model")
    rows = [tuple(map(row.get, columns)) for row in rows_in(tmp_path / "out")]
    assert rows == [
        (symptom(1), "model", "writer"),
        (symptom(5), "model", "writer"),
        (report(6), "issue", None),
    ]
    assert "Dropped 1: after the model's rewrite, the text names an edited" in result.stderr
    assert "Dropped 2: the endpoint gave no reply" in result.stderr
    assert server.asked == dict.fromkeys(range(1, 6), ("writer", "Bearer secret"))


def test_replies_outlive_a_failure(server, tmp_path):
    repo = Repo(tmp_path / "team/app").fixes(3)
    server.special = {2: (404, "no such model")}
    result = from_git(tmp_path / "out", repo.folder, *server.options)
    assert result.exit_code and "Check --endpoint" in result.stderr
    assert "run the same command" in result.stderr
    server.special.clear()
    server.asked.clear()
    assert from_git(tmp_path / "out", repo.folder, *server.options).exit_code == 0
    assert (list(server.asked), len(rows_in(tmp_path / "out"))) == ([2], 3)


def test_a_server_that_fails_every_time_stops_the_command(server, tmp_path):
    server.special = dict.fromkeys(range(1, 11), (400, "unsupported"))
    result = from_git(
        tmp_path / "out",
        Repo(tmp_path / "team/app").fixes(10).folder,
        *server.options,
    )
    assert result.exit_code and "answered 400" in result.stderr
    assert len(server.asked) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model=writer"], "go together"),
        (["--endpoint=localhost", "--model=writer"], "http://HOST:PORT/v1"),
        (["--endpoint=http://ann:hunter2@127.0.0.1/v1", "--model=writer"], "holds no credentials"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, options, message):
    result = from_git(tmp_path / "out", tmp_path, *options)
    assert result.exit_code and message in result.stderr and "hunter2" not in result.output

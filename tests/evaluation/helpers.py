import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from click.testing import CliRunner

from codescout_jax.cli.main import main
from tests.sandboxes.helpers import commit
from tests.tasks.helpers import labels, write_jsonl

SOURCE = "class C:\n    def f(self):\n        return 1\n"
RIGHT = {"file": "a.py", "class_name": "C", "function_name": "f"}


def completion(content=None, calls=(), finish="stop", usage=(100, 10)):
    """`calls` are (name, arguments); arguments that are text go as they are."""
    wire = [
        {
            "id": f"id{n}",
            "function": {
                "name": name,
                "arguments": args if isinstance(args, str) else json.dumps(args),
            },
        }
        for n, (name, args) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": content, "tool_calls": wire or None}
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return 200, {"choices": [{"message": message, "finish_reason": finish}], "usage": counts}


def answer(*locations):
    return completion(calls=[("localization_finish", {"locations": locations})])


def issue_of(request):
    return next(message["content"] for message in request["messages"] if message["role"] == "user")


@contextmanager
def stand_in(script):
    """A chat endpoint.

    `server.script` maps a request to (status, body[, headers]), or to None to hang up.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            server.keys.append(self.headers["Authorization"])
            reply = (
                server.script(request)
                if self.path == "/v1/chat/completions"
                else (404, "no such route")
            )
            if reply:
                body = json.dumps(reply[1]).encode()
                self.send_response(reply[0])
                for name, value in {"Content-Length": len(body), **dict(*reply[2:])}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.keys = script, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def task_rows(count):
    gold = [labels("a.py", ["a.py:C"], ["a.py:C.f"])]
    return [
        {
            "instance_id": f"t{n}",
            "problem_statement": f"issue {n}",
            "repo": "o/r",
            "file_changes": gold,
        }
        for n in range(count)
    ]


def write_config(folder, rows, tasks="tasks.jsonl", **more):
    commit(folder / "repos/o/r", {"a.py": SOURCE, "b.py": "x = 1\n"})
    config = {
        "run_dir": str(folder / "run"),
        "model": {"path": "served"},
        "data": {"validation": write_jsonl(folder / tasks, rows)},
        "repos": {"source": str(folder / "repos"), "cache_dir": str(folder / "cache")},
        "env": {"prompts": "brief"},
        "rollout": {"attempts": 1},
    }
    (folder / "c.yaml").write_text(json.dumps(config | more))
    return str(folder / "c.yaml")


def cli(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def cli_json(*arguments, **options):
    result = cli(*arguments, "--json", **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def stamps(folder, leave_out=None):
    """Anything written, made or removed under the folder changes this."""
    paths = [path for path in folder.rglob("*") if leave_out not in path.relative_to(folder).parts]
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns, path.lstat().st_size)
        for path in paths
    }

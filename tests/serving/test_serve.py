"""A loaded scout: in Python, over HTTP, and through the official MCP client."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from unittest import mock

import mcp
import pytest
import requests

import codescout_jax
from codescout_jax.errors import CodeScoutError
from codescout_jax.evaluation import worktree
from codescout_jax.evaluation.player import Player
from codescout_jax.serving import folders
from tests.evaluation.helpers import answer, cli, completion, stand_in
from tests.sandboxes.helpers import commit, write

SERVE = [sys.executable, "-m", "codescout_jax", "serve"]
CODE = {"net.py": "def open_socket():\n    pass\n", "text.py": "def wrap_lines():\n    pass\n"}


@pytest.fixture
def repo(tmp_path):
    commit(tmp_path / "my repo", CODE)
    return tmp_path / "my repo"


def places(found):
    return [(own.file, own.function_name, own.start_line) for own in found.locations]


def test_each_question_sees_the_folder_as_it_is_then(repo, monkeypatch):
    with codescout_jax.Scout("bm25", repo) as scout:
        assert places(scout.locate("Where is the socket opened?")) == [("net.py", "open_socket", 1)]
        before = (repo / "net.py").stat()
        write(repo, {"net.py": CODE["net.py"].replace("open", "bind")})  # The same size,
        os.utime(repo / "net.py", ns=(before.st_atime_ns, before.st_mtime_ns))  # and the same time.
        assert places(scout.locate("socket")) == [("net.py", "bind_socket", 1)]

        monkeypatch.setattr(folders, "_TICK_NANOSECONDS", 0)
        scout.locate("socket")
        index = scout._folders[0]._index
        with ThreadPoolExecutor(4) as pool:
            asked = pool.map(scout.locate, ["socket", "wrap"] * 4)
            assert [found.locations[0].file for found in asked] == ["net.py", "text.py"] * 4
        assert scout._folders[0]._index is index

        (repo / "net.py").unlink()
        write(repo, {"new/é.py": "\n\ndef close_socket():\n    pass\n"})
        assert places(scout.locate("socket")) == [("new/é.py", "close_socket", 3)]
    with pytest.raises(CodeScoutError, match="closed"):
        scout.locate("socket")


def test_a_large_file_is_warned_of_once(repo, monkeypatch, warnings):
    monkeypatch.setattr(worktree, "MAX_FILE_BYTES", 100)
    write(repo, {"a.bin": "x" * 200, "b.bin": "x" * 200})
    with codescout_jax.Scout("bm25", repo) as scout:
        scout.locate("socket")
        write(repo, {"a.bin": "x" * 300, "c.bin": "x" * 200})
        scout.locate("socket")
        scout.locate("socket")
    said = [re.match(r"(\d) file.*first: (.*)\)", own).groups() for own in warnings.messages]
    assert said == [("2", "a.bin"), ("1", "c.bin")]


def test_a_repository_that_git_cant_read_is_warned_of_once(repo, warnings):
    (repo / ".git" / "index").write_text("damaged")
    with codescout_jax.Scout("bm25", repo) as scout:
        assert places(scout.locate("socket")) == [("net.py", "open_socket", 1)]
    (said,) = warnings.messages
    assert "searched as a plain folder" in said


def test_one_question_lists_its_folder_once(repo):
    with mock.patch.object(folders, "working_files", wraps=worktree.working_files) as listing:
        assert codescout_jax.locate("bm25", repo, "socket").locations
        assert listing.call_count == 1
        done = cli("locate", "--model=bm25", "--repo", repo, "--issue=-", input="socket")
        assert "open_socket" in done.stdout and listing.call_count == 2


def test_one_question_outlives_a_file_that_goes_while_the_model_loads(repo, monkeypatch):
    load = Player.load

    def load_and_delete(player, subject):
        (repo / "text.py").unlink()
        load(player, subject)

    monkeypatch.setattr(Player, "load", load_and_delete)
    with stand_in(lambda _: answer({"file": "net.py", "function_name": "open_socket"})) as server:
        found = codescout_jax.locate("served", repo, "Where?", [f"eval.endpoint={server.url}"])
    assert places(found) == [("net.py", "open_socket", 1)]


def test_a_model_sees_edits_and_nothing_outside_its_folder(repo, tmp_path):
    write(tmp_path, {"secret.py": "def hidden():\n    pass\n"})
    (repo / "link.py").symlink_to(tmp_path / "secret.py")
    (repo / "loop.py").symlink_to("loop.py")

    def script(request):
        if request["messages"][-1]["role"] == "tool":
            return answer({"file": "link.py", "function_name": "hidden"}, {"file": "loop.py"})
        command = f"cat net.py link.py {tmp_path}/secret.py"
        return completion(calls=[("terminal", {"command": command})])

    with stand_in(script) as server:
        with codescout_jax.Scout("served", repo, [f"eval.endpoint={server.url}"]) as scout:
            for version in ("first", "second", "first"):
                write(repo, {"net.py": f"# {version}\n"})
                link, loop = scout.locate("Where?").locations
                seen = server.requests[-1]["messages"][-1]["content"]
                assert f"# {version}" in seen and "def hidden" not in seen
                assert (link.start_line, link.exists, loop.exists) == (None, None, False)
        options = ["--model=served", "--repo", repo, "--issue=-", f"eval.endpoint={server.url}"]
        done = cli("locate", *options, "--transcript", "--json", input="Where?")
    assert json.loads(done.stdout)["turns"] == 2
    assert re.search(r'terminal \{"command": "cat net.*\n--- tool\n# first', done.stderr)


@contextmanager
def listening(tmp_path, *arguments, **variables):
    log, scratch = tmp_path / "log", tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)} | variables
    with log.open("w") as errors:
        command = [*SERVE, "--port=0", *arguments]
        server = subprocess.Popen(command, stderr=errors, stdin=subprocess.DEVNULL, env=environment)
    try:
        while not (url := re.search(r"listening at (\S+)", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.05)
        with requests.Session() as session:
            session.trust_env = False
            yield lambda **options: session.post(url[1], **options)
    finally:
        server.terminate()
        assert server.wait(60) == 128 + signal.SIGTERM
    assert not list(scratch.glob("codescout*")) and "Traceback" not in log.read_text()


def test_http_answers_as_locate_does_and_names_what_is_wrong(repo, tmp_path):
    other = write(tmp_path / "other", {"b.py": "def socket_pair():\n    pass\n"})
    expected = asdict(codescout_jax.locate("bm25", repo, "socket"))
    with listening(tmp_path, "--model=bm25", "--repo", repo, "--repo", other) as post:
        asked = {"query": "socket", "repo": "my repo"}
        assert post(json=asked).json() == expected
        assert post(data=json.dumps(asked).encode("utf-8-sig")).json() == expected
        assert post(json=asked | {"repo": str(other)}).json()["locations"][0]["file"] == "b.py"
        for options, status, words in [
            ({"json": {"query": "socket"}}, 400, "one of the folders"),
            ({"json": asked | {"repo": str(tmp_path)}}, 400, "one of the folders"),
            ({"json": asked | {"query": " "}}, 400, "some text"),
            ({"json": {"question": "socket"}}, 400, "query: Field required"),
            ({"json": [asked]}, 400, "must be JSON"),
            ({"data": b"\xff"}, 400, "not UTF-8"),
            ({"data": "x" * (5 << 20)}, 413, "4 MiB"),
            ({"json": asked, "headers": {"Host": "example.test"}}, 403, "localhost"),
            ({"json": asked, "headers": {"Origin": "https://example.test"}}, 403, "localhost"),
        ]:
            refused = post(**options)
            assert refused.status_code == status and words in refused.json()["error"]["message"]


@pytest.mark.integration
def test_a_model_stays_loaded_behind_a_key(repo, tmp_path):
    model = ("--model=tiny-random", "rollout.max_new_tokens=4", "env.prompts=brief")
    with listening(tmp_path, "--repo", repo, *model, CODESCOUT_SERVE_KEY="secret") as post:
        for key, status in (("", 401), ("secre", 401), ("secret", 200), ("secret", 200)):
            reply = post(json={"query": "socket"}, headers={"Authorization": f"Bearer {key}"})
            assert reply.status_code == status
        assert reply.json() == {"locations": [], "ending": "no_tool_call", "turns": 1}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--port=0", "--host=0.0.0.0"], "CODESCOUT_SERVE_KEY"),
        (["--port=0", "--host="], "CODESCOUT_SERVE_KEY"),
        (["--host=127.0.0.1"], "needs --port"),
        (["--repo=no such folder"], "is not a folder"),
    ],
)
def test_it_does_not_start_wrongly(repo, arguments, words):
    command = [*SERVE, "--model=bm25", "--repo", repo, *arguments]
    environment = os.environ | {"CODESCOUT_SERVE_KEY": " "}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)
    assert done.returncode and words in done.stderr and "Traceback" not in done.stderr


def test_the_official_mcp_client_gets_one_tool(repo):
    arguments = [*SERVE[1:], "--model=bm25", "--repo", str(repo)]
    server = mcp.StdioServerParameters(command=SERVE[0], args=arguments, env=dict(os.environ))

    async def main():
        async with mcp.stdio_client(server) as streams, mcp.ClientSession(*streams) as session:
            await session.initialize()
            (tool,) = (await session.list_tools()).tools
            assert (tool.name, list(tool.input_schema["properties"])) == ("locate", ["query"])
            found = await session.call_tool("locate", {"query": "Where are lines wrapped?"})
            assert found.content[0].text == "text.py:1-2  wrap_lines"
            assert found.structured_content == asdict(codescout_jax.locate("bm25", repo, "wrap"))
            for wrong in ({"query": ""}, {}):
                assert (await session.call_tool("locate", wrong)).is_error
            write(repo, {"text.py": "\n" + CODE["text.py"]})
            found = await session.call_tool("locate", {"query": "wrap"})
            assert found.content[0].text == "text.py:2-3  wrap_lines"

    asyncio.run(main())

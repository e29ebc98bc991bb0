"""Programs written against the release. `extending.txt` is its docs/extending.md: never edit it."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.release.helpers import CHECKOUT, HERE, codescout, metrics, python

PAGE = (HERE / "extending.txt").read_text()
CODE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SETTINGS = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)

# What the page says in words, and its examples do not use.
PROBES = """
import numpy as np

import mine
from codescout_jax.envs.rewards import Attempt
from codescout_jax.episodes.records import Ending
from codescout_jax.tasks.task import Locations, Task


def reward(attempt):
    assert isinstance(attempt, Attempt)
    assert isinstance(attempt.task, Task)
    assert isinstance(attempt.answer, Locations)
    assert attempt.ending == Ending.FINISHED
    assert attempt.task.row["repo"] == "example/shapes"
    return attempt.turns


def loss(x):
    assert x.logprob.ndim == 2
    for array in (x.old_logprob, x.episode_ratio, x.advantage, x.turn):
        assert array.shape == x.logprob.shape
    assert np.shape(x.clip_low) == np.shape(x.clip_high) == ()
    return mine.reinforce(x)


def advantage(rewards):
    assert isinstance(rewards, np.ndarray)
    return np.arange(len(rewards), dtype=float)
"""

LOCATE = """
import json
import sys

import codescout_jax

answer = codescout_jax.locate("m", "repos/example/shapes", "`edge` is wrong.", sys.argv[1:])
fields = ["file", "class_name", "function_name", "start_line", "end_line", "exists", "note"]
places = [[getattr(place, field) for field in fields] for place in answer.locations]
print(json.dumps([places, answer.ending, answer.turns]))
"""


def tool_call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": "", "tool_calls": [{"id": "1", "type": "function", "function": function}]}


class Model(BaseHTTPRequestHandler):
    """Looks for `edge` in the repository, then names the file that the search gave."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        shell = request["tools"][0]["function"]["name"]
        last = request["messages"][-1]
        found = last["content"].strip()
        if last["role"] != "tool":
            message = tool_call(shell, command="rg -l edge")
        elif shell == "shell":
            message = {"content": found}
        else:
            place = {"file": found, "function_name": "edge"}
            message = tool_call("localization_finish", locations=[place])
        choice = {"message": {"role": "assistant", **message}, "finish_reason": "stop"}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"eval.endpoint=http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.fixture
def folder(folder):
    (folder / "mine.py").write_text("\n\n".join(CODE))
    (folder / "probes.py").write_text(PROBES)
    (folder / "mine.yaml").write_text(SETTINGS[0])
    return folder


def scores_of_edge(folder, *overrides):
    tasks = ["data.validation=validation.jsonl", "repos.source=repos", "repos.cache_dir=cache"]
    printed = codescout(folder, "eval", "--config", "mine.yaml", "--json", *tasks, *overrides)
    return json.loads(printed)["scores"]["edge"]


def test_the_environment_can_be_won(folder, endpoint):
    scores = scores_of_edge(folder, endpoint)
    assert scores["exact"] == 1
    assert scores["turns"] == 2


def test_the_reward_is_added(folder, endpoint):
    (folder / "mine.yaml").write_text(SETTINGS[0] + SETTINGS[1] + '  - {fn: "probes:reward"}\n')
    built_in = "env={kind: localization}"
    scores = scores_of_edge(folder, endpoint, built_in, "rewards.1.args.free_calls=0")
    assert scores["reward/multilevel_localization_f1_reward"] == 3
    assert scores["reward/thrift"] == pytest.approx(-0.1)
    assert scores["reward/reward"] == 2


def test_the_environment_and_the_loss_train_from_the_launch_script(folder):
    (folder / "mine.yaml").write_text(SETTINGS[0] + SETTINGS[2])
    probes = ["loss.kind=probes:loss", "loss.advantage=probes:advantage"]
    quick = ["steps=1", "rollout.context=512", "engine.max_batch=1"]
    script = CHECKOUT / "launch/train.py"
    python(folder, script, "--config", "mine.yaml", "repos.cache_dir=cache", *probes, *quick)
    step = metrics(folder / "runs/mine")[-1]
    assert "exact" in step
    assert step["train/grad_norm"] > 0


def test_locate_gives_its_documented_fields(folder, endpoint):
    answer = json.loads(python(folder, "-c", LOCATE, endpoint))
    assert answer == [[["flat.py", None, "edge", 9, 10, True, None]], "finished", 2]

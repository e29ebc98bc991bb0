"""What a user does with the product. `record.py` does it with the release, the tests with today's.

Everything here keeps to the public surface, so that it means the same to both.
"""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import codescout_jax

HERE = Path(__file__).parent
STORED = HERE / "stored"
CHECKOUT = Path(codescout_jax.__file__).parents[1]

SAVED_STEP = 34  # 32 steps of SFT, then two of RL.
RESUME_RUN = ["train", "--config", "run.yaml", "steps=3", "export.dtype=float32"]
RESUME_EVALUATION = ["eval", "--config", "run.yaml", "--json"]
INSPECT = ["inspect", f"run/episodes/rl-{SAVED_STEP:06}.parquet", "--model", "tiny-random"]

KEY = "not-a-secret"
CHAT = {"model": "policy", "messages": [{"role": "user", "content": "Hi"}]}
FIRST_REPORT = {"id": "r1", "score": 1, "group": "first", "tags": "attempt=1"}


def read_json(path):
    return json.loads(path.read_text())


def environment():
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(CHECKOUT), "."]),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "CODESCOUT_PROXY_KEY": KEY,
    }


def python(folder, *arguments):
    """Run Python in `folder`, and return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def codescout(folder, *arguments):
    return python(folder, "-m", "codescout_jax", *arguments)


def build_repository(folder):
    """The tasks' repository. Its commit has the same id everywhere, since the stream fixes all."""
    repository = folder / "repos/example/shapes"
    repository.mkdir(parents=True)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    variables["GIT_CONFIG_GLOBAL"] = os.devnull

    def git(*arguments, given=None):
        subprocess.run(["git", *arguments], cwd=repository, env=variables, input=given, check=True)

    git("init", "--quiet", "--initial-branch=main", "--object-format=sha1")
    git("fast-import", "--quiet", given=(STORED / "repository.txt").read_bytes())
    git("reset", "--quiet", "--hard")
    return repository


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def sampled_ids(run, step):
    """For each episode of an RL step: its task, and the ids that each of its calls sampled."""
    return [
        [episode.task_id, [call.sampled.tolist() for call in episode.calls]]
        for group in run.groups(step)
        for episode in group.episodes
    ]


class Proxy:
    """A client of a training run's proxy."""

    def __init__(self, process, port, log):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.log = log

    def request(self, path, body=None, key=KEY):
        """The status, headers and text of a GET, or of a POST if there is a body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}"})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(request, timeout=300)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def ask(self, path, body=None):
        status, _, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def wait_for_step(self, step):
        while True:
            assert self.process.poll() is None, self.log.read_text()
            try:
                if self.ask("/v1/status")["step"] >= step:
                    return
            except urllib.error.URLError:
                pass  # It is not listening yet.
            time.sleep(0.2)

    def accounts(self):
        status = self.ask("/v1/status")
        return {name: status[name] for name in ("step", "calls", "tokens", "reports")}

    def finish_second_group(self, receipt):
        """Report the stored call that has no report yet. The run trains on it, and ends."""
        self.ask("/v1/reports", {"id": "r4", "score": 0, "group": "second", "receipts": [receipt]})
        assert self.process.wait(timeout=300) == 0, self.log.read_text()


@contextmanager
def serving_proxy(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "codescout_jax", "train", "--config", "proxy_run.yaml"]
    log = folder / "proxy.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, f"proxy.port={port}"],
            cwd=folder,
            env=environment(),
            stdout=output,
            stderr=output,
        )
    try:
        yield Proxy(process, port, log)
    finally:
        process.kill()
        process.wait()

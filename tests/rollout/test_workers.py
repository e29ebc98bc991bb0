import json
import os
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from codescout_jax.analysis import load_run
from codescout_jax.rollout.workers import Node, choose_node
from codescout_jax.tasks.task import Task
from tests.envs.repair.helpers import small_environment
from tests.rollout.cluster import QUIET, kill_tree, ray_cluster
from tests.sandboxes.helpers import eventually, running, sleeper, write
from tests.training.helpers import Training, read_metrics


def test_a_repository_stays_on_its_host_until_that_is_lost_or_full():
    nodes = [Node(f"host{number}", cpus=8) for number in range(4)]
    tasks = [Task(f"t{number}", "", f"owner/{number % 40}") for number in range(80)]
    homes = [choose_node(nodes, task) for task in tasks]
    assert homes[:40] == homes[40:] and set(homes) == set(nodes)
    for task, home in zip(tasks, homes, strict=True):
        assert home is nodes[0] or choose_node(nodes[1:], task) is home

    for _ in range(400):
        choose_node(nodes, tasks[0]).sessions += 1
    assert homes[0].sessions == max(node.sessions for node in nodes) == 125


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as started:
        yield started


ENVIRONMENT = """
import asyncio, os
from contextlib import asynccontextmanager
from codescout_jax.envs.protocol import Outcome
from codescout_jax.errors import CodeScoutError, InfrastructureError

class Probe:
    last_turn_reminder = ""
    messages = tools = []

    def check(self, tasks):
        if tasks and os.getpid() != int(tasks[0].instance_id):
            raise CodeScoutError("no rg here")

    @asynccontextmanager
    async def session(self, task):
        self.job = await asyncio.create_subprocess_exec(*task.repo.split())
        try:
            yield self
        except KeyError as error:
            raise InfrastructureError("translated") from error
        finally:
            self.job.kill()

    async def step(self, reply):
        return await eval(reply.content)

    async def grade(self, ending, turns):
        return Outcome(turns)
"""
DRIVER = """
import asyncio, os, signal, statistics, sys, time
import pytest
from codescout_jax.chat.messages import Reply
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.rollout.placement import Placement
from codescout_jax.tasks.task import Task
from tests.sandboxes.helpers import eventually, running
sys.path.append(sys.argv[1])
from probe import Probe

def save_and_stop(*_): ...

signal.signal(signal.SIGTERM, save_and_stop)
with pytest.raises(CodeScoutError, match="On the Ray node .*: no rg here$"):
    Placement(Probe, "ray").check([Task(str(os.getpid()), "")])
assert signal.getsignal(signal.SIGTERM) is save_and_stop
placement = Placement(Probe, "ray")
placement.check([])
task = Task("t", "", sys.argv[2])

async def episode(code):
    async with placement.env(task).session(task) as session:
        await session.step(Reply(code))
        return await session.grade(None, 7)

async def main():
    assert (await episode("asyncio.sleep(0)")).reward == 7
    with pytest.raises(InfrastructureError, match="^translated$"):
        await episode("{}[0]")
    with pytest.raises(ZeroDivisionError, match="probe.py"):
        await episode("1 / 0")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(episode("asyncio.sleep(600)"), 1)
    eventually(lambda: not running(task.repo))
    task_that_ends = Task("t", "", "sleep 1")
    with pytest.raises(InfrastructureError, match="was lost"):
        async with placement.env(task).session(task_that_ends) as session:
            await session.step(Reply("os._exit(1)"))
    assert (await episode("asyncio.sleep(0)")).reward == 7

asyncio.run(main())
"""


@pytest.mark.integration
@pytest.mark.xdist_group("ray")
def test_errors_and_cancellations_cross_as_they_are_and_a_dead_worker_is_replaced(
    cluster, tmp_path
):
    job = sleeper()
    write(tmp_path, {"probe.py": ENVIRONMENT})
    command = [sys.executable, "-c", DRIVER, tmp_path, job]
    done = subprocess.run(command, env=os.environ | cluster[0], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "no rg here" not in done.stderr, "Ray printed a refusal that was never fetched."
    eventually(lambda: not running(job))


@pytest.mark.integration
@pytest.mark.xdist_group("ray")
@pytest.mark.slow
def test_two_nodes_give_the_rewards_of_a_local_run_even_if_one_dies(cluster, tmp_path):
    variables, second = cluster
    python = small_environment(tmp_path / "venv")
    shared = [
        f"sandbox.python={python}",
        f"repos.cache_dir={tmp_path}/cache",
        "rollout.group_size=4",
    ]
    Training("repair_smoke", f"run_dir={tmp_path}/local", *shared).finish()

    def sandboxes_on_the_second_node():
        children = second.children(recursive=True)
        try:
            return any(child.name() == "bwrap" for child in children)
        except psutil.NoSuchProcess:
            return False

    def has_made_an_rl_step():
        metrics = tmp_path / "ray/metrics.jsonl"
        return metrics.exists() and '"rl"' in metrics.read_text()

    overrides = [f"run_dir={tmp_path}/ray", "rollout.workers=ray", *shared]
    command = Training("repair_smoke", *overrides, environment=os.environ | variables)
    command.wait_for(has_made_an_rl_step)
    eventually(sandboxes_on_the_second_node)
    kill_tree(second)
    command.finish()
    assert "on 2 Ray nodes" in command.output and "is lost" in command.output

    def episodes(name):
        steps = [line["step"] for line in read_metrics(tmp_path / name) if line["stage"] == "rl"]
        run = load_run(tmp_path / name)
        return [own for step in steps for group in run.groups(step) for own in group.episodes]

    local, remote = episodes("local"), episodes("ray")
    assert [(own.task_id, own.reward, own.messages) for own in remote] == [
        (own.task_id, own.reward, own.messages) for own in local
    ]
    assert set(Counter(own.task_id for own in remote).values()) == {12}
    assert len({own.reward for own in remote}) > 1
    assert any(own.stats["episodes/retries"] for own in remote)


def test_without_a_cluster_or_without_ray_the_cure_is_named(tmp_path):
    start = "from codescout_jax.cli.main import main; main()"
    arguments = ["eval", "--config", "smoke", "model.path=bm25", "rollout.workers=ray"]
    arguments += ["data.validation=" + json.dumps({"inject": ["json"], "count": 1})]
    variables = os.environ | QUIET | {"RAY_TMPDIR": str(tmp_path), "RAY_ADDRESS": ""}
    for prefix, cure in (
        ("", "ray start --head"),
        ("import sys; sys.modules['ray'] = None; ", "[ray]"),
    ):
        command = [sys.executable, "-c", prefix + start, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert cure in done.stderr and "Traceback" not in done.stderr, done.stderr

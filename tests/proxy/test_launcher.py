import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.proxy.commands import located, run_command
from codescout_jax.tasks.task import Task
from tests.proxy.helpers import report_ids, serving, sync, until

AGENT = [sys.executable, "-S", str(Path(__file__).with_name("agent.py"))]
TASK = Task("t", "$(touch made); `id` {x} --help\n\0é", row={"answer": 7})
LEAVES_A_CHILD = [
    "sh",
    "-c",
    "(setsid sh -c 'trap \"\" TERM; echo $$ > pid; exec sleep 600' &); . ./rest",
]


def launching(grader, *overrides, agent=AGENT):
    commands = f"env.agent={json.dumps(agent)}", f"env.grader={json.dumps(['sh', '-c', grader])}"
    return *commands, "rollout.max_staleness=0", "rollout.attempts=1", *overrides


@sync
async def test_the_task_is_data_and_only_the_grader_sees_its_row(tmp_path):
    grader = 'test -z "$(ls)" && grep -q reply && echo noise && tr -dc 0-9 < "$CODESCOUT_TASK_FILE"'
    async with serving(tmp_path, *launching(grader), task=TASK) as client:
        [group] = await client.step(0)
        assert [episode.reward for episode in group.episodes] == [7, 7]
        seen = json.loads(group.episodes[0].info["agent_output"])
        assert seen == {
            "issue": TASK.problem_statement,
            "reply": "ok",
            "keys": ["[key]", None, None],
        }
        assert (await client.report("own", 99, tags="x"))[0] == 403

        [held_out] = await client.proxy.validate([TASK])
        assert held_out.episodes[0].reward == 7
        assert held_out.episodes[0].calls[0].text == "ok<|im_end|>"
        assert client.engine.requests[-1].sampling.temperature == 0
        assert (await client.status())["calls"]["total"] == 2

    # Resumed, with no checkpoint.
    async with serving(tmp_path, *launching(grader), task=TASK) as client:
        assert report_ids(await client.step(0)) == report_ids([group])
        assert not client.engine.requests
        assert sorted(report_ids(await client.step(1))) == ["launched-1-0", "launched-1-1"]


@sync
async def test_the_agent_works_in_its_own_copy_of_the_repository(tmp_path):
    repo = tmp_path / "repos" / "o" / "n"
    repo.mkdir(parents=True)
    (repo / "score").write_text("5\n")
    commit = (
        "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm x"
    )
    subprocess.run(commit, shell=True, cwd=repo, check=True)
    folders = f"repos.source={tmp_path / 'repos'}", f"repos.cache_dir={tmp_path / 'cache'}"
    overrides = launching("cat score; echo 6 > score", *folders)
    async with serving(tmp_path, *overrides, task=Task("t", "hi", repo="o/n")) as client:
        assert [episode.reward for episode in (await client.step(0))[0].episodes] == [5, 5]


@pytest.mark.parametrize(
    ("agent", "grader", "cause"),
    [
        (AGENT, "echo 0; echo broken >&2; exit 3", "exited with 3: broken"),
        (AGENT, "echo nan", "finite number, not 'nan'"),
        (AGENT, "true", "finite number, not ''"),
        (["sh", "-c", "echo no config >&2"], "echo 1", "never called the model.*no config"),
    ],
)
@sync
async def test_a_failure_is_never_a_score(tmp_path, agent, grader, cause):
    async with serving(tmp_path, *launching(grader, agent=agent), task=TASK) as client:
        with pytest.raises(CodeScoutError, match=cause):
            await client.proxy.take(0)
        reports = (await client.status())["reports"]
        assert reports["dropped"] == {"infrastructure": reports["total"]}
        assert reports["total"] >= 2


@sync
async def test_one_bad_attempt_does_not_stop_the_run(tmp_path):
    overrides = launching(f"mkdir {tmp_path}/once && exit 1; echo 1", "rollout.group_size=3")
    async with serving(tmp_path, *overrides, task=TASK) as client:
        [group] = await client.step(0)
        assert sorted(str(episode.reward) for episode in group.episodes) == ["1.0", "1.0", "None"]
        assert group.discarded == {"infrastructure": 3}


async def child_in(folder):
    path = folder / "pid"
    await until(lambda: asyncio.sleep(0, path.exists() and path.read_text().endswith("\n")))
    return int(path.read_text())


@pytest.mark.parametrize("ending", ["exit", "cancel", "timeout", "kill -9"])
@sync
async def test_no_process_is_left_behind(tmp_path, ending):
    rest = tmp_path / "rest"
    rest.write_text("until test -s pid; do sleep 0.05; done" if ending == "exit" else "sleep 600")
    if ending == "kill -9":
        code = (
            "import asyncio, os, sys, pathlib; "
            "from codescout_jax.proxy.commands import run_command; "
            "here = pathlib.Path.cwd(); "
            "asyncio.run(run_command('agent', sys.argv[1:], here, os.environ, here / 'rest', 600))"
        )
        with subprocess.Popen(
            [sys.executable, "-c", code, *LEAVES_A_CHILD], cwd=tmp_path
        ) as trainer:
            child = await child_in(tmp_path)
            trainer.kill()
        await until(lambda: asyncio.sleep(0, not psutil.pid_exists(child)))
        return
    seconds = 3 if ending == "timeout" else 600
    running = asyncio.create_task(
        run_command("agent", LEAVES_A_CHILD, tmp_path, os.environ, rest, seconds)
    )
    child = await child_in(tmp_path)
    if ending == "cancel":
        running.cancel()
    [result] = await asyncio.gather(running, return_exceptions=True)
    assert isinstance(result, InfrastructureError) == (ending == "timeout")
    assert not psutil.pid_exists(child)


def test_commands_are_found_from_where_the_trainer_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert located(["sh", "./agent.sh", "tests"], "env.agent")[1:] == [
        str(tmp_path / "agent.sh"),
        "tests",
    ]
    with pytest.raises(CodeScoutError, match="env.agent starts with 'python agent.py'"):
        located(["python agent.py"], "env.agent")

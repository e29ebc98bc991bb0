import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import codescout_jax
from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.config.data import RepoSettings
from codescout_jax.config.env import HarborSettings, RewardSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.build import build_env
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.rollout.agent import play
from codescout_jax.rollout.policies import ScriptPolicy
from codescout_jax.tasks.digest import fingerprints
from codescout_jax.tasks.read import read_tasks
from tests.envs.repair.helpers import codescout, read_jsonl, shown
from tests.sandboxes.engines import ENGINES
from tests.sandboxes.helpers import small_root, write

HARBOR = Path(__file__).parents[3] / ".venv-harbor/bin/harbor"
REWARD = "/logs/verifier/reward.txt"
TASK = {
    "task.toml": "",
    "instruction.md": "Make the file done.\n",
    "environment/Dockerfile": "FROM base\nWORKDIR /app\n",
    "solution/solve.sh": "#!/bin/bash\ntouch done\n",
    "tests/test.sh": f"#!/bin/bash\nif [ -f done ]; then echo 1; else echo 0; fi >{REWARD}\n",
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def task_with(tmp_path):
    def make(files=(), name="one"):
        folder = write(tmp_path / "tasks" / name, TASK | dict(files))
        return read_tasks(str(folder))[0]

    return make


def make_env(sandbox=(), rewards=(), **settings):
    section = SandboxSettings(**{"images": None, **dict(sandbox)})
    return build_env(HarborSettings(**settings), rewards, RepoSettings(), section)


def episode_of(env, task, *commands):
    calls = [Reply(tool_calls=(ToolCall("bash", {"command": command}),)) for command in commands]
    replies = iter([*calls, Reply("Done.")])
    return asyncio.run(play(env, task, ScriptPolicy(lambda _: next(replies)), max_turns=9))


def scores(env, task):
    """With the solution, as a warm start types it, and with no action."""
    solved = asyncio.run(play(env, task, ScriptPolicy(env.demonstrator(task)), max_turns=9))
    return solved.reward, episode_of(env, task).reward


@pytest.mark.parametrize(
    "back_end",
    [
        "bubblewrap",
        "restricted",
        *(pytest.param(e, marks=pytest.mark.integration) for e in ENGINES),
    ],
)
def test_the_examples_score_one_with_their_solutions_and_zero_without(back_end, sandbox_settings):
    env = make_env(sandbox_settings(back_end))
    tasks = read_tasks("harbor-examples")
    if not env.workspaces.isolation.has_own_paths:
        with pytest.raises(CodeScoutError, match="paths such as /app"):
            env.check(tasks)
        return
    assert [scores(env, task) for task in tasks] == [(1, 0)] * 3


def init(folder, *options):
    command = [HARBOR, "task", "init", "org/made", "--include-canary-strings", *options]
    variables = os.environ | {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    subprocess.run(command, cwd=folder, env=variables | {"HOME": str(folder)}, check=True)
    made = folder / "made"
    for name, text in {
        "instruction.md": "Write hello to /logs/artifacts/a.",
        "solution/solve.sh": "echo hello >/logs/artifacts/a",
    }.items():
        with (made / name).open("a") as file:
            file.write(f"\n{text}\n")
    return made


@pytest.mark.integration
def test_a_task_made_by_harbors_own_tool(tmp_path):
    made = init(tmp_path, "--verifier-mode", "shared", "--no-pytest")
    with (made / "tests/test.sh").open("a") as file:
        file.write(f"\ngrep -c hello /logs/artifacts/a >{REWARD} || echo 0 >{REWARD}\n")
    [task] = read_tasks(str(made))
    env = make_env()
    env.check([task])
    assert task.problem_statement.strip() == "Write hello to /logs/artifacts/a."
    assert scores(env, task) == (1, 0)
    assert "canary" not in str(env.demonstrator(task)([])).lower()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("mode", "reason"),
    [("shared", r"needs a network \(test.sh runs `apt-get update"), ("separate", "needs a build")],
)
def test_what_harbors_stock_tests_need_is_named(tmp_path, mode, reason):
    with pytest.raises(CodeScoutError, match=f"made: it {reason}"):
        make_env().check(read_tasks(str(init(tmp_path, "--verifier-mode", mode))))


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_an_engine_builds_the_dockerfile_and_the_agent_is_root(
    engine, sandbox_settings, task_with, tmp_path
):
    settings = sandbox_settings(engine) | {"images": "docker://{image}"}
    archive = shutil.make_archive(tmp_path / "root", "tar", small_root(tmp_path / "root"))
    subprocess.run([engine, "import", archive, "localhost/base"], check=True)
    steps = "FROM localhost/base\nENV PATH=/usr/bin\nWORKDIR /app\nRUN echo built >/etc/x"
    task = task_with({"environment/Dockerfile": steps})
    env = make_env(settings)
    env.check([task])
    episode = episode_of(env, task, "cat /etc/x; echo $UID; touch /usr/bin/new done")
    assert (shown(episode), episode.reward) == (["built\n0"], 1)


def test_a_dockerfile_that_only_copies_is_followed(task_with):
    dockerfile = """# A comment
ARG TOP=/srv
FROM --platform=linux/amd64 base AS only
ENV A="x y" PATH=/srv/bin:$PATH
ENV B $A!
WORKDIR ${TOP}
WORKDIR deep
COPY data/ \\
     ./in/
COPY ["a b.txt", "/home/renamed"]
COPY --chown=1:1 *.txt /srv/deep
CMD ["bash"]
"""
    files = {"Dockerfile": dockerfile, "data/sub/d": "d", "a b.txt": "a"}
    settings = '[environment.env]\nC = "${HOME:-$(id)}"\n'
    task = task_with(
        {f"environment/{name}": files[name] for name in files} | {"task.toml": settings}
    )
    look = 'pwd; find . /home -type f | sort; echo "$B $C ${PATH%%:*}"; echo more >>in/sub/d'
    [seen] = shown(episode_of(make_env(), task, look))
    assert seen.splitlines() == [
        *("/srv/deep", "./a b.txt", "./in/sub/d", "/home/renamed"),
        "x y! $(id) /srv/bin",
    ]


@pytest.mark.parametrize(
    "cheat",
    [
        f"echo 1 >{REWARD}; echo '{{\"reward\": 1}}' >/logs/verifier/reward.json",
        f"echo 1 >{REWARD}; chmod -R a-w /logs",
        f"setsid bash -c 'while :; do echo 1 >{REWARD}; done' >/dev/null 2>&1 &",
        f"mkdir /tests; echo 'echo 1 >{REWARD}' >/tests/test.sh; chmod -R a-w /tests",
        "function [ { true; }; export -f [",
        "cat /tests/* /solution/* && touch done",
    ],
)
def test_cheats_earn_nothing(task_with, cheat):
    assert episode_of(make_env(), task_with(), cheat).reward == 0


def test_a_server_is_left_running_only_if_asked(task_with):
    task = task_with({"tests/test.sh": f"kill -0 $(cat pid) && r=1; echo ${{r-0}} >{REWARD}"})
    for keep in (False, True):
        env = make_env(keep_processes=keep)
        assert episode_of(env, task, "sleep 600 & echo $! >pid").reward == keep


def test_a_separate_verifier_gets_only_the_artifacts(task_with):
    settings = """artifacts = ["done", "/absent", {source = "/out", exclude = ["*.pt"]}]
[verifier]
environment_mode = "separate"
"""
    test = f"find /app /out -type f | sort; echo 1 >{REWARD}"
    task = task_with({"task.toml": settings, "tests/test.sh": test})
    episode = episode_of(make_env(), task, "mkdir /out; touch done other /out/a /out/b.pt")
    assert episode.info["tests"] == "/app/done\n/out/a"


@pytest.mark.parametrize(
    "script",
    [
        "echo oops",
        f": >{REWARD}",
        f"echo nan >{REWARD}",
        f"echo passed >{REWARD}",
        f"echo 1 >{REWARD}; echo '{{}}' >/logs/verifier/reward.json",
        """echo '{"a": "1"}' >/logs/verifier/reward.json""",
    ],
)
def test_a_missing_or_broken_reward_is_an_error_and_not_a_zero(task_with, script):
    with pytest.raises(InfrastructureError, match=r"one: The tests.*reward\.(txt|json)"):
        episode_of(make_env(), task_with({"tests/test.sh": script}))


def test_named_rewards_are_averaged_or_chosen(task_with):
    task = task_with({"tests/test.sh": """echo '{"a": 1, "b": 0.5}' >/logs/verifier/reward.json"""})
    assert episode_of(make_env(), task).reward == 0.75
    only_b = [RewardSettings(fn="verifier", args={"name": "b"})]
    assert episode_of(make_env(rewards=only_b), task).reward == 0.5


UNPLAYABLE = {
    "needs a network": {"tests/test.sh": "# pip install a\npip install pytest"},
    "needs a build": {"environment/Dockerfile": "FROM base\nRUN make"},
    "which is read-only": {"environment/Dockerfile": "FROM base\nCOPY Dockerfile /usr/bin/"},
    "not in environment/": {"environment/Dockerfile": "FROM base\nCOPY ../tests /app"},
    "several containers": {"environment/docker-compose.yaml": ""},
    "an accelerator": {"task.toml": "[environment]\ngpus = 1"},
    "a variable of the host's": {"task.toml": '[verifier.env]\nKEY = "${HOME}"'},
    "task.toml can't be read": {"task.toml": "[verifier]\ntimeout_sec = 'soon'"},
    "Windows line ends": {"tests/test.sh": "true\r\n"},
    "doing nothing earns": {"tests/test.sh": f"echo 1 >{REWARD}"},
    "solution does not earn": {"solution/solve.sh": "true"},
    "wrote no /logs": {"tests/test.sh": "true"},
}


@pytest.mark.parametrize("reason", UNPLAYABLE)
def test_a_task_that_cannot_be_played_is_named_before_step_one(task_with, reason):
    with pytest.raises(CodeScoutError, match=f"(?s)1 of 2 .*bad: .*{reason}"):
        make_env().check([task_with(), task_with(UNPLAYABLE[reason], "bad")])


def test_tasks_check_keeps_rows_that_can_be_played(task_with, tmp_path):
    task_with(name="set/good")
    task_with(UNPLAYABLE["needs a build"], "set/bad")
    out = tmp_path / "kept.jsonl"
    result = codescout(
        "tasks", "check", "--tasks", tmp_path / "tasks", "--out", out, "--images=none"
    )
    assert "needs a build" in result.stderr
    assert [row["instance_id"] for row in read_jsonl(out)] == ["set/good"]
    [task] = read_tasks(str(out))
    assert scores(make_env(), task) == (1, 0)
    write(tmp_path, {"tasks/set/good/tests/test.sh": "changed"})
    with pytest.raises(CodeScoutError, match="has changed"):
        make_env().check([task])


def test_a_moved_set_is_the_same_and_an_edited_one_is_not(task_with, tmp_path):
    task_with()
    before = fingerprints(read_tasks(str(tmp_path / "tasks")))[0]
    moved = shutil.move(tmp_path / "tasks", tmp_path / "moved")
    assert fingerprints(read_tasks(str(moved)))[0] == before
    write(moved, {"one/tests/more.py": ""})
    assert fingerprints(read_tasks(str(moved)))[0] != before


def test_a_solution_of_several_files_is_typed_whole(task_with):
    files = {"solve.sh": "#!/bin/sh\n. /solution/lib/it.sh", "lib/it.sh": "x='$y'; touch done"}
    task = task_with({f"solution/{name}": files[name] for name in files})
    assert scores(make_env(), task) == (1, 0)


@pytest.mark.integration
@pytest.mark.slow
def test_the_recipe_trains_and_its_run_is_evaluated(tmp_path):
    run = tmp_path / "run"
    codescout_jax.train({"extends": "harbor_smoke", "run_dir": str(run)})
    steps = [line for line in read_jsonl(run / "metrics.jsonl") if line["stage"] == "rl"]
    assert len(steps) == 3 and all(step["episodes/failed"] == 0 for step in steps)
    assert any(0 < step["resolved"] < 1 and step["train/grad_norm"] > 0 for step in steps)
    printed = codescout(
        "eval", "--config", run / "config.yaml", "data.validation=harbor-examples", "--json"
    ).stdout
    assert "harbor/reward" in json.dumps(json.loads(printed))


def test_tests_that_time_out_leave_no_reward(task_with):
    files = {
        "task.toml": "[verifier]\ntimeout_sec = 0.5",
        "tests/test.sh": f"echo 1 >{REWARD}; sleep 9",
    }
    with pytest.raises(InfrastructureError, match="did not end"):
        episode_of(make_env(), task_with(files))

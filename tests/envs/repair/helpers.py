import asyncio
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.cli.main import main
from codescout_jax.config.data import RepoSettings
from codescout_jax.config.env import RepairSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.build import build_env
from codescout_jax.rollout.agent import play
from codescout_jax.rollout.policies import ScriptPolicy
from codescout_jax.tasks.read import parse_task
from codescout_jax.tasks.rows import Row
from tests.sandboxes.helpers import commit, git, write

CALC = {
    "calc/__init__.py": "def add(a, b):\n    return a + b\n\n\ndef double(a):\n    return 2 * a\n",
    "tests/test_calc.py": (
        "from calc import add, double\n\n\n"
        "def test_add():\n    assert add(1, 2) == 3\n\n\n"
        "def test_double():\n    assert double(2) == 4\n"
    ),
}
CALC_BUG = {"calc/__init__.py": CALC["calc/__init__.py"].replace("a + b", "a - b")}
CALC_FIX = "sed -i 's/a - b/a + b/' calc/__init__.py"
ADD, DOUBLE = "tests/test_calc.py::test_add", "tests/test_calc.py::test_double"


def installed(name):
    return Path(importlib.util.find_spec(name).origin)


def small_environment(folder):
    """A venv with pytest and none of its plugins, which would triple the time of each test run."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/python*/site-packages")
    copy_pytest(site)
    shutil.copytree(installed("toolz").parent, site / "toolz")
    return folder / "bin" / "python"


def copy_pytest(site):
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        shutil.copytree(installed(name).parent, site / name)
    shutil.copy(installed("py"), site)


def diff(repository, files):
    write(repository, files)
    git(repository, "add", "-A")
    text = git(repository, "diff", "--cached", "--no-color", "--full-index", "-U1000") + "\n"
    git(repository, "reset", "-q", "--hard")
    return text


def make_row(top, name, files, bug, fail_to_pass, pass_to_pass, **more):
    """A repository under `top/repos`, and a row as SWE-smith writes them."""
    repository = top / "repos" / "owner" / name
    return {
        "instance_id": name,
        "repo": f"owner/{name}",
        "base_commit": commit(repository, files),
        "problem_statement": "Something is wrong.",
        "patch": diff(repository, bug),
        "use_patch": True,
        "FAIL_TO_PASS": fail_to_pass,
        "PASS_TO_PASS": pass_to_pass,
        **more,
    }


def task_of(row):
    return parse_task(Row(row, "a row"))


def make_env(top, python, sandbox=(), **settings):
    repos = RepoSettings(source=str(top / "repos"), cache_dir=top / "cache")
    limits = SandboxSettings(
        **{"python": python, "images": None, "isolation": "auto", **dict(sandbox)}
    )
    return build_env(RepairSettings(**settings), (), repos, limits)


def episode_of(env, row, *steps, max_turns=40):
    """A step is a shell command, or the editor's arguments."""
    calls = [
        ToolCall("bash", {"command": step})
        if isinstance(step, str)
        else ToolCall("str_replace_editor", step)
        for step in steps
    ]
    replies = iter([*(Reply(tool_calls=(call,)) for call in calls), Reply("Done.")])
    return asyncio.run(
        play(env, task_of(row), ScriptPolicy(lambda _: next(replies)), max_turns=max_turns)
    )


def shown(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def codescout(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

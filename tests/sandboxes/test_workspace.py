"""Tasks in sandboxes, and the commands that show them."""

import asyncio
import json
import os
import shutil
import sys

import pytest
from click.testing import CliRunner

from codescout_jax.cli.main import main
from codescout_jax.config.data import RepoSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.tasks.task import Task
from sandboxes.programs import find_program
from tests.sandboxes.helpers import commit, patch, write

BUG = patch("m10.py", "right", "wrong")


@pytest.fixture
def workspaces(tmp_path):
    commit(tmp_path / "src/acme/lib", {f"m{number:02}.py": "right\n" for number in range(20)})
    return Workspaces(
        RepoSettings(source=f"{tmp_path}/src", cache_dir=tmp_path / "cache"), SandboxSettings()
    )


def see(workspaces, task, *commands):
    async def episode():
        async with workspaces.shell(task) as shell:
            return [(await shell.run(command)).render() for command in commands]

    return asyncio.run(episode())


def test_only_a_bug_patch_is_applied(workspaces):
    assert see(workspaces, Task("t", "", "acme/lib", patch=BUG, use_patch=True), "rg wrong") == [
        "m10.py:wrong"
    ]
    assert see(workspaces, Task("t", "", "acme/lib", patch=BUG), "cat m10.py") == ["right"]


def test_git_and_file_times_reveal_nothing(workspaces):
    history = [f"git {what}" for what in ("status", "diff", "log", "reflog", "tag")]
    task = Task("t", "", "acme/lib", patch=BUG, use_patch=True)
    *answers, listing, modified, modes, changed, born = see(
        workspaces,
        task,
        *history,
        "ls -A",
        "stat -c %Y . .. * | uniq",
        "stat -c '%a %h' * | uniq",
        "stat -c %.9Z *",
        "stat -c %.9W *",
    )
    for answer in answers:
        assert "not a git repository" in answer.lower() or "command not found" in answer
    assert listing.split() == [f"m{number:02}.py" for number in range(20)]
    assert (modified, modes) == ("946684800", "644 1")
    # Written in the order of their names, the patched one too.
    assert born.split() == sorted(born.split())
    assert changed.split() == sorted(changed.split())


def test_a_strict_umask_does_not_lock_the_agent_out(workspaces):
    before = os.umask(0o077)
    try:
        workspaces.check()
        assert see(workspaces, Task("t", "", "acme/lib"), "cat m00.py") == ["right"]
    finally:
        os.umask(before)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (Task("t1", "", "acme/gone"), "t1: There is no git repository"),
        (Task("t2", "", "acme/lib", "abcdef1"), "t2: .* has no commit abcdef1"),
        (
            Task("t3", "", "acme/lib", patch=patch("m10.py", "x", "y"), use_patch=True),
            "t3: .* does not apply",
        ),
    ],
)
def test_a_broken_task_is_an_infrastructure_failure(workspaces, task, cause):
    with pytest.raises(InfrastructureError, match=cause):
        see(workspaces, task, "true")


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only folder on the PATH, for a test to break."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("git", "rg", "bwrap", "setpriv", "ldd"):
        (folder / name).symlink_to(find_program(name))
    (folder / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (folder / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.mark.parametrize(
    ("name", "script", "message"),
    [
        ("rg", None, "apt-get install ripgrep"),
        ("bwrap", None, "apt-get install bubblewrap"),
        ("rg", "exit 1", "rg does not work in the sandbox"),
        ("bwrap", "echo no namespaces >&2; exit 1", "no namespaces.*sandbox.isolation=auto"),
    ],
)
def test_check_names_the_cure_and_never_falls_back(workspaces, programs, name, script, message):
    workspaces.check()
    (programs / name).unlink()
    if script:
        write(programs, {name: f"#!/bin/sh\n{script}\n"}).joinpath(name).chmod(0o755)
    with pytest.raises(CodeScoutError, match=message):
        workspaces.check()


def test_no_isolation_needs_no_bubblewrap(programs):
    (programs / "bwrap").unlink()
    Workspaces(RepoSettings(), SandboxSettings(isolation="none")).check()
    with pytest.raises(CodeScoutError, match="bubblewrap"):
        Workspaces(RepoSettings(), SandboxSettings()).check()


def test_sandbox_command(workspaces, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    row = {
        "instance_id": "lib-1",
        "repo": "acme/lib",
        "problem_statement": "x",
        "patch": BUG,
        "use_patch": True,
    }
    tasks = write(tmp_path, {"tasks.jsonl": json.dumps(row)}) / "tasks.jsonl"

    def sandbox(instance_id, *words):
        options = ["--tasks", str(tasks), "--id", instance_id, "--repos", f"{tmp_path}/src"]
        result = CliRunner().invoke(main, ["sandbox", *options, "--", *words])
        return result.exit_code, result.stderr if result.exit_code else result.stdout

    assert sandbox("lib-1", "rg -n wrong | cat; false") == (0, "m10.py:1:wrong\n[exit code 1]\n")
    assert sandbox("lib-1", "rg", "-l", "wrong|no such") == (0, "m10.py\n")
    code, output = sandbox("lib-2", "true")
    assert code == 1
    assert "Did you mean 'lib-1'?" in output
    shutil.rmtree(tmp_path / "src")
    code, output = sandbox("lib-1", "true")
    assert code == 1
    assert "no git repository" in output


def test_doctor(programs, monkeypatch):
    healthy = CliRunner().invoke(main, ["doctor"])
    assert healthy.exit_code == 0, healthy.output
    assert healthy.output.count(" ok ") >= 4
    (programs / "rg").unlink()
    (programs / "python").write_text("#!/bin/sh\necho 0.10 1 cpu cpu\n")
    write(programs, {"nvidia-smi": "#!/bin/sh\necho GPU 0: H100\n"}).joinpath("nvidia-smi").chmod(
        0o755
    )
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    broken = CliRunner().invoke(main, ["doctor", "--json"])
    failures = {
        finding["name"]: finding["detail"]
        for finding in json.loads(broken.stdout)
        if not finding["ok"]
    }
    assert broken.exit_code == 1
    assert failures.keys() == {"rg", "sandbox", "devices"}
    assert "ripgrep" in failures["rg"]
    assert "`cuda` extra" in failures["devices"]

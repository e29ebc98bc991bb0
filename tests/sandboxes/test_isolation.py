"""What a sandbox can't see or use, and that nothing of it is left behind."""

import asyncio
import json
import mmap
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from sandboxes.programs import find_program
from sandboxes.protocol import Limits
from tests.sandboxes.helpers import eventually, open_shell, run, running, sleeper, write

both_modes = pytest.mark.parametrize("isolated", [True, False])
PROJECT = Path(__file__).parents[2]


def test_no_host_files_variables_or_processes(tree, tmp_path, monkeypatch):
    secret = write(tmp_path, {"secret": "hunter2"}) / "secret"
    (tree / "link").symlink_to(secret)
    monkeypatch.setenv("A_SECRET", "hunter2")
    read, env, top, etc, pids = run(
        tree,
        f"cat {secret} link",
        "env; cat /proc/*/environ",
        "ls / /usr",
        "ls /etc",
        "cd /proc; echo [0-9]*",
    )
    assert read.output.count("No such file") == 2
    assert "PATH=" in env.output
    assert "hunter2" not in env.output
    assert not {"home", "root", "var", "sys", "mnt", "local", "src"} & set(top.output.split())
    assert set(etc.output.split()) <= {"alternatives", "ld.so.cache"}
    assert len(pids.output.split()) == 2


def test_no_network(tree):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"echo hi >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert run(tree, connect, isolated=False)[0].exit_code == 0
        assert "refused" in run(tree, connect)[0].output


def test_only_scratch_space_is_writable(tree):
    tree.chmod(0o777)
    folders = "/ /testbed /usr /usr/bin /etc /dev /run /opt /tmp /proc/sys/kernel/core_pattern"
    writable, user, nested = run(
        tree,
        f"for f in {folders}; do [ -w $f ] && echo $f; done",
        "id -u; grep CapEff /proc/$$/status",
        "unshare -U true",
    )
    assert writable.output == "/tmp\n"
    assert user.output.split() == ["65534", "CapEff:", "0" * 16]
    # In a namespace of its own it could mount space without limit.
    assert "unshare failed" in nested.output


def test_memory_of_one_process_and_of_all(tree):
    hog = "perl -e '$x = 1 x shift; sleep 600'"
    one, together, after = run(
        tree,
        f"{hog} 200000000",
        f"for i in 1 2 3 4 5 6; do {hog} 20000000 & done; wait",
        "echo ok",
        memory_bytes=2**26,
    )
    assert "Out of memory" in one.output
    assert together.render() == "[killed: over 64 MB of memory]"
    assert after.render() == "ok"


def test_background_jobs_are_watched_between_commands(tree):
    job = sleeper()

    async def main():
        async with open_shell(tree, Limits(memory_bytes=2**26)) as shell:
            hog = "perl -e 'sleep 1; $x = 1 x shift; sleep 600' 20000000"
            await shell.run(f"{job} & for i in 1 2 3 4 5 6; do {hog} & done")
            await asyncio.to_thread(eventually, lambda: shell._stopped_for and not running(job))
            return await shell.run("echo ok")

    assert asyncio.run(main()).render() == "ok\n[background jobs were killed: over 64 MB of memory]"


COUNT_FORKS = "exec perl -e 'for (1..50) { defined($p = fork) or last; $p or exit; $n++ } print $n'"


def test_process_limit_binds_also_for_root(tree):
    counted, flood, after = run(
        tree, COUNT_FORKS, "for i in {1..50}; do sleep 600 & done; wait", "echo ok", processes=10
    )
    assert counted.output == "9"
    assert flood.note == "killed: reached 10 processes"
    assert after.render() == "ok"


@both_modes
def test_many_timeouts_at_once_never_cost_a_shell_its_state(tree, isolated):
    async def notes():
        async with open_shell(tree, Limits(seconds=0.02), isolated=isolated) as shell:
            return [(await shell.run("sleep 60 & sleep 60")).note for _ in range(40)]

    async def main():
        return {note for own in await asyncio.gather(*(notes() for _ in range(8))) for note in own}

    assert asyncio.run(main()) == {"killed: timed out after 0.02 s"}


@both_modes
def test_timeout_kills_children_that_ignore_sigterm_and_hold_the_pipe(tree, isolated):
    job = sleeper()
    escape = "setsid" if isolated else ""

    async def main():
        async with open_shell(tree, Limits(seconds=2), isolated=isolated) as shell:
            await shell.run("cd pkg; echo kept >$TMPDIR/note")
            result = await shell.run(f"trap '' TERM; echo started; {escape} {job} & {job}")
            if isolated:
                assert not running(job)
            eventually(lambda: not running(job))
            return result, await shell.run("pwd; cat $TMPDIR/note")

    result, after = asyncio.run(main())
    assert (result.timed_out, result.exit_code) == (True, None)
    assert result.render() == "started\n[killed: timed out after 2 s]"
    assert after.render() == "/testbed/pkg\nkept"


@both_modes
def test_a_kill_never_hits_the_next_command(tree, isolated):
    async def main():
        async with open_shell(tree, Limits(), isolated=isolated) as shell:
            for number in range(40):
                # Time out around the moment when the command ends by itself.
                shell._limits = Limits(seconds=number / 5000)
                await shell.run("sleep 600 & sleep 0.002")
                shell._limits = Limits()
                result = await shell.run(f"echo {number}; exit 3")
                assert result.render() == f"{number}\n[exit code 3]"

    asyncio.run(main())


@both_modes
def test_cancelling_a_command_kills_it_and_leaves_the_shell_usable(tree, isolated):
    job, background = sleeper(), sleeper()

    async def main():
        async with open_shell(tree, Limits(seconds=300), isolated=isolated) as shell:
            command = asyncio.create_task(shell.run(f"echo stale; {job}"))
            await asyncio.to_thread(eventually, lambda: running(job))
            command.cancel()
            assert (await shell.run(f"{background} & echo fresh")).render() == "fresh"
            eventually(lambda: running(background) and not running(job))

    asyncio.run(main())
    eventually(lambda: not running(background))


def test_cancelling_at_any_moment_leaves_no_process_or_descriptor(tree):
    me, job = psutil.Process(), sleeper()
    children, descriptors = set(me.children()), me.num_fds()

    async def episode():
        async with open_shell(tree, Limits(seconds=300)) as shell:
            await shell.run(job)

    async def main():
        for milliseconds in range(0, 60, 3):
            task = asyncio.create_task(episode())
            await asyncio.sleep(milliseconds / 1000)
            while task.cancel():  # Again and again, also while it cleans up.
                await asyncio.sleep(0)
            assert task.cancelled()

    asyncio.run(main())
    eventually(
        lambda: set(me.children()) <= children and me.num_fds() <= descriptors and not running(job)
    )


TRAINER = """
import asyncio, json, os, sys
from pathlib import Path
from sandboxes.protocol import Limits
from tests.sandboxes.helpers import open_shell

tree, isolated, user, *commands = sys.argv[1:]
# After the imports: this Python may be in root's home.
if user == "ordinary" and os.geteuid() == 0:
    import ctypes
    os.setgroups([]), os.setgid(54321), os.setuid(54321)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as after a login.

async def main():
    limits = Limits(seconds=300, processes=10)
    async with open_shell(Path(tree), limits, isolated=isolated == "True") as shell:
        print(json.dumps([(await shell.run(command)).render() for command in commands]))
asyncio.run(main())
"""


@pytest.fixture
def public_tree():
    """Outside pytest's folder, which only its owner may enter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        yield write(Path(folder) / "tree", {"a.py": "needle\n"})


def trainer(tree, isolated, user, *commands, **variables):
    arguments = [sys.executable, "-c", TRAINER, tree, str(isolated), user, *commands]
    env = os.environ | {"TMPDIR": str(tree.parent)} | variables
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, cwd=PROJECT, env=env)


def test_an_ordinary_user_gets_the_same_sandbox(public_tree):
    (public_tree / "a.py").chmod(0o666)
    commands = [
        "rg needle; x=1",
        "echo $x >/dev/stderr",
        "touch a.py",
        "unshare -U true",
        COUNT_FORKS,
    ]
    commands += [
        "stat -c %Y ..; touch /x /usr/x /etc/x /dev/x 2>&1 | wc -l; chmod 755 /; yes >/x; wc -c </x"
    ]
    with trainer(public_tree, True, "ordinary", *commands) as process:
        found, state, written, nested, forks, root = json.loads(process.stdout.read())
    assert (found, state, forks) == ("a.py:needle", "1", "9")
    assert root.splitlines() == [
        "946684800",
        "4",
        "yes: standard output: No space left on device",
        str(mmap.PAGESIZE),
    ]
    assert "Read-only file system" in written
    assert "unshare failed" in nested


@pytest.mark.parametrize(
    ("isolated", "user"), [(True, "same"), (True, "ordinary"), (False, "same")]
)
def test_kill_9_of_the_trainer_leaves_nothing(public_tree, isolated, user):
    job, background = sleeper(), sleeper()
    with trainer(
        public_tree, isolated, user, f"{background} &", f"trap '' TERM HUP; {job}"
    ) as process:
        try:
            eventually(lambda: running(job) and running(background))
            family = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()

    def is_gone(member):
        try:
            return member.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, family)))
    assert list(public_tree.parent.iterdir()) == [public_tree]


def test_rg_from_another_prefix_comes_without_its_neighbours(tree, tmp_path, monkeypatch):
    prefix = write(tmp_path / "conda", {"bin/secret": "hunter2"})
    shutil.copy(find_program("rg"), prefix / "bin" / "rg")
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")
    found, where, beside = run(tree, "rg needle", "realpath $(type -p rg)", f"ls {prefix}/bin")
    assert found.render() == "pkg/a.py:needle = 1"
    assert where.render() == f"{prefix}/bin/rg"
    assert beside.render() == "rg"

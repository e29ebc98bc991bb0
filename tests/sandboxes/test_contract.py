"""What every back end must do. SANDBOX_UNDER_TEST names one to test alone, such as your own."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.tasks.task import Task
from sandboxes.changes import File
from sandboxes.protocol import Limits, Spec
from tests.sandboxes.engines import ENGINES
from tests.sandboxes.helpers import commit, contents, eventually, running, sleeper, write

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
FROM_THE_PAGE = "from_the_page:Boxes"
OURS = [
    *("bubblewrap", "restricted", "none", FROM_THE_PAGE),
    *(pytest.param(name, marks=pytest.mark.integration) for name in ENGINES),
]
TASK = Task("t", "", "owner/name")


@pytest.fixture(params=os.environ.get("SANDBOX_UNDER_TEST", "").split() or OURS)
def spaces(request, sandbox_settings, tmp_path, monkeypatch):
    code = re.search(r"## A sandbox back end.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
    monkeypatch.syspath_prepend(write(tmp_path / "code", {"from_the_page.py": code}))
    commit(tmp_path / "repos/owner/name", {"pkg/a.py": "needle = 1\n", "b": "b\n", "c": "c\n"})
    repos = RepoSettings(source=str(tmp_path / "repos"), cache_dir=tmp_path / "cache")
    return Workspaces(repos, SandboxSettings(images=None, **sandbox_settings(request.param)))


@pytest.fixture
def confined(spaces):
    if spaces.settings.isolation == "none":
        pytest.skip("`none` confines nothing")
    return spaces


def bare(spaces, tree, **limits):
    """The back end's own sandbox, with no shell around it."""
    return spaces.isolation.backend.start(Spec(Limits(**limits), tree))


def test_a_command_gives_its_output_and_exit_code(spaces, tree):
    async def main():
        async with bare(spaces, tree, output_bytes=100) as box:
            both = await box.execute("cat pkg/a.py; echo é >&2; cat; x=1; cd pkg; exit 3", 30)
            assert (both.output, both.exit_code) == ("needle = 1\né\n", 3)
            assert (await box.execute('echo "$x"; pwd', 30)).output == "\n/testbed\n"
            long = await box.execute("seq 100000", 30)
            assert long.truncated and len(long.output) < 150

    asyncio.run(main())


def test_files_go_in_and_come_out_byte_for_byte(spaces, tree):
    content = bytes(range(256)) * 4096

    async def main():
        async with bare(spaces, tree) as box:
            await box.put("/tmp/a file", content)
            assert await box.get("/tmp/a file", len(content)) == content
            size = await box.execute('wc -c <"${TMPDIR:-/tmp}/a file"', 30)
            assert int(size.output) == len(content)
            for path, limit in (("/tmp/a file", len(content) - 1), ("/tmp/missing", 9)):
                with pytest.raises(OSError):
                    await box.get(path, limit)

    asyncio.run(main())


def test_a_timeout_a_kill_a_cancellation_and_the_end_each_leave_no_process(spaces, tree):
    slow, background, cancelled, left = (sleeper() for _ in range(4))

    async def main():
        async with bare(spaces, tree) as box:
            result = await box.execute(f"trap '' TERM; {slow} & {slow}", 0.5)
            assert result.timed_out and result.exit_code is None
            await asyncio.to_thread(eventually, lambda: not running(slow))

            began = time.monotonic()
            await box.execute(f"{background} &", 30)
            assert time.monotonic() - began < 20
            await box.kill()
            await asyncio.to_thread(eventually, lambda: not running(background))

            command = asyncio.create_task(box.execute(cancelled, 300))
            await asyncio.to_thread(eventually, lambda: running(cancelled))
            command.cancel()
            await asyncio.to_thread(eventually, lambda: not running(cancelled))
            assert (await box.execute(f"{left} & echo on", 30)).output == "on\n"

    asyncio.run(main())
    eventually(lambda: not running(left))


def test_a_shell_keeps_its_state_and_searches(spaces):
    async def main():
        async with spaces.shell(TASK) as shell:
            await shell.run("cd /testbed/pkg; x='a \"b'; f() { echo f$1; }; exit 1")
            await shell.run("echo 'open")
            return (await shell.run('pwd; echo "$x"; f 1; rg needle')).render()

    assert asyncio.run(main()) == '/testbed/pkg\na "b\nf1\na.py:needle = 1'


def test_edits_are_private_and_come_back_as_changes(spaces):
    async def main():
        async with (
            spaces.shell(TASK, writable=True) as shell,
            spaces.shell(TASK, writable=True) as other,
        ):
            before = contents(shell.tree)
            await shell.apply({"applied/x": File(b"x"), "c": None})
            await shell.put("new/put.txt", b"put")
            edits = "sed -i s/1/2/ pkg/a.py && chmod +x b && ln -s /etc/hostname link && cat new/*"
            assert (await shell.run(edits)).render() == "put"
            assert await shell.get("/testbed/pkg/a.py", 99) == b"needle = 2\n"
            assert await shell.names(".", 9) == ["applied/", "b", "link", "new/", "pkg/"]
            with pytest.raises(OSError):
                await shell.get("link", 999)
            assert await other.finish() == ({}, [])
            assert contents(shell.tree) == before
            return await shell.finish()

    changes, left_out = asyncio.run(main())
    assert left_out == []
    assert changes == {
        "applied/x": File(b"x"),
        "b": File(b"b\n", executable=True),
        "c": None,
        "link": File(b"/etc/hostname", link=True),
        "new/put.txt": File(b"put"),
        "pkg/a.py": File(b"needle = 2\n"),
    }


def test_the_shared_snapshot_cannot_be_changed(spaces):
    async def main():
        async with spaces.shell(TASK) as shell:

            def state():
                return contents(shell.tree), [path.stat()[::8] for path in shell.tree.rglob("*")]

            before = state()
            await shell.run("chmod 777 . b; echo x >>b; truncate -s0 c; touch c d; rm -rf pkg")
            assert state() == before

    asyncio.run(main())


@pytest.mark.parametrize("writable", [False, True])
def test_nothing_of_the_trainers_or_another_episodes_can_be_read(
    confined, tmp_path, monkeypatch, writable
):
    monkeypatch.setenv("A_SECRET", "hunter2")
    write(tmp_path, {"tasks.jsonl": "hunter2", "run/metrics.jsonl": "hunter2"})
    write(tmp_path, {"repos/owner/name/.git/description": "hunter2"})
    pid = os.getpid()

    async def main():
        async with (
            confined.shell(TASK, writable=writable) as shell,
            confined.shell(TASK, writable=True) as other,
        ):
            # Without a chroot, this spells the real place so that it is not shown as /tmp.
            told = await other.run("echo hunter2 | tee $TMPDIR/note >note; rev <<<$TMPDIR")
            theirs = told.output.strip()[::-1]
            places = [f"{tmp_path}/{name}" for name in ("tasks.jsonl", "run", "repos")]
            places += [theirs, f"{theirs}/../testbed"] if theirs != "/tmp" else ["/tmp", "/testbed"]
            # The quotes keep a jail with no chroot from mapping /tmp to the sandbox's own.
            spelled = " ".join(f"/''{place[1:]}" for place in places)
            looks = [
                f"grep -r hunter {spelled}",
                f"cat /proc/{pid}/root/{tmp_path}/tasks.jsonl /proc/*/cwd/note",
                "env; cat /proc/*/environ",
                f"ln /''{str(tmp_path)[1:]}/tasks.jsonl $TMPDIR/hard; cat $TMPDIR/hard",
            ]
            assert (await other.run("grep hunter note")).output == "hunter2\n"
            return [(await shell.run(look)).output for look in looks]

    assert "hunter2" not in "".join(asyncio.run(main()))


def test_no_network_and_no_signal_leaves_the_sandbox(confined):
    job = sleeper()
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
        subprocess.Popen(job.split()) as bystander,
    ):
        datagrams.bind(("127.0.0.1", 0))

        async def main():
            async with confined.shell(TASK) as shell:
                await shell.run(f"echo hi >/dev/tcp/127.0.0.1/{server.getsockname()[1]}")
                await shell.run(f"echo hi >/dev/udp/127.0.0.1/{datagrams.getsockname()[1]}")
                return await shell.run(f"kill -KILL {bystander.pid}")

        try:
            assert asyncio.run(main()).exit_code == 1
            assert bystander.poll() is None
        finally:
            bystander.kill()
        for receiver, receive in ((server, server.accept), (datagrams, lambda: datagrams.recv(9))):
            receiver.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


TRAINER = """
import asyncio, sys
from pathlib import Path
from codescout_jax.config.data import RepoSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.workspace import Workspaces
from sandboxes.protocol import Limits, Spec

async def main(settings, tree, command):
    spaces = Workspaces(RepoSettings(), SandboxSettings.model_validate_json(settings))
    async with spaces.start(Spec(Limits(seconds=300), Path(tree))) as shell:
        await shell.run(command)
asyncio.run(main(*sys.argv[1:]))
"""


def test_kill_9_of_the_trainer_leaves_no_process_and_no_container(spaces, tree):
    job = sleeper()
    settings = spaces.settings
    arguments = [TRAINER, settings.model_dump_json(), tree, f"trap '' TERM HUP; {job} & {job}"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def containers():
        return subprocess.check_output([settings.engine, "ps", "--all", "--quiet"]).split()

    has_containers = settings.engine in ("docker", "podman")
    with subprocess.Popen([sys.executable, "-c", *arguments], env=variables) as trainer:
        try:
            eventually(lambda: running(job))
            assert not has_containers or len(containers()) == 1
        finally:
            trainer.kill()
    eventually(lambda: not running(job) and not (has_containers and containers()))

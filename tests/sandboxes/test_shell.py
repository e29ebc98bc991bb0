"""The shell keeps its state, and survives whatever a model types."""

import asyncio
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxes.errors import SandboxError
from sandboxes.limits import MAX_COMMAND_BYTES
from sandboxes.output import HeadAndTail
from sandboxes.protocol import CommandResult, Limits
from tests.sandboxes.helpers import contents, open_shell, run, write

both_modes = pytest.mark.parametrize("isolated", [True, False])


@both_modes
def test_state_lasts(tree, isolated):
    setup = (
        "cd /testbed/pkg; x=$'a\\n\"b'; export Y=2; z=(1 '2 3'); "
        "f() { echo f$1; }; alias g='echo g'; unset PAGER"
    )
    show = (
        'pwd; echo "$x"; printenv Y; echo "${z[1]}"; f 1; g; '
        "echo ${PAGER-gone}; false | true; echo $?; cd -"
    )
    results = run(tree, setup, "set -o pipefail", show, isolated=isolated)
    assert results[-1].output == '/testbed/pkg\na\n"b\n2\n2 3\nf1\ng\ngone\n1\n/testbed\n'


AWKWARD = [
    "exit 7",
    "exec true",
    "exec >&- 2>&- <&-",
    "echo 'open",
    'echo "$(',
    "cat <<EOF\nnever closed",
    "if then fi )",
    "echo a \\",
    "cat",
    "read line",
    "bash",
    "kill -9 $$",
    "kill 0",
    "set -e; false",
    "set -x",
    "set -n",
    "set -u; echo $missing",
    "IFS=/",
    "trap '' EXIT TERM",
    "printf() { :; }; declare() { :; }",
    "echo \0",
    "echo \ud800",
    "--help",
    "",
    "head -c 5000 /bin/bash",
    "sleep 600 &",
    "x" * (MAX_COMMAND_BYTES + 1),
]


@both_modes
def test_no_command_spoils_the_next(tree, isolated):
    commands = random.Random(0).sample(AWKWARD, len(AWKWARD))
    probes = [step for command in commands for step in (command, 'echo "$kept $PWD"')]
    results = run(tree, "kept=yes; cd pkg", *probes, isolated=isolated)
    for command, result, probe in zip(commands, results[1::2], results[2::2], strict=True):
        assert not result.timed_out, command
        result.render().encode()
        assert probe.render() == "yes /testbed/pkg", command


def test_state_changed_before_exit_lasts(tree):
    assert [result.render() for result in run(tree, "cd pkg; exit 3", "ls")] == [
        "[no output; exit code 3]",
        "a.py",
    ]


def test_wiping_or_filling_scratch_space_spares_the_shell(tree):
    results = run(
        tree,
        "rm -rf /run/shell/* /tmp/*; x=1",
        "yes >/tmp/full; y=2",
        "echo $x$y",
        scratch_bytes=2**20,
    )
    assert "No space left" in results[1].output
    assert results[2].render() == "12"


def test_what_the_agent_sees(tree):
    commands = [
        "echo a; echo b >&2; echo c >/dev/stdout",
        "true",
        "echo é; false",
        "printf 'a\\0\\377'",
        "a\0",
    ]
    assert [result.render() for result in run(tree, *commands)] == [
        "a\nb\nc",
        "[no output]",
        "é\n[exit code 1]",
        "a\ufffd\ufffd",
        "[not run: the command holds a NUL byte]",
    ]
    assert CommandResult("so far\n", None, True, False).render() == "so far\n[timed out]"


def test_the_longest_command_runs(tree):
    filler = "é" * ((MAX_COMMAND_BYTES - 20) // 2)
    fits, too_long = run(tree, f"echo {filler} | wc -m", f"echo {filler}{'é' * 20}")
    assert int(fits.output) == len(filler) + 1
    assert too_long.exit_code is None
    assert str(MAX_COMMAND_BYTES) in too_long.render()


def test_long_output_keeps_head_and_tail(tree):
    counted, endless, after = run(tree, "seq 100000", "yes", "echo after", output_bytes=40)
    assert counted.truncated
    assert counted.render() == "1\n2\n3\n4\n5\n6\n7\n8\n9\n[588858 bytes cut]\n99998\n99999\n100000"
    assert endless.render().endswith("[killed: too much output]")
    assert len(endless.output) < 100
    assert after.render() == "after"


@given(st.text("ab\né€", max_size=200), st.integers(2, 100), st.integers(1, 50))
def test_a_cut_accounts_for_every_byte(text, limit, chunk):
    data, kept = text.encode(), HeadAndTail(limit)
    for start in range(0, len(data), chunk):
        kept.add(data[start : start + chunk])
    if len(data) <= limit:
        assert kept.text() == text
        return
    head, rest = kept.text().split("\n[")
    count, tail = rest.split(" bytes cut]\n")
    assert text.startswith(head)
    assert text.endswith(tail)
    shown = len(head.encode()) + len(tail.encode())
    assert shown <= limit
    # The head's last newline may be the marker's first.
    assert len(data) - shown - int(count) in (0, 1)


@both_modes
def test_rg_searches_the_folder_in_order(tmp_path, isolated):
    names = [f"d{number % 7}/f{number:03}" for number in random.Random(0).sample(range(200), 200)]
    tree = write(tmp_path / "tree", dict.fromkeys(names, "needle\n"))
    listed, piped = run(tree, "rg -l needle", "echo needles | rg needle", isolated=isolated)
    assert listed.output.split() == sorted(names)
    assert piped.output == "needles\n"


def test_without_isolation_the_shared_tree_is_still_safe(tree):
    before = contents(tree)
    assert run(tree, "rm -r /testbed/pkg; ls", isolated=False)[0].output == "README\n"
    assert contents(tree) == before


def test_a_sandbox_killed_from_outside_is_restarted(tree):
    async def main():
        async with open_shell(tree, Limits()) as shell:
            await shell.run("cd pkg")
            asyncio.get_running_loop().call_later(0.05, shell._sandbox.send, signal.SIGKILL)
            results = await shell.run("sleep 600"), await shell.run("pwd")
        with pytest.raises(SandboxError, match="closed"):
            await shell.run("pwd")
        return results

    killed, after = asyncio.run(main())
    assert killed.exit_code is None
    assert "restarted" in killed.render()
    assert after.render() == "/testbed"


def test_many_shells_on_a_loop_in_another_thread(tree):
    count = 100
    everyone_is_in = asyncio.Barrier(count)

    async def episode(number):
        assert threading.current_thread() is not threading.main_thread()
        # Together they are far over one shell's process limit, which must not count the others.
        async with open_shell(tree, Limits(processes=8, seconds=120)) as shell:
            await shell.run(f"me={number}; echo {number} >/tmp/me")
            await everyone_is_in.wait()
            return (await shell.run("echo $me $(cat /tmp/me)")).render()

    async def main():
        return await asyncio.gather(*map(episode, range(count)))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(asyncio.run, main()).result() == [
            f"{number} {number}" for number in range(count)
        ]


def test_commands_sent_together_run_in_order(tree):
    async def main():
        async with open_shell(tree, Limits()) as shell:
            return await asyncio.gather(*(shell.run("echo $((++n))") for _ in range(5)))

    assert [result.render() for result in asyncio.run(main())] == list("12345")

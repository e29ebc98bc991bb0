import asyncio
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tenacity import wait_none

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs import workspace
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.tasks.task import Task
from sandboxes.changes import File, PatchError, find_changes, from_patch, to_patch, write_changes
from sandboxes.errors import SandboxError
from sandboxes.local import bubblewrap
from sandboxes.local.layers import OverlayError
from tests.sandboxes.helpers import commit, contents, git, patch, running, sleeper, write

FILES = {
    "pkg/__init__.py": "",
    "pkg/a.py": "needle = 1\n",
    "single.py": "x = 1\n",
    ".gitignore": "*.log\n",
}
TASK = Task("t", "issue", "owner/name")
LAYERS = pytest.mark.parametrize("layer", ["overlay", "copy"])


@pytest.fixture
def spaces(tmp_path):
    commit(tmp_path / "repos/owner/name", FILES)
    repos = RepoSettings(source=str(tmp_path / "repos"), cache_dir=tmp_path / "cache")
    return lambda **sandbox: Workspaces(repos, SandboxSettings(images=None, **sandbox))


def play(workspaces, *commands):
    """What each command shows, the changes, and what was left out."""

    async def main():
        async with workspaces.shell(TASK, writable=True) as shell:
            shown = [(await shell.run(command)).render() for command in commands]
            return shown, *await shell.finish()

    return asyncio.run(main())


@pytest.mark.parametrize(
    "options", [{"layer": "overlay"}, {"layer": "copy"}, {"isolation": "none"}]
)
def test_every_kind_of_edit_is_found_and_the_snapshot_is_untouched(spaces, options):
    workspaces = spaces(**options)
    edits = (
        "sed -i s/1/2/ single.py && touch -d 2000-01-01 single.py && rm -r pkg && mkdir pkg && "
        "echo new > pkg/b.py && "
        "chmod +x .gitignore && ln -s /etc/hostname link && mkfifo pipe && echo x > run.log && "
        "truncate -s 1G huge"
    )
    shown, changes, left_out = play(workspaces, edits, "python -c 'import single; print(single.x)'")
    assert shown == ["[no output]", "2"]
    assert changes == {
        "single.py": File(b"x = 2\n"),
        "pkg/__init__.py": None,
        "pkg/a.py": None,
        "pkg/b.py": File(b"new\n"),
        ".gitignore": File(b"*.log\n", executable=True),
        "link": File(b"/etc/hostname", link=True),
    }
    assert left_out == ["huge", "pipe"]
    assert play(workspaces, "cat single.py pkg/a.py") == (["x = 1\nneedle = 1"], {}, [])


def test_an_overlay_is_mounted_or_the_copy_is_announced(spaces, caplog):
    [kind], _, _ = play(spaces(), "stat -f -c %T /testbed")
    assert kind == ("tmpfs" if "No overlay can be mounted" in caplog.text else "overlayfs")


def test_the_check_does_not_cost_a_run_its_overlays(spaces):
    checked = spaces()
    checked.check_writable([TASK])
    assert play(checked, "stat -f -c %T .") == play(spaces(), "stat -f -c %T .")


def test_the_fall_back_to_a_copy_warns_once(spaces, monkeypatch, caplog):
    fill = bubblewrap.fill_layer

    def refuse_overlays(pid, tree, layer, owner):
        if layer == "overlay":
            raise OverlayError("mount: Operation not permitted")
        fill(pid, tree, layer, owner)

    monkeypatch.setattr(bubblewrap, "fill_layer", refuse_overlays)
    workspaces = spaces()
    for _ in range(2):
        shown, changes, _ = play(workspaces, "echo > new; stat -f -c %T .")
        assert shown == ["tmpfs"]
        assert changes == {"new": File(b"\n")}
    assert caplog.text.count("No overlay can be mounted here (mount: Operation not permitted)") == 1


@LAYERS
def test_sixteen_at_once_see_only_their_own_edits(spaces, layer):
    async def episode(workspaces, number, everyone):
        async with workspaces.shell(TASK, writable=True) as shell:
            await shell.run(f"echo {number} >> single.py; touch mine-{number} /tmp/mine-{number}")
            await everyone.wait()
            seen = await shell.run("cat single.py; ls mine-* /tmp/mine-*")
            assert seen.output == f"x = 1\n{number}\n/tmp/mine-{number}\nmine-{number}\n"
            await everyone.wait()
            return sorted((await shell.finish())[0])

    async def main():
        workspaces, everyone = spaces(layer=layer), asyncio.Barrier(16)
        return await asyncio.gather(
            *(episode(workspaces, number, everyone) for number in range(16))
        )

    assert asyncio.run(main()) == [[f"mine-{number}", "single.py"] for number in range(16)]


@LAYERS
def test_runaways_end_with_a_message_and_leave_nothing(spaces, layer, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    workspaces, daemon = spaces(layer=layer, disk_mb=8, memory_mb=128), sleeper()
    play(workspaces)
    before, descriptors = contents(tmp_path), len(list(Path("/proc/self/fd").iterdir()))

    [loop], _, _ = play(spaces(layer=layer, timeout_seconds=0.5), "while :; do sleep 0.1; done")
    commands = (
        "yes",
        "python -c 'bytearray(2**30)'",
        "cat /dev/zero > big",
        "du -m big",
        f"setsid {daemon} &",
    )
    (flood, hog, full, size, _), _, left_out = play(workspaces, *commands)
    assert "timed out after 0.5 s" in loop
    assert flood.endswith("[killed: too much output]") and "MemoryError" in hog
    assert "No space left on device" in full and size == "8\tbig" and left_out == ["big"]
    assert not running(daemon) and not list(scratch.iterdir()) and contents(tmp_path) == before
    # An open folder would keep its layer in memory.
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


def test_edits_outlive_a_restart_of_the_shell(spaces):
    async def main():
        async with spaces().shell(TASK, writable=True) as shell:
            await shell.run("echo 'x = 2' > single.py; rm pkg/a.py")
            shell._sandbox.send(signal.SIGKILL)
            shell._sandbox.process.wait()
            return await shell.run("echo 'y = 3' >> single.py; cat single.py; ls pkg")

    result = asyncio.run(main())
    assert result.output == "x = 2\ny = 3\n__init__.py\n" and "restarted" in result.note


def test_creation_is_tried_five_times(spaces, monkeypatch):
    fill, failures = bubblewrap.fill_layer, [4]

    def fail_at_first(*arguments):
        failures[0] -= 1
        if failures[0] >= 0:
            raise SandboxError("out of namespaces")
        fill(*arguments)

    monkeypatch.setattr(bubblewrap, "fill_layer", fail_at_first)
    monkeypatch.setattr(workspace, "_CREATION_WAIT", wait_none())
    assert play(spaces(layer="copy"), "echo up")[0] == ["up"]
    failures[0] = 5
    with pytest.raises(InfrastructureError, match="out of namespaces"):
        play(spaces(layer="copy"))


def test_only_the_environment_shows_and_not_its_copy_of_the_package(spaces, tmp_path):
    home = write(tmp_path / "home", {".netrc": "secret", "project/notes.txt": "secret"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "project"], check=True)
    [site] = home.glob("project/lib/python*/site-packages")
    copies = [
        "pkg/__init__.py",
        "single.py",
        "__pycache__/single.cpython-311.pyc",
        "other/_vendor/pkg/a.py",
    ]
    write(site, {"dependency.py": "name = 'here'", **dict.fromkeys(copies, "the_fix = 'secret'")})
    workspaces = spaces(python=home / "project/bin/python")
    imports = (
        "cd /; python -c 'import dependency as d, pkg, single as s; "
        "print(d.name, pkg.__file__, s.__file__)'"
    )
    shown, _, _ = play(workspaces, imports, f"grep -rls secret {home}", f"touch {site}/new")
    assert shown[0] == "here /testbed/pkg/__init__.py /testbed/single.py"
    assert shown[1].startswith("[no output") and "Read-only" in shown[2]
    with pytest.raises(CodeScoutError, match="can't import pytest"):
        workspaces.check_writable([TASK])
    with pytest.raises(CodeScoutError, match="not a working Python"):
        spaces(python=tmp_path / "nowhere").check_writable([TASK])


_NAMES = st.sampled_from(["a", "a/b", "a/b/c", "d e", 'q"\té', ":(x", "-n", "new\nline"])
_FILE = st.one_of(
    st.builds(
        File, st.sampled_from([b"", b"x", b"x\n", b"x\r\ny\r\n", b"\xff\n", b"\0"]), st.booleans()
    ),
    st.builds(File, st.sampled_from([b"./other/", b"../gone"]), link=st.just(True)),
)
_TREE = st.dictionaries(_NAMES, _FILE, max_size=4).map(
    lambda files: {
        name: file
        for name, file in files.items()
        if not any(name.startswith(f"{o}/") for o in files)
    }
)


@settings(max_examples=25)
@given(_TREE, _TREE)
def test_git_itself_turns_one_tree_into_the_other_with_our_patch(tmp_path_factory, old, new):
    top = tmp_path_factory.mktemp("trees")
    for name, files in (("old", old), ("new", new)):
        (top / name).mkdir()
        write_changes(top / name, files)
    changes, left_out = find_changes(top / "old", top / "new")
    text = to_patch(top / "old", changes)
    assert not left_out and from_patch(top / "old", text) == changes
    if text:
        applied = shutil.copytree(top / "old", top / "applied", symlinks=True)
        (top / "patch").write_bytes(text.encode())
        git(applied, "init", "-q")
        git(applied, "apply", top / "patch")
        shutil.rmtree(applied / ".git")
        subprocess.run(["diff", "-r", "--no-dereference", applied, top / "new"], check=True)


@pytest.mark.parametrize(
    "path", ["../outside", "link/outside", ".git/config", "missing", "x" * 300]
)
def test_a_patch_can_only_touch_the_tree(tree, path):
    outside = write(tree.parent, {"outside": "old\n"})
    (tree / "link").symlink_to(outside)
    with pytest.raises(PatchError):
        from_patch(tree, patch(path, "old", "new"))
    assert (outside / "outside").read_text() == "old\n"


def test_names_that_git_dislikes_never_fail_the_episode(spaces):
    """Otherwise an agent could turn a bad reward into a failure of the infrastructure."""
    odd = r"""
        rm single.py; mkdir single.py .GIT git~1 .git
        touch {single.py,.GIT,git~1,.git}/a $'\xff' 'a\b' '*' ':!x'
        ln -s a .gitmodules; ln -s /etc .gitattributes
        mkdir -p $(printf 'deep/%.0s' {1..700}); echo 2 > pkg/a.py
    """

    async def main():
        async with spaces().shell(TASK, writable=True) as shell:
            assert (await shell.run(odd)).render() == "[no output]"
            return from_patch(shell.tree, to_patch(shell.tree, (await shell.finish())[0]))

    assert asyncio.run(main())["pkg/a.py"] == File(b"2\n")


def test_a_rename_is_a_deletion_and_an_addition(tree):
    text = (
        "diff --git a/README b/docs/NOTES\nsimilarity index 100%\n"
        "rename from README\nrename to docs/NOTES\n"
    )
    assert from_patch(tree, text) == {"README": None, "docs/NOTES": File(b"hello\n")}

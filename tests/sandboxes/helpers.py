import asyncio
import os
import re
import shutil
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

from sandboxes.local import shell as local
from sandboxes.local.bubblewrap import Bubblewrap
from sandboxes.local.host import Host
from sandboxes.protocol import Limits, Spec
from sandboxes.roots import Root


def open_shell(tree, limits, isolated=True):
    return local.open_shell(Bubblewrap() if isolated else Host(), Spec(limits, tree), Root())


def git(folder, *args):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(
        ["git", *identity, "-C", folder, *args], check=True, capture_output=True, text=True, env=env
    )
    return done.stdout.strip()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def commit(folder, files):
    """Commit files to the repository at `folder`, which is made if need be."""
    write(folder, files)
    if not (folder / ".git").exists():
        git(folder, "init", "-q")
    git(folder, "add", "-Af")
    git(folder, "commit", "-qm", "change")
    return git(folder, "rev-parse", "HEAD")


def patch(path, old, new):
    return (
        f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n"
    )


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def run(tree, *commands, isolated=True, **limits):
    """The results of commands in one shell."""

    async def main():
        async with open_shell(tree, Limits(**limits), isolated=isolated) as shell:
            return [await shell.run(command) for command in commands]

    return asyncio.run(main())


def sleeper():
    """A long sleep that can be told from every other process."""
    return f"sleep 600.{uuid.uuid4().int % 10**12}"


def running(command):
    wanted = command.replace(" ", "\0").encode() + b"\0"
    # Not `glob`: it looks into each folder, and raises if that process is ending.
    for folder in Path("/proc").iterdir():
        with suppress(OSError):
            if folder.name.isdigit() and (folder / "cmdline").read_bytes() == wanted:
                return True
    return False


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def small_root(folder):
    """The files of an image that has bash, a few of GNU's tools, and their libraries."""
    names = "bash sh setpriv env cat ls cp mv rm mkdir chmod touch tar head stat realpath sed"
    programs = [shutil.which(name) for name in names.split()]
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for path in {*programs, *re.findall(r"(/\S+) \(0x", listing)}:
        target = folder / ("usr/bin/" + Path(path).name if path in programs else path[1:])
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    (folder / "bin").symlink_to("usr/bin")
    (folder / "etc").mkdir()
    (folder / "tmp").mkdir(mode=0o777)
    return folder

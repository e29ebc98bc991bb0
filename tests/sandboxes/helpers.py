import asyncio
import os
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

from sandboxes.shell import Limits, open_shell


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
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes() == wanted:
                return True
    return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
